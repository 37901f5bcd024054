//! The part of a request in which bytes move: the seam that every link driver works through.

use kvdock_proto::fault_point;
use kvdock_proto::{Checksummer, Item, Op, Status};

use super::Shard;
use crate::cache::dram::BlockState;
use crate::server::in_flight::{Origin, Phase, Recording};
use crate::{ArenaRange, Cursor, InFlightId, LinkMode, Memory};

/// How a transfer ended. Either way, nothing will touch its ranges again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferEnd {
    Complete,
    Failed,
}

impl Shard {
    /// The transfer's next range, of at most `limit` bytes. Moves `cursor` past it.
    pub fn next_range(
        &self,
        id: InFlightId,
        cursor: &mut Cursor,
        limit: u32,
    ) -> Option<ArenaRange> {
        self.requests[id].next_range(&self.cache.dram, cursor, limit)
    }

    /// The item that a range belongs to. Its `sg_entry` says where the host has the block.
    pub fn item(&self, id: InFlightId, range: &ArenaRange) -> &Item {
        &self.requests[id].items[range.item]
    }

    /// The driver knows that the transfer is over. A timeout is not such knowledge.
    pub fn handle_transfer_end(&mut self, id: InFlightId, end: TransferEnd) {
        let Origin { head, link, .. } = self.requests[id].origin;
        match self.requests[id].phase {
            Phase::Transferring => {
                match end {
                    TransferEnd::Complete => self.finish_items(id),
                    TransferEnd::Failed => {
                        self.abort_items(id);
                        self.unpin_all(id);
                    }
                }
                if head.op == Op::Get && link.mode == LinkMode::Streamed {
                    self.count(id);
                    self.requests.close(id);
                } else {
                    self.answer(id);
                }
            }
            Phase::Quarantined => {
                if !fault_point!(LeakQuarantine) {
                    self.unpin_all(id);
                }
                self.requests.close(id);
            }
            Phase::Unused | Phase::Waiting | Phase::Answered => {
                panic!("a driver has reported the end of a transfer that it was not given")
            }
        }
    }

    /// Drops the request's blocks that fail their checksum, from flash too.
    pub fn handle_recheck(&mut self, id: InFlightId, memory: &impl Memory) {
        let in_flight = &mut self.requests[id];
        let mut cursor = Cursor::default();
        for position in 0..in_flight.items.len() {
            let Some(slot) = in_flight.pins[position] else { continue };
            let Item { key, length, checksum, .. } = in_flight.items[position];
            let (mut found, mut left) = (Checksummer::new(&key, length), length);
            while left > 0
                && let Some(ArenaRange { arena: Some(start), length, .. }) =
                    in_flight.next_range(&self.cache.dram, &mut cursor, left)
            {
                found.update(memory.bytes(start..start + u64::from(length)));
                left -= length;
            }
            if found.finish() != checksum {
                in_flight.items[position].status = Status::Corrupt;
                self.cache.discard(slot);
            }
        }
        self.handle_transfer_end(id, TransferEnd::Complete);
    }

    /// Gives up on a transfer whose link is gone. Its keys can be written again at once, but its
    /// bytes stay pinned, and charged, until the driver reports its end.
    pub(super) fn quarantine(&mut self, id: InFlightId) {
        self.abort_items(id);
        if !fault_point!(UncountedQuarantine) {
            self.count(id);
        }
        if fault_point!(SkipQuarantine) {
            self.unpin_all(id);
            self.requests[id].pins.fill(None);
        }
        let in_flight = &mut self.requests[id];
        in_flight.phase = Phase::Quarantined;
        if in_flight.recording == Recording::First {
            self.sessions[in_flight.origin.session_position]
                .dedup
                .abandon(in_flight.origin.head.id);
        }
    }

    /// Commits what was stored, and counts what was loaded as a hit.
    fn finish_items(&mut self, id: InFlightId) {
        let in_flight = &mut self.requests[id];
        let Origin { head, session_position, .. } = in_flight.origin;
        let (cache, chain) = (&mut self.cache, &mut self.sessions[session_position].chain);
        for (item, pin) in in_flight.items.iter_mut().zip(&in_flight.pins) {
            let Some(slot) = *pin else { continue };
            let position = cache.follow(slot, item.depth, chain);
            match (head.op, cache.dram[slot].state) {
                (Op::Get, BlockState::Committed) => cache.hit(slot, position),
                (Op::Put, BlockState::Writing) => {
                    cache.dram.finish_write(slot);
                    cache.commit(slot, position);
                }
                (Op::Put, _) if item.status == Status::Ok => item.status = Status::Cancelled,
                _ => {}
            }
            cache.unpin(slot, position);
        }
    }

    pub(super) fn abort_items(&mut self, id: InFlightId) {
        let in_flight = &mut self.requests[id];
        for (item, pin) in in_flight.items.iter_mut().zip(&in_flight.pins) {
            let Some(slot) = *pin else { continue };
            item.status = Status::Aborted;
            if in_flight.origin.head.op == Op::Put {
                self.cache.dram.discard(slot);
            }
        }
    }

    pub(super) fn unpin_all(&mut self, id: InFlightId) {
        self.requests[id].pins.iter().flatten().for_each(|&slot| self.cache.dram.unpin(slot));
    }
}
