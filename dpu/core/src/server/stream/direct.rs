//! Connections whose payloads the node copies, from and to memory that the host has registered.

use std::io::{self, ErrorKind};
use std::ops::Range;

use kvdock_proto::fault_point;
use kvdock_proto::{FrameError, Item, Op, Refusal, RefusalCode, Registration};

use super::connection::{Request, Stage};
use super::sg_list::SgQueue;
use super::{Flow, StreamServer};
use crate::{ArenaRange, Cursor, LinkId, Memory, Shard, TransferEnd};

/// What mapping a region counts as, since it can take as long as copying so much.
const REGISTRATION_BYTES: usize = 1 << 20;
/// A link tells only when all of its copies have ended. So no more start once whole requests of so
/// much are in flight, or their replies would wait for all that come after them.
const UNSETTLED_BYTES: u64 = 4 << 20;

/// The node's end of a link such as RDMA, DOCA or shared memory. No call blocks: one that can do
/// nothing now fails with [`ErrorKind::WouldBlock`].
pub trait DirectEnd {
    /// Frames from the host. It gives at least one byte.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize>;
    fn write(&mut self, from: &[u8]) -> io::Result<usize>;
    /// No copy is in flight.
    fn register(&mut self, region: &Registration) -> io::Result<()>;
    /// Starts on the first bytes of a DMA segment, and gives how many. Its memory in the arena stays
    /// pinned until [`Self::settle`] is true, or the connection is closed.
    fn copy(&mut self, dma_segment: DmaSegment) -> io::Result<usize>;
    /// Whether every copy that has been started has ended, and succeeded.
    fn settle(&mut self) -> io::Result<bool>;
}

/// Bytes that lie together both in the arena and in one of the host's regions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DmaSegment {
    pub is_to_host: bool,
    pub arena: Range<u64>,
    pub slot: u16,
    pub offset: u64,
}

/// How far a transfer has been started.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Copying {
    cursor: Cursor,
    /// The entry that the cursor is in, and how far into it.
    sg_entry: (usize, u32),
}

impl Copying {
    /// Moves the cursor past the next range, and the entry to where that range starts.
    fn next_range(&mut self, shard: &Shard, request: &Request, limit: u32) -> Option<ArenaRange> {
        let range = shard.next_range(request.in_flight, &mut self.cursor, limit)?;
        if range.offset == 0 {
            self.sg_entry = (
                request.sg_list.start + shard.item(request.in_flight, &range).sg_entry as usize,
                0,
            );
        }
        Some(range)
    }

    fn next_dma_segment(
        mut self,
        shard: &Shard,
        request: &Request,
        sg_list: &SgQueue,
    ) -> Option<DmaSegment> {
        let range = self.next_range(shard, request, u32::MAX)?;
        let (sg_entry, within) = (sg_list[self.sg_entry.0], self.sg_entry.1);
        let (start, length) = (range.arena?, range.length.min(sg_entry.length - within));
        Some(DmaSegment {
            is_to_host: request.op == Op::Get,
            arena: start..start + u64::from(length),
            slot: sg_entry.slot,
            offset: sg_entry.offset + u64::from(within),
        })
    }

    /// After the first `bytes` of the next DMA segment have been started.
    fn advanced(mut self, shard: &Shard, request: &Request, sg_list: &SgQueue, bytes: u32) -> Self {
        self.next_range(shard, request, bytes);
        let (sg_entry, within) = (self.sg_entry.0, self.sg_entry.1 + bytes);
        let is_used_up = within == sg_list[sg_entry].length;
        Self { sg_entry: if is_used_up { (sg_entry + 1, 0) } else { (sg_entry, within) }, ..self }
    }
}

#[derive(Debug, Default)]
pub(super) struct HostMemory {
    /// Each slot's length. One that is not bound has none.
    regions: Vec<u64>,
    pub sg_list: SgQueue,
    /// One that the link's end has not been given yet.
    registration: Option<Registration>,
    pub last_progress: u64,
}

impl HostMemory {
    pub fn bind(&mut self, registration: Registration) {
        let slot = usize::from(registration.slot);
        self.regions.resize(self.regions.len().max(slot + 1), 0);
        self.regions[slot] = registration.length;
        self.registration = Some(registration);
    }

