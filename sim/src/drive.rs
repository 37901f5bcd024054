//! A simulated flash device.
//!
//! Its fault model: a write that has ended can be read, but is durable only once a flush that began
//! later has ended. In a power cut each page of the other writes is kept, torn or lost, in any
//! order.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use kvdock_core::Memory;
use kvdock_core::flash::PAGE_LEN;

#[derive(Clone, Debug)]
pub struct Drive {
    visible: Vec<u8>,
    durable: Vec<u8>,
    /// Pages by offset, oldest first, after so many that are durable.
    unflushed: VecDeque<(usize, Vec<u8>)>,
    flushed: u64,
}

impl Drive {
    pub fn new(size: usize) -> Self {
        let (visible, durable) = (vec![0; size], vec![0; size]);
        Self { visible, durable, unflushed: VecDeque::new(), flushed: 0 }
    }

    pub fn size(&self) -> usize {
        self.visible.len()
    }

    pub fn durable(&self) -> &[u8] {
        &self.durable
    }

    /// False past the end.
    pub fn read(&self, mut offset: usize, pieces: &[Range<u64>], memory: &mut impl Memory) -> bool {
        pieces.iter().all(|piece| {
            let into = memory.bytes_mut(piece.clone());
            offset += into.len();
            self.visible
                .get(offset - into.len()..offset)
                .map(|from| into.copy_from_slice(from))
                .is_some()
        })
    }

    /// The bytes that a write of these pieces has.
    pub fn gather(pieces: &[Range<u64>], memory: &impl Memory) -> Vec<u8> {
        pieces.iter().map(|piece| memory.bytes(piece.clone())).collect::<Vec<_>>().concat()
    }

    /// False past the end.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> bool {
        let Some(place) = self.visible.get_mut(offset..offset + bytes.len()) else { return false };
        place.copy_from_slice(bytes);
        let pages = (offset..).step_by(PAGE_LEN).zip(bytes.chunks(PAGE_LEN).map(Vec::from));
        self.unflushed.extend(pages);
        true
    }

    /// What a flush that begins now must be ended with.
    pub fn begin_flush(&self) -> u64 {
        self.flushed + self.unflushed.len() as u64
    }

    pub fn end_flush(&mut self, begun: u64) {
        while self.flushed < begun
            && let Some((offset, page)) = self.unflushed.pop_front()
        {
            self.durable[offset..][..page.len()].copy_from_slice(&page);
            self.flushed += 1;
        }
    }

    pub(crate) fn cut_power(&mut self, rng: &mut Rng) {
        while !self.unflushed.is_empty() {
            let any = rng.u32(..self.unflushed.len().try_into().unwrap_or(u32::MAX)) as usize;
            let Some((offset, page)) = self.unflushed.swap_remove_back(any) else { break };
            let kept = [0, page.len(), page.len(), page.len() / 2][usize::from(rng.u8(..4))];
            self.durable[offset..][..kept].copy_from_slice(&page[..kept]);
        }
        self.visible.copy_from_slice(&self.durable);
    }

    pub(crate) fn rot(&mut self, offset: usize) {
        self.visible[offset] ^= 0x40;
        self.durable[offset] ^= 0x40;
    }
}
