//! Finds the blocks that a drained node can hand over: first in DRAM, and then on flash.

use kvdock_proto::fault_point;

use super::{BATCH_BLOCKS, BATCH_BYTES};
use crate::cache::dram::{BlockState, Slot};
use crate::cache::flash::{Flash, Footer};
use crate::server::Shard;
use crate::{Address, TenantId};

/// One poll looks at so many slots.
const SCANNED_SLOTS: usize = 16_384;
/// So much is read from flash ahead of its move, or this part of DRAM if that is less.
const READ_AHEAD_BYTES: u64 = 4 * BATCH_BYTES;
const READ_AHEAD_DIVISOR: u64 = 4;
/// A walk over flash is repeated after this long, for the blocks that it could not move.
const REST_MS: u64 = 5000;

#[derive(Debug, Default)]
pub(super) struct Drain {
    next_slot: Slot,
    next_walk: u64,
}

impl Shard {
    pub(super) fn queue_drained_blocks(&mut self) {
        self.queue_from_dram();
        if self.moves.queue.len() < BATCH_BLOCKS && !fault_point!(KeepDrainedFlash) {
            self.queue_from_flash();
        }
    }

    fn queue_from_dram(&mut self) {
        let (moves, cache) = (&mut self.moves, &self.cache);
        for _ in 0..SCANNED_SLOTS.min(cache.dram.slots()) {
            if moves.queue.len() >= BATCH_BLOCKS {
                break;
            }
            moves.drain.next_slot = (moves.drain.next_slot + 1) % cache.dram.slots();
            let block = cache.dram.get(moves.drain.next_slot).filter(|own| own.placement_key != 0);
            if let Some(block) = block.filter(|block| block.state == BlockState::Committed) {
                moves.queue.insert(cache.address(block.namespace, block.key), block.placement_key);
            }
        }
    }

    fn queue_from_flash(&mut self) {
        if self.cache.flash().is_some_and(Flash::is_walking) {
            self.moves.drain.next_walk = self.now + REST_MS;
        } else if self.now >= self.moves.drain.next_walk {
            self.moves.drain.next_walk = self.now + REST_MS;
            self.cache.with_flash(Flash::begin_walk);
        }
        let queued = self.moves.queue.keys().filter_map(|own| self.cache.find_address(own));
        let mut bytes: u64 = queued.map(|found| self.cache.dram.charge(found.length)).sum();
        let most = READ_AHEAD_BYTES.min(self.cache.dram.arena_bytes() / READ_AHEAD_DIVISOR);
        while bytes < most
            && let Some((tenant, footer)) = self.cache.with_flash(Flash::poll_footer).flatten()
        {
            bytes += self.fetch_to_move(tenant, &footer).unwrap_or(0);
        }
        self.cache.with_flash(Flash::read_footers);
    }

    /// Gives the memory that the block takes, unless it is gone or cannot be read now.
    fn fetch_to_move(&mut self, tenant: TenantId, footer: &Footer) -> Option<u64> {
        let (cache, config) = (&mut self.cache, &self.config.tenants[tenant]);
        cache.spans.filter(|&spans| spans == footer.spans)?;
        let identity = config.file_under(&footer.weights, footer.digest);
        let found = cache.find_address(&Address { tenant, identity, key: footer.key })?;
        let namespace =
            cache.dram.namespaces.acquire_model((tenant, config), &footer.weights, footer.digest);
        let slot = cache.pin(namespace, &footer.key, found, &mut cache.memory_budget(false)).ok();
        if let Some(slot) = slot {
            let placement_key = cache.dram.place(slot, footer.placement_key);
            self.moves.queue.insert(cache.address(namespace, footer.key), placement_key);
            cache.dram.unpin(slot);
        }
        cache.dram.namespaces.release(namespace);
        slot.map(|_| cache.dram.charge(found.length))
    }
}
