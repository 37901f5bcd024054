//! A connection on which the node moves the bytes: tells it where each block lies.
//!
//! A block in memory that the link can share is named where it is. Any other passes through a buffer
//! of the connection's own, so a late copy can never reach the caller's ordinary memory.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use kvdock_links::{ControlSocket, HostEnd, Region};
use kvdock_proto::{
    Checksummer, Endpoint, Item, MAX_SG_ENTRIES, Message, Op, REGION_SLOTS, SgEntry, SgList,
};
use kvdock_proto::{Registration, Status};

use crate::link_backoff::LinkBackoff;
use crate::router::{Call, Checks, Piece};
use crate::shared::{Directory, Fence, Shared};

/// Requests that may pass through the connection's own buffers at once. These have the first slots.
const MOST_BOUNCE_BUFFERS: usize = 8;
/// Past the second, they stay within the CPU's cache.
const MOST_BOUNCE_BUFFER_BYTES: usize = 2 << 20;
const LEAST_BOUNCE_BUFFER_BYTES: usize = 64 << 10;
/// So much is copied at a time, so that it is checksummed while it is in the CPU's cache.
const COPY_BYTES: usize = 32 << 10;
/// A node that is running ends a copy well within this.
const TIME_TO_LET_GO: Duration = Duration::from_millis(50);

/// The memory of one unanswered request.
#[derive(Debug, Default)]
struct Mapping {
    shared: Vec<Arc<Shared>>,
    /// The items that pass through a buffer of the connection's, in order, and its slot.
    bounced: Vec<usize>,
    bounce_buffer: Option<usize>,
    /// The items that land in a twin, and that twin.
    on_device: Vec<(usize, Arc<Shared>)>,
}

#[derive(Debug)]
pub(crate) struct Direct {
    pub offer: Endpoint,
    link_backoff: Arc<LinkBackoff>,
    /// `None` only while this is dropped.
    end: Option<Box<dyn HostEnd>>,
    pub control_socket: Arc<ControlSocket>,
    bounce_buffers: [Option<Arc<Shared>>; MOST_BOUNCE_BUFFERS],
    /// What the slots after those are bound to.
    slots: Vec<Weak<Shared>>,
    mappings: VecDeque<Mapping>,
}

impl Direct {
    pub fn new(
        offer: Endpoint,
        link_backoff: Arc<LinkBackoff>,
        end: Box<dyn HostEnd>,
        control_socket: Arc<ControlSocket>,
    ) -> Self {
        let (bounce_buffers, slots, mappings) = Default::default();
        Self {
            offer,
            link_backoff,
            end: Some(end),
            control_socket,
            bounce_buffers,
            slots,
            mappings,
        }
    }

    pub fn end(&mut self) -> &mut dyn HostEnd {
        self.end.as_deref_mut().expect("it is being dropped")
    }

    /// A link that connects may still fail every call, so the next connection takes another.
    pub fn back_off(&self, why: &str) {
        self.link_backoff.add(&self.offer, why);
        // An adapter may register a device's memory and have no route to it.
        for (_, twin) in self.mappings.iter().flat_map(|mapping| &mapping.on_device) {
            if !twin.has_worked.load(Ordering::Relaxed) {
                twin.fault.get_or_init(|| why.into());
            }
        }
    }

    pub fn signal(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        self.end.as_ref()?.signal()
    }

