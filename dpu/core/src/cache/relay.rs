//! Copies blocks out for the cold tier or another node, and takes in those that they give.

use kvdock_proto::counters::Counter;
use kvdock_proto::{Checksum, Item, Status};

use super::cold::Address;
use super::dram::BlockState;
use super::selector::Provenance;
use super::{Cache, Position, name_in};
use crate::{Memory, Wiped};

#[derive(Debug, PartialEq, Eq)]
pub enum Export {
    Copied(Checksum, Provenance, Wiped),
    /// It is on flash. Ask again in a later turn.
    Later,
    Absent,
}

impl Cache {
    /// `may_wait` says whether memory that is lacking will come free.
    pub fn export(&mut self, address: &Address, may_wait: bool, memory: &impl Memory) -> Export {
        let Some(found) = self.find_address(address) else { return Export::Absent };
        let provenance = self.provenance(address, found);
        match found.slot {
            Some(slot) if self.dram[slot].state == BlockState::Committed => {
                let pieces = self.dram.payload(slot, 0..found.length.into(), memory);
                Export::Copied(
                    self.dram[slot].checksum,
                    provenance,
                    Wiped(pieces.collect::<Vec<_>>().concat()),
                )
            }
            Some(_) => Export::Later,
            None => {
                let namespace = self.dram.namespaces.acquire(
                    address.tenant,
                    address.identity,
                    provenance.model,
                );
                let mut budget = self.memory_budget(false);
                let fetched = self.fetch(namespace, &address.key, found, &mut budget);
                self.dram.namespaces.release(namespace);
                if fetched.is_ok() || may_wait { Export::Later } else { Export::Absent }
            }
        }
    }

    /// Stores the block as this `generation`, unless there is none, or no room, or it is here.
    pub fn restore(
        &mut self,
        address: &Address,
        generation: Option<u64>,
        block: (Checksum, Provenance, &[u8]),
        memory: &mut impl Memory,
    ) {
        self.cold.note_answer();
        if generation.is_some_and(|own| self.insert(address, (own, 0), block, memory).is_ok()) {
            self.counters[address.tenant][Counter::ColdRestored] += 1;
        }
    }

    /// Commits a copy of a block, unless its key is taken or it has expired.
    pub fn insert(
        &mut self,
        address: &Address,
        (generation, placement_key): (u64, u64),
        (checksum, provenance, mut bytes): (Checksum, Provenance, &[u8]),
        memory: &mut impl Memory,
    ) -> Result<(), Status> {
        if self.find_address(address).is_some() {
            return Err(Status::Exists);
        } else if self.slot_of(address).is_some() {
            return Err(Status::Busy);
        } else if self.erasures.is_expired(address.tenant, provenance) {
            return Err(Status::Cancelled);
        }
        let namespace =
            self.dram.namespaces.acquire(address.tenant, address.identity, provenance.model);
        let item =
            Item { length: bytes.len().try_into().unwrap_or(u32::MAX), ..Item::new(address.key) };
        let mut budget = self.memory_budget(true);
        let reserved =
            self.dram.reserve(namespace, &item, (generation, provenance.stored), &mut budget);
        if let Ok(slot) = reserved {
            self.dram.place(slot, placement_key);
            self.dram.start_write(slot, checksum);
            for range in self.dram.ranges(slot) {
                let piece = memory.bytes_mut(range);
                let (now, later) = bytes.split_at(piece.len().min(bytes.len()));
                piece[..now.len()].copy_from_slice(now);
                bytes = later;
            }
            self.dram.finish_write(slot);
            self.commit(slot, Position::default());
            self.dram.unpin(slot);
        }
        self.dram.namespaces.release(namespace);
        reserved.map(drop)
    }

    /// Drops this generation of a block that another node has taken. False if it has gone already.
    pub fn remove(&mut self, address: &Address, generation: u64) -> bool {
        let is_here = self.find_address(address).is_some_and(|own| own.generation == generation);
        if is_here {
            self.slot_of(address).into_iter().for_each(|slot| self.dram.discard(slot));
            self.with_flash(|flash| flash.kill(name_in(flash, address)));
        }
        is_here
    }

    pub fn forget_placement(&mut self, address: &Address) {
        self.slot_of(address).into_iter().for_each(|slot| self.dram.forget_placement(slot));
    }
}
