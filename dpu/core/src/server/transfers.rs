//! The part of a request in which bytes move: the seam that every link driver works through.

use kvdock_proto::{Checksummer, Item, Op, Status};

use super::Shard;
use crate::cache::dram::State;
use crate::server::in_flight::{Origin, Phase, Recording};
use crate::{Cursor, ExchangeId, LinkMode, Memory, Span};

/// How a transfer ended. Either way, nothing will touch its spans again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferEnd {
    Complete,
    Failed,
}

impl Shard {
    /// The transfer's next span, of at most `limit` bytes. Moves `cursor` past it.
    pub fn next_span(&self, id: ExchangeId, cursor: &mut Cursor, limit: u32) -> Option<Span> {
        self.exchanges[id].next_span(&self.cache.dram, cursor, limit)
    }

    /// The item that a span belongs to. Its `place` says where the host has the block.
    pub fn item(&self, id: ExchangeId, span: &Span) -> &Item {
        &self.exchanges[id].items[span.item]
    }

    /// The driver knows that the transfer is over. A timeout is not such knowledge.
    pub fn handle_transfer_end(&mut self, id: ExchangeId, end: TransferEnd) {
        let Origin { head, link, .. } = self.exchanges[id].origin;
        match self.exchanges[id].phase {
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
                    self.exchanges.close(id);
                } else {
                    self.answer(id);
                }
            }
            Phase::Quarantined => {
                self.unpin_all(id);
                self.exchanges.close(id);
            }
            Phase::Unused | Phase::Waiting | Phase::Answered => {
                debug_assert!(false, "no such transfer")
            }
        }
    }

    /// Drops the exchange's blocks that fail their checksum, from flash too.
    pub fn handle_recheck(&mut self, id: ExchangeId, memory: &impl Memory) {
        let exchange = &mut self.exchanges[id];
        let mut cursor = Cursor::default();
        for position in 0..exchange.items.len() {
            let Some(slot) = exchange.pins[position] else { continue };
            let Item { key, length, checksum, .. } = exchange.items[position];
            let (mut found, mut left) = (Checksummer::new(&key, length), length);
            while left > 0
                && let Some(Span { arena: Some(start), length, .. }) =
                    exchange.next_span(&self.cache.dram, &mut cursor, left)
            {
                found.update(memory.bytes(start..start + u64::from(length)));
                left -= length;
            }
            if found.finish() != checksum {
                exchange.items[position].status = Status::Corrupt;
                self.cache.discard(slot);
            }
        }
        self.handle_transfer_end(id, TransferEnd::Complete);
    }

    /// Gives up on a transfer whose link is gone. Its keys can be written again at once, but its
    /// bytes stay pinned, and charged, until the driver reports its end.
    pub(super) fn quarantine(&mut self, id: ExchangeId) {
        self.abort_items(id);
        self.count(id);
        let exchange = &mut self.exchanges[id];
        exchange.phase = Phase::Quarantined;
        if exchange.recording == Recording::First {
            self.sessions[exchange.origin.session_position].replay.abandon(exchange.origin.head.id);
        }
    }

    /// Commits what was stored, and counts what was loaded as a hit.
    fn finish_items(&mut self, id: ExchangeId) {
        let exchange = &mut self.exchanges[id];
        let Origin { head, session_position, .. } = exchange.origin;
        let (cache, chain) = (&mut self.cache, &mut self.sessions[session_position].chain);
        for (item, pin) in exchange.items.iter_mut().zip(&exchange.pins) {
            let Some(slot) = *pin else { continue };
            let position = cache.follow(slot, item.depth, chain);
            match (head.op, cache.dram[slot].state) {
                (Op::Get, State::Committed) => cache.hit(slot, position),
                (Op::Put, State::Writing) => {
                    cache.dram.finish_write(slot);
                    if !head.defers_commit() {
                        cache.commit(slot, position);
                        self.holds.end(item.generation, &mut cache.dram);
                    }
                }
                (Op::Put, _) => {
                    item.status = Status::Cancelled;
                    self.holds.end(item.generation, &mut cache.dram);
                }
                _ => {}
            }
            cache.unpin(slot, position);
        }
    }

    pub(super) fn abort_items(&mut self, id: ExchangeId) {
        let exchange = &mut self.exchanges[id];
        for (item, pin) in exchange.items.iter_mut().zip(&exchange.pins) {
            let Some(slot) = *pin else { continue };
            item.status = Status::Aborted;
            if exchange.origin.head.op == Op::Put {
                self.cache.dram.discard(slot);
                self.holds.end(item.generation, &mut self.cache.dram);
            }
        }
    }

    pub(super) fn unpin_all(&mut self, id: ExchangeId) {
        self.exchanges[id].pins.iter().flatten().for_each(|&slot| self.cache.dram.unpin(slot));
    }
}