    /// Once the node has closed, the stream ends with what it said on the control socket.
    pub fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self.end().read(into) {
            Err(_) if self.control_socket.is_cut() => Ok(self.control_socket.read_last_words(into)),
            result => result,
        }
    }

    /// Whether another request can be mapped.
    pub fn has_room(&self) -> bool {
        let buffers = self
            .mappings
            .iter()
            .filter_map(|mapping| self.bounce_buffers[mapping.bounce_buffer?].as_ref());
        let (count, bytes) =
            buffers.fold((0, 0), |(n, sum), own| (n + 1, sum + own.region.bytes().len()));
        count < 2 || (count < MOST_BOUNCE_BUFFERS && bytes < MOST_BOUNCE_BUFFER_BYTES)
    }

    /// Appends the frames that say where each block of a put or a get lies.
    pub fn map<P: Piece>(
        &mut self,
        call: &mut Call<P>,
        blocks: &VecDeque<usize>,
        out: &mut Vec<u8>,
    ) -> io::Result<()> {
        let (directory, mut mapping, mut sg_list) =
            (Directory::now(), Mapping::default(), Vec::new());
        let mut bounce_buffer_bytes = 0;
        let may_use_twins = matches!(call.checks, Checks::Later { on_device: Some(_) });
        for (item, &block) in blocks.iter().enumerate() {
            let (first, pieces) = (sg_list.len(), &call.pieces[call.pieces_of(block)]);
            // Each later block needs at least one entry.
            let fits = first + pieces.len() + (blocks.len() - item - 1) <= MAX_SG_ENTRIES;
            for piece in pieces.iter().take_while(|_| fits).map(P::as_ref) {
                let Some(shared) = directory.find(piece).and_then(Weak::upgrade) else { break };
                let offset = (piece.as_ptr().addr() - shared.start()) as u64;
                let slot = if let (true, [_], Some(twin)) =
                    (may_use_twins, pieces, shared.twin.get())
                    && let Some(slot) = self.slot_for(twin, out)?
                {
                    mapping.on_device.push((item, twin.clone()));
                    slot
                } else if let Some(slot) = self.slot_for(&shared, out)? {
                    slot
                } else {
                    break;
                };
                if mapping.shared.last().is_none_or(|last| !Arc::ptr_eq(last, &shared)) {
                    mapping.shared.push(shared);
                }
                let length = piece.len().try_into().map_err(io::Error::other)?;
                sg_list.push(SgEntry { slot, offset, length });
            }
            let length = call.items[block].length;
            if sg_list.len() < first + pieces.len() {
                sg_list.truncate(first);
                sg_list.push(SgEntry { slot: 0, offset: bounce_buffer_bytes as u64, length });
                bounce_buffer_bytes += length as usize;
                mapping.bounced.push(item);
            }
            call.items[block].sg_entry = first.try_into().map_err(io::Error::other)?;
        }
        if bounce_buffer_bytes > 0 {
            let slot =
                *mapping.bounce_buffer.insert(self.take_bounce_buffer(bounce_buffer_bytes, out)?);
            for block in mapping.bounced.iter().map(|&item| blocks[item]) {
                sg_list[call.items[block].sg_entry as usize].slot =
                    slot.try_into().map_err(io::Error::other)?;
            }
            if call.ask.op() == Some(Op::Put) {
                let pieces = mapping
                    .bounced
                    .iter()
                    .flat_map(|&item| &call.pieces[call.pieces_of(blocks[item])]);
                let mut buffer = self.bounce_buffer(slot);
                for piece in pieces.map(P::as_ref) {
                    split_off(&mut buffer, piece.len()).copy_from_slice(piece);
                }
            }
        }
        Message::SgList(SgList::new(&sg_list, &mut Vec::new())).encode(out);
        self.mappings.push_back(mapping);
        Ok(())
    }

    /// Ends the oldest mapping, whose reply has `items`. Tells of each whether it is intact.
    pub fn unmap<P: Piece>(
        &mut self,
        call: &mut Call<P>,
        blocks: &VecDeque<usize>,
        items: &[Item],
    ) -> Vec<bool> {
        let mapping = self.mappings.pop_front().unwrap_or_default();
        if call.ask.op() != Some(Op::Get) {
            return vec![true; items.len()];
        }
        if let Checks::Later { on_device: Some(on_device) } = &mut call.checks {
            for (at, twin) in mapping.on_device.iter().filter(|m| items[m.0].status == Status::Ok) {
                on_device[blocks[*at]] = true;
                twin.has_worked.store(true, Ordering::Relaxed);
            }
        }
        let is_summed = !call.is_verified_later();
        let mut buffer = mapping.bounce_buffer.map_or(&mut [][..], |slot| self.bounce_buffer(slot));
        let mut bounced = mapping.bounced.iter().peekable();
        let verify = |(at, (item, &block)): (usize, (&Item, &usize))| {
            let is_bounced = bounced.next_if_eq(&&at).is_some();
            let mut source = split_off(&mut buffer, usize::from(is_bounced) * item.length as usize);
            item.status == Status::Ok && {
                let (mut sum, pieces) =
                    (Checksummer::new(&item.key, item.length), call.pieces_of(block));
                for piece in call.pieces[pieces].iter_mut().map(P::as_mut) {
                    for chunk in piece.chunks_mut(if is_bounced { COPY_BYTES } else { usize::MAX })
                    {
                        if is_bounced {
                            chunk.copy_from_slice(split_off(&mut source, chunk.len()));
                        }
                        if is_summed {
                            sum.update(chunk);
                        }
                    }
                }
                sum.finish() == item.checksum
            }
        };
        items.iter().zip(blocks).enumerate().map(verify).collect()
    }

    /// `None` unless the link can share the memory, and it has or can get a slot.
    fn slot_for(&mut self, shared: &Arc<Shared>, out: &mut Vec<u8>) -> io::Result<Option<u16>> {
        let at = match self.slots.iter().position(|bound| bound.as_ptr() == Arc::as_ptr(shared)) {
            Some(at) => at,
            None => {
                let dead = self.slots.iter().position(|bound| bound.strong_count() == 0);
                let at = dead.unwrap_or(self.slots.len());
                if MOST_BOUNCE_BUFFERS + at >= REGION_SLOTS.into() || !shared.suits(self.offer.link)
                {
                    return Ok(None);
                }
                match self.bind(MOST_BOUNCE_BUFFERS + at, shared, out) {
                    // A second copy costs less than a slower link would.
                    Err(error) if !shared.region.is_own() => {
                        shared.fault.get_or_init(|| error.to_string());
                        return Ok(None);
                    }
                    bound => bound?,
                }
                self.slots.resize(self.slots.len().max(at + 1), Weak::new());
                self.slots[at] = Arc::downgrade(shared);
                at
            }
        };
        Ok((MOST_BOUNCE_BUFFERS + at).try_into().ok())
    }

    /// The slot of a free buffer of the connection's with room for `bytes`.
    fn take_bounce_buffer(&mut self, bytes: usize, out: &mut Vec<u8>) -> io::Result<usize> {
        let is_free =
            |slot: &usize| self.mappings.iter().all(|mapping| mapping.bounce_buffer != Some(*slot));
        let slot = (0..MOST_BOUNCE_BUFFERS).find(is_free).ok_or(ErrorKind::ResourceBusy)?;
        if self.bounce_buffers[slot].as_ref().is_none_or(|own| own.region.bytes().len() < bytes) {
            let length = bytes.next_power_of_two().max(LEAST_BOUNCE_BUFFER_BYTES);
            let buffer = Shared::of(Region::new(length)?);
            self.bind(slot, &buffer, out)?;
            self.bounce_buffers[slot] = Some(buffer);
        }
        Ok(slot)
    }

    fn bounce_buffer(&mut self, slot: usize) -> &mut [u8] {
        // SAFETY: it is mapped and the connection's own. The node has no request on it: this is
        // before that is sent, or after it is answered.
        self.bounce_buffers[slot]
            .as_ref()
            .map_or(&mut [], |own| unsafe { &mut *own.region.bytes() })
    }

    fn bind(&mut self, slot: usize, shared: &Shared, out: &mut Vec<u8>) -> io::Result<()> {
        let (slot, length) =
            (slot.try_into().map_err(io::Error::other)?, shared.region.bytes().len() as u64);
        let key = self.end().share(&shared.region);
        if let (Err(error), true) = (&key, shared.region.is_own()) {
            self.back_off(&error.to_string());
        }
        Message::Region(Registration { slot, length, key: key? }).encode(out);
        Ok(())
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        self.control_socket.hang_up();
        let fence: Option<Fence> = self.end.take().and_then(|end| end.revoke()).map(Arc::from);
        let mut mapped = self.mappings.iter().flat_map(|mapping| &mapping.shared).peekable();
        if let (Some(has_let_go), Some(_)) = (fence, mapped.peek()) {
            let started = Instant::now();
            // Or each of a frozen node's connections would have a wait of its own.
            let is_moot = mapped.clone().all(|shared| shared.is_retired());
            while !has_let_go() {
                if is_moot || started.elapsed() > TIME_TO_LET_GO {
                    return mapped.for_each(|shared| shared.retire(&has_let_go));
                }
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }
}

fn split_off<'a>(bytes: &mut &'a mut [u8], length: usize) -> &'a mut [u8] {
    bytes.split_off_mut(..length).expect("a mapping's buffer holds all of its blocks")
}
