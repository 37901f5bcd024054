//! Brings blocks from flash into DRAM, verifies them, and takes back the memory that flash was lent.

use kvdock_proto::fault_point;
use kvdock_proto::{BlockKey, Checksummer, Item, Status};

use super::dram::{BlockState, Slot};
use super::flash::{Event, Flash, FlashIo, seal};
use super::tasks::Task;
use super::{Cache, Chain, Located, Position, buffer_of, name_in};
use crate::Memory;
use crate::namespaces::NamespaceId;

/// So much is checksummed in one turn, which takes about a millisecond.
const BYTES_PER_TURN: u64 = 8 << 20;

/// A block that has been read. It still has the pin that flash was given.
#[derive(Debug)]
pub(super) struct Verification {
    slot: Slot,
    seal: u32,
    checksummer: Checksummer,
    done: u64,
}

impl Cache {
    pub fn poll_flash(&mut self, memory: &mut impl Memory) -> Option<FlashIo> {
        self.with_flash(|flash| flash.poll_io(memory))?
    }

    /// Acts on flash, and then on the events that follow. `None` if there is no flash.
    pub fn with_flash<T>(&mut self, act: impl FnOnce(&mut Flash) -> T) -> Option<T> {
        let result = act(self.flash.as_mut()?);
        while let Some(event) = self.flash.as_mut()?.poll_event() {
            match event {
                Event::Read { token: slot, seal } => {
                    let checksummer =
                        Checksummer::new(&self.dram[slot].key, self.dram[slot].length);
                    self.verifications.push_back(Verification { slot, seal, checksummer, done: 0 });
                }
                Event::Unreadable(slot) => self.dram.discard(slot),
                Event::Returned(slot) => self.dram.unpin(slot),
                // Who was active is not stored, so a restart gives each a new chance to show it.
                Event::Recovered => {
                    for tenant in 0..self.last_requests.len() {
                        if self.flash.as_ref()?.blocks(tenant) > 0 {
                            self.note_request(tenant);
                        }
                    }
                }
                Event::DeviceFailed => self.tasks.push_back(Task::Save { next: 0 }),
            }
        }
        Some(result)
    }

    /// Starts to read a block that has just been found, or counts a use of one that is in DRAM. It
    /// leaves most of DRAM to the requests that a host waits for.
    pub fn prefetch(
        &mut self,
        (namespace, item): (NamespaceId, &Item),
        found: Located,
        (chain, budget): (&mut Chain, &mut u64),
    ) -> Result<(), Status> {
        if found.slot.is_some() {
            self.refresh((namespace, item), found, chain);
        } else if self.dram.write_budget() < self.dram.arena_bytes() / 2 {
            return Err(Status::Full);
        } else {
            self.fetch(namespace, &item.key, found, budget)?;
        }
        Ok(())
    }

    /// Starts to read a block that is on flash alone. Its one pin is flash's.
    pub(super) fn fetch(
        &mut self,
        namespace: NamespaceId,
        key: &BlockKey,
        found: Located,
        budget: &mut u64,
    ) -> Result<Slot, Status> {
        let item = Item { length: found.length, ..Item::new(*key) };
        let stored = self.provenance(&self.address(namespace, *key), found).stored;
        let stored = if fault_point!(ResetAge) { self.wall_time() } else { stored };
        let slot = self.dram.reserve(namespace, &item, (found.generation, stored), budget)?;
        self.dram.start_fetch(slot);
        let (address, buffer) = (self.address_in(slot), buffer_of(&self.dram, slot));
        self.flash.iter_mut().for_each(|flash| flash.read(name_in(flash, &address), &buffer));
        Ok(slot)
    }

    pub(super) fn verify(&mut self, memory: &impl Memory) {
        let mut left = BYTES_PER_TURN;
        while left > 0
            && let Some(mut own) = self.verifications.pop_front()
        {
            let length = u64::from(self.dram[own.slot].length);
            let within = own.done..length.min(own.done + left);
            (left, own.done) = (left - (within.end - within.start), within.end);
            self.dram
                .payload(own.slot, within, memory)
                .for_each(|piece| own.checksummer.update(piece));
            if own.done < length {
                self.verifications.push_front(own);
            } else {
                self.end_fetch(own);
            }
        }
    }

    /// After a misdirected read or write, the bytes can be any tenant's.
    fn end_fetch(&mut self, Verification { slot, seal: expected, checksummer, .. }: Verification) {
        let (block, address, checksum) =
            (&self.dram[slot], self.address_in(slot), checksummer.finish());
        let generation = block.generation;
        if seal((&address.identity, &address.key), generation, block.length, checksum) != expected
            && !fault_point!(TrustFlash)
        {
            self.with_flash(|flash| flash.reject(name_in(flash, &address), generation));
            self.dram.discard(slot);
        } else if block.state == BlockState::Fetching {
            self.dram.finish_fetch(slot, checksum);
            self.commit(slot, Position::default());
        }
        self.dram.unpin(slot);
    }
}
