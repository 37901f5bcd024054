//! The seams to the drivers of flash and of the outer tiers.

use kvdock_proto::{Checksum, Item};

use super::Shard;
use crate::flash::{Flash, FlashIo, IoId, Name};
use crate::store::{Slot, State};
use crate::{Address, Memory, Notice};

impl Shard {
    /// The next work for a device. Poll until `None` after each round of events.
    pub fn poll_flash(&mut self, memory: &mut impl Memory) -> Option<FlashIo> {
        let io = self.flash.as_mut()?.poll(&mut self.store, memory);
        if io.is_none() {
            self.review_waits();
        }
        io
    }

    /// The device will not touch the work's memory again. Anything short of all of it is a failure.
    pub fn handle_flash_end(&mut self, id: IoId, is_done: bool, memory: &mut impl Memory) {
        if let Some(flash) = &mut self.flash {
            flash.handle_end(id, is_done, &mut self.store, memory);
        }
    }

    /// A device that is now out of use. Call [`Self::handle_retired`] once no later start can
    /// trust what it holds. Until then, invalidations of its blocks are not durable.
    pub fn poll_failed_device(&mut self) -> Option<usize> {
        self.flash.as_mut()?.poll_failure()
    }

    pub fn handle_retired(&mut self, device: usize) {
        self.flash.iter_mut().for_each(|flash| flash.retire(device));
        self.review_waits();
    }

    /// Whether it is still reading its summaries. No host may be let in until that is over.
    pub fn is_starting(&self) -> bool {
        self.flash.as_ref().is_some_and(Flash::is_starting)
    }

    /// Blocks on flash, and the bytes that the start read to find them.
    pub fn recovered(&self) -> (u64, u64) {
        self.flash.as_ref().map_or((0, 0), |flash| {
            let blocks = (0..self.config.tenants.len()).map(|tenant| flash.blocks(tenant)).sum();
            (blocks, flash.summary_bytes_read())
        })
    }

    /// Writes and seals every block, for a stop. No host may still be connected.
    pub fn save_all(&mut self) {
        self.flash.iter_mut().for_each(Flash::save_all);
    }

    pub fn is_saved(&self) -> bool {
        self.flash.as_ref().is_none_or(|flash| flash.is_saved(&self.store))
    }

    /// An invalidation comes out only once flash has its tombstone. So a device in use has applied
    /// all that the driver has heard of.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        if let (Some(Notice::Forget(address, _)), Some(flash)) =
            (self.outbox.notices.front(), &mut self.flash)
            && !flash.bury(Name::new(address.tenant, &address.identity, &address.key))
        {
            return None;
        }
        self.outbox.notices.pop_front()
    }

    pub fn has_notices(&self) -> bool {
        !self.outbox.notices.is_empty()
    }

    /// A copy of a block, if it is in DRAM. It must not overtake any notice on its way out.
    pub fn export(&self, address: &Address, memory: &impl Memory) -> Option<(Checksum, Vec<u8>)> {
        let namespace = self.store.namespaces.find(address.tenant, &address.identity)?;
        let slot = self.store.find(namespace, &address.key)?;
        let block = Some(&self.store[slot]).filter(|block| block.state == State::Committed)?;
        Some((block.checksum, self.store.payload(slot, memory).collect::<Vec<_>>().concat()))
    }

    /// The first `count` of all [`Notice::Forget`] are durable.
    pub fn handle_forgotten(&mut self, count: u64) {
        self.outbox.acknowledge(count);
        self.review_waits();
    }

    /// Takes in a verified block from the cold tier, which had acted on `forgotten` invalidations
    /// when it let the block go. A later one could be for this very block, which is then dropped.
    /// False if it should be offered again after the next I/O.
    pub fn restore(
        &mut self,
        address: &Address,
        (checksum, bytes): (Checksum, &[u8]),
        forgotten: u64,
        memory: &mut impl Memory,
    ) -> bool {
        let &Address { tenant, identity, key } = address;
        let length = bytes.len().try_into().unwrap_or(u32::MAX);
        let is_on_flash = |flash: &Flash| flash.find(Name::new(tenant, &identity, &key)).is_some();
        if forgotten != self.outbox.forgotten()
            || length > self.config.largest_block(self.store.account(tenant).cap)
            || self.flash.as_ref().is_some_and(is_on_flash)
        {
            return true;
        }
        if self.wants_patience(tenant, self.store.charge(length), true) {
            return false;
        }
        let namespace = self.store.namespaces.acquire(tenant, identity);
        let (item, mut budget) = (Item { length, ..Item::new(key) }, self.store.write_budget());
        if self.store.find(namespace, &key).is_none()
            && let Some(generation) = self.config.generations.next()
            && let Ok(slot) = self.store.reserve(namespace, &item, generation, &mut budget)
        {
            self.fill(slot, checksum, bytes, memory);
            self.outbox.count_restored(tenant);
        }
        self.store.namespaces.release(namespace);
        true
    }

    fn fill(&mut self, slot: Slot, checksum: Checksum, mut bytes: &[u8], memory: &mut impl Memory) {
        self.store.start_write(slot, checksum);
        for range in self.store.ranges(slot) {
            let piece = memory.bytes_mut(range);
            let (now, later) = bytes.split_at(piece.len().min(bytes.len()));
            piece[..now.len()].copy_from_slice(now);
            bytes = later;
        }
        self.store.finish_write(slot);
        self.store.commit(slot);
        self.flash.iter_mut().for_each(|flash| flash.offer(&mut self.store, slot));
        self.store.unpin(slot);
    }
}
