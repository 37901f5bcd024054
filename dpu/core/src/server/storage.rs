//! The seams to the drivers of flash, the journal and the cold tier.

use kvdock_proto::Checksum;
use kvdock_proto::counters::Tier;
use kvdock_proto::fault_point;

use super::Shard;
use crate::flash::{Flash, FlashIo, IoId};
use crate::{Address, Export, Memory, Notice, Provenance, Selector};

impl Shard {
    /// The next work for a device. Poll until `None` after each round of events.
    pub fn poll_flash(&mut self, memory: &mut impl Memory) -> Option<FlashIo> {
        let io = self.cache.poll_flash(memory);
        if io.is_none() {
            self.review_waits();
        }
        io
    }

    /// The device will not touch the work's memory again. Anything short of all of it is a failure.
    pub fn handle_flash_end(&mut self, id: IoId, is_done: bool, memory: &mut impl Memory) {
        self.cache.with_flash(|flash| flash.handle_end(id, is_done, memory));
    }

    /// A device that is now out of use. Call [`Self::handle_retired`] once no later start can
    /// trust what it holds. Until then, invalidations of its blocks are not durable.
    pub fn poll_failed_device(&mut self) -> Option<usize> {
        self.cache.with_flash(Flash::poll_failure)?
    }

    pub fn handle_retired(&mut self, device: usize) {
        self.cache.with_flash(|flash| flash.retire(device));
        self.review_waits();
    }

    /// Whether flash evicts for want of room in its index, while its devices have some.
    pub fn is_flash_index_too_small(&self) -> bool {
        self.cache.flash().is_some_and(Flash::is_index_too_small)
    }

    /// Whether it is still reading its tables. No host may be let in until that is over.
    pub fn is_starting(&self) -> bool {
        self.cache.flash().is_some_and(Flash::is_starting)
    }

    /// Blocks on flash, and the bytes that the start read to find them.
    pub fn recovered(&self) -> (u64, u64) {
        self.cache.flash().map_or((0, 0), |flash| {
            let blocks = (0..self.config.tenants.len()).map(|tenant| flash.blocks(tenant)).sum();
            (blocks, flash.table_bytes_read())
        })
    }

    /// Makes every block durable, for a stop. No host may still be connected.
    pub fn save_all(&mut self) {
        self.cache.save_all();
    }

    pub fn is_saved(&self) -> bool {
        self.cache.is_saved()
    }

    /// An invalidation comes out only once flash has its tombstone. So a device in use has applied
    /// all that the driver has heard of.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        let is_ready = match self.cache.cold.first() {
            Some(Notice::Invalidate(address, _)) => self.cache.write_tombstone(&address),
            Some(Notice::Erase { selector: Selector::CacheSalt(_), number, .. }) => {
                self.cache.has_recorded_erasure(number)
            }
            _ => true,
        };
        self.cache.cold.pop(is_ready)
    }

    pub fn has_notices(&self) -> bool {
        !self.cache.cold.is_empty()
    }

    /// A copy of a block. It must not overtake any notice on its way out.
    pub fn export(&mut self, address: &Address, memory: &impl Memory) -> Export {
        let may_wait = self.is_memory_coming();
        self.cache.export(address, may_wait, memory)
    }

    /// The first `count` of all [`Notice::Invalidate`] and [`Notice::Erase`] are durable.
    pub fn handle_invalidated(&mut self, count: u64) {
        self.cache.cold.acknowledge(count);
        self.review_waits();
    }

    /// The cold tier has passed this [`Notice::Barrier`], or [`FIRST_ERASURE`](crate::FIRST_ERASURE).
    pub fn handle_scrubbed(&mut self, number: u64) {
        self.cache.cold.note_scrubbed(number);
    }

    /// Starts to remove the blocks that have expired by now, if any tenant has a maximum age.
    pub fn sweep_expired(&mut self) {
        self.cache.sweep_expired();
    }

    /// The number of the latest erase, purge or sweep for expired blocks.
    pub fn erasures_begun(&self) -> u64 {
        self.cache.erasures_begun()
    }

    /// Whether the tier has no bytes left of the erasures up to this one.
    pub fn has_scrubbed(&self, tier: Tier, number: u64) -> bool {
        self.cache.has_scrubbed(tier, number)
    }

    /// The cold tier has gained a block, or lost it. A lookup can then say that it is on its way.
    pub fn handle_archived(&mut self, address: &Address, is_archived: bool) {
        self.cache.cold.set_archived(address, is_archived);
    }

    /// Takes in a verified block from the cold tier, which had acted on `invalidations` invalidations
    /// when it let the block go. A later one of its tenant could be for this very block, which is then dropped.
    /// False if it should be offered again in the next turn.
    pub fn restore(
        &mut self,
        address: &Address,
        block @ (.., bytes): (Checksum, Provenance, &[u8]),
        invalidations: u64,
        memory: &mut impl Memory,
    ) -> bool {
        let (length, dram) = (bytes.len().try_into().unwrap_or(u32::MAX), &self.cache.dram);
        let is_current = (self.cache.cold.is_unchanged_since(address.tenant, invalidations)
            || fault_point!(RestoreOverInvalidation))
            && length <= self.config.largest_block(dram.account(address.tenant).share.cap);
        let lacks_memory = self.cache.lacks_memory(address.tenant, dram.charge(length), true);
        if is_current && (self.is_starting() || (lacks_memory && self.is_memory_coming())) {
            self.cache.hurry();
            return false;
        }
        let generation = is_current.then(|| self.config.generations.next()).flatten();
        self.cache.restore(address, generation, block, memory);
        true
    }
}