    /// The entries must be the items' bytes, in order, and lie within their regions.
    pub fn check_sg_list(&self, items: &[Item]) -> Result<(), FrameError> {
        let (mismatch, mut next) =
            (FrameError::Invalid("the scatter-gather list does not match the items"), 0);
        for item in items {
            if item.sg_entry as usize != next {
                return Err(mismatch);
            }
            let mut left = item.length;
            while left > 0 {
                let sg_entry =
                    self.sg_list.offered(next).filter(|p| (1..=left).contains(&p.length));
                let Some(sg_entry) = sg_entry else { return Err(mismatch) };
                let region = self.regions.get(usize::from(sg_entry.slot)).copied().unwrap_or(0);
                if sg_entry.offset.saturating_add(sg_entry.length.into()) > region {
                    return Err(FrameError::Invalid(
                        "a scatter-gather entry is outside its region",
                    ));
                }
                (left, next) = (left - sg_entry.length, next + 1);
            }
        }
        Ok(())
    }
}

impl StreamServer {
    /// Does one thing that a node-initiated connection wants, and gives the bytes that it moved.
    /// Replies go first, and then requests, so that neither waits for all the copies.
    pub fn step_direct(
        &mut self,
        link: LinkId,
        end: &mut impl DirectEnd,
        arena: &impl Memory,
    ) -> io::Result<usize> {
        let direct = self.connections[link.0].direct.as_mut();
        if let Some(region) = direct.and_then(|direct| direct.registration.take()) {
            return end.register(&region).map(|()| REGISTRATION_BYTES);
        }
        let wants = self.wants(link);
        for flow in [Flow::Out, Flow::In].into_iter().filter(|&flow| wants.has(flow)) {
            let half = self.connections[link.0].half(flow);
            let frame = &mut half.frame[half.done..];
            match if flow == Flow::In { end.read(frame) } else { end.write(frame) } {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                moved => {
                    return moved.inspect(|&bytes| self.handle_progress(link, flow, bytes, arena));
                }
            }
        }
        if wants.copy {
            self.step_copies(link, end, arena)
        } else {
            Err(ErrorKind::WouldBlock.into())
        }
    }

    /// Its copies are quarantined until it is [closed](Self::close).
    pub fn handle_link_failure(&mut self, link: LinkId, detail: String) {
        self.refuse(link, Refusal { code: RefusalCode::LinkFailed, detail });
    }

    /// A request's copies start while those of earlier ones are still in flight.
    fn step_copies(
        &mut self,
        link: LinkId,
        end: &mut impl DirectEnd,
        arena: &impl Memory,
    ) -> io::Result<usize> {
        let (connection, shard) = (&mut self.connections[link.0], &mut self.shard);
        let Some(direct) = &mut connection.direct else { return Err(ErrorKind::WouldBlock.into()) };
        let sg_list = &direct.sg_list;
        let is_started = |shard: &Shard, request: &Request| matches!(request.stage, Stage::Copying(own) if own.next_dma_segment(shard, request, sg_list).is_none());
        let mut moved = Err(ErrorKind::WouldBlock.into());
        if connection.requests.iter().any(|request| is_started(shard, request))
            && (end.settle()? || fault_point!(CommitUnsettledCopy))
        {
            for request in &connection.requests {
                if is_started(shard, request) {
                    shard.handle_transfer_end(request.in_flight, TransferEnd::Complete);
                }
            }
            moved = Ok(0);
        } else if connection
            .requests
            .iter()
            .filter(|own| is_started(shard, own))
            .map(|own| own.bytes)
            .sum::<u64>()
            < UNSETTLED_BYTES
        {
            for request in &mut connection.requests {
                if let Stage::Copying(copying) = request.stage
                    && let Some(dma_segment) = copying.next_dma_segment(shard, request, sg_list)
                {
                    let bytes = end.copy(dma_segment)?;
                    let started = bytes.try_into().map_err(io::Error::other)?;
                    request.stage =
                        Stage::Copying(copying.advanced(shard, request, sg_list, started));
                    moved = Ok(bytes);
                    break;
                }
            }
        }
        if moved.is_ok() {
            direct.last_progress = shard.now();
        }
        if matches!(moved, Ok(0)) {
            self.note_actions(Some(link));
            self.resume(link, arena);
        }
        moved
    }
}
