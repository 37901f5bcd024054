//! Two byte rings in shared memory, one each way. `docs/protocol.md` has the layout.
//!
//! Each side keeps its own counts to itself, bounds the other's before it uses them, and copies
//! bytes out before anything looks at them. So what the other side writes here harms only the link.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::mapping::Mapping;
use crate::{ControlSocket, Wants, invalid};

const RING_LEN: u32 = 64 << 10;
const WORDS_LEN: usize = 4096;
/// Each word has a cache line, and the one that is fetched with it.
const WORD_SPACING: usize = 128;
pub(super) const LEN: usize = WORDS_LEN + 2 * RING_LEN as usize;

const FOR_BYTES: u32 = 1;
const FOR_ROOM: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Host,
    Node,
}

/// Each side has these.
#[derive(Clone, Copy, Debug)]
enum Word {
    Written,
    Read,
    /// What it wants the bell rung for.
    Waits,
    /// The host has revoked its regions; the node is copying.
    Flag,
}

#[derive(Debug)]
pub(super) struct Rings {
    mapping: Mapping,
    control_socket: Arc<ControlSocket>,
    own: Side,
    other: Side,
    written: u32,
    read: u32,
}

impl Rings {
    /// The mapping has [`LEN`] bytes.
    pub fn new(mapping: Mapping, control_socket: Arc<ControlSocket>, own: Side) -> Self {
        assert_eq!(mapping.bytes().len(), LEN);
        let other = if own == Side::Host { Side::Node } else { Side::Host };
        Self { mapping, control_socket, own, other, written: 0, read: 0 }
    }

    pub fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = some_of(self.unread()?, into.len())?;
        self.ranges(self.other, self.read, count, |ring, at, length| {
            // SAFETY: both ranges are within their memory, and `into` is not shared.
            unsafe { ring.copy_to_nonoverlapping(into[at..].as_mut_ptr(), length) }
        });
        self.read = self.read.wrapping_add(count);
        self.publish(Word::Read, self.read, FOR_ROOM);
        Ok(count as usize)
    }

    pub fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        let count = some_of(self.room()?, from.len())?;
        self.ranges(self.own, self.written, count, |ring, at, length| {
            // SAFETY: both ranges are within their memory, and `from` is not shared.
            unsafe { ring.copy_from_nonoverlapping(from[at..].as_ptr(), length) }
        });
        self.written = self.written.wrapping_add(count);
        self.publish(Word::Written, self.written, FOR_BYTES);
        Ok(count as usize)
    }

    pub fn arm(&self, wants: Wants) -> bool {
        let is_ready = || {
            (wants.read && !matches!(self.unread(), Ok(0)))
                || (wants.write && !matches!(self.room(), Ok(0)))
        };
        is_ready() || {
            let waits = (u32::from(wants.read) * FOR_BYTES) | (u32::from(wants.write) * FOR_ROOM);
            self.word(self.own, Word::Waits).store(waits, SeqCst);
            is_ready()
        }
    }

    /// Each side sets its own before it looks at the other's, so they cannot both miss.
    pub fn set_flag(&self, is_set: bool) {
        self.word(self.own, Word::Flag).store(is_set.into(), SeqCst);
    }

    pub fn is_other_flag_set(&self) -> bool {
        self.word(self.other, Word::Flag).load(SeqCst) != 0
    }

    fn unread(&self) -> io::Result<u32> {
        bounded(self.word(self.other, Word::Written).load(SeqCst).wrapping_sub(self.read))
    }

    fn room(&self) -> io::Result<u32> {
        let unread = self.written.wrapping_sub(self.word(self.other, Word::Read).load(SeqCst));
        Ok(RING_LEN - bounded(unread)?)
    }

    fn publish(&self, word: Word, count: u32, news: u32) {
        self.word(self.own, word).store(count, SeqCst);
        let waits = self.word(self.other, Word::Waits);
        if waits.load(SeqCst) & news != 0 && waits.swap(0, SeqCst) != 0 {
            self.control_socket.ring();
        }
    }

    /// Visits `count` bytes of a side's ring, which may wrap, with how many have come before.
    fn ranges(
        &self,
        side: Side,
        from: u32,
        count: u32,
        mut visit: impl FnMut(*mut u8, usize, usize),
    ) {
        let (size, count) = (RING_LEN as usize, count as usize);
        let ring = self.mapping.bytes().cast::<u8>().wrapping_add(WORDS_LEN + side as usize * size);
        let at = from as usize % size;
        let before_end = count.min(size - at);
        visit(ring.wrapping_add(at), 0, before_end);
        visit(ring, before_end, count - before_end);
    }

    fn word(&self, side: Side, word: Word) -> &AtomicU32 {
        let offset = (side as usize * 4 + word as usize) * WORD_SPACING;
        // SAFETY: the word is aligned, within the mapping, and only ever used as an atomic.
        unsafe { AtomicU32::from_ptr(self.mapping.bytes().cast::<u32>().byte_add(offset)) }
    }
}

fn bounded(unread: u32) -> io::Result<u32> {
    if unread <= RING_LEN { Ok(unread) } else { Err(invalid("a shared ring is damaged")) }
}

fn some_of(available: u32, wanted: usize) -> io::Result<u32> {
    match available.min(wanted.try_into().unwrap_or(u32::MAX)) {
        0 => Err(ErrorKind::WouldBlock.into()),
        count => Ok(count),
    }
}
