//! What each operation does to one item.

use kvdock_proto::fault_point;
use kvdock_proto::{Item, Op, SaltTag, Status};

use crate::Selector;
use crate::cache::dram::{BlockState, Slot};
use crate::cache::{Cache, Chain, Located, Miss};
use crate::namespaces::NamespaceId;
use crate::server::in_flight::Origin;
use crate::server::moves::{Moves, Removal};
use crate::server::reservations::{Reservation, Reservations};

/// One request being run.
pub(super) struct Operation<'a> {
    pub cache: &'a mut Cache,
    pub chain: &'a mut Chain,
    pub reservations: &'a mut Reservations,
    pub moves: &'a mut Moves,
    /// Only a writer is believed about where a block belongs.
    pub may_write: bool,
    pub origin: Origin,
    pub namespace: NamespaceId,
    /// When the reservations that it takes lapse.
    pub lapses_at: u64,
    pub next_generation: u64,
    pub max_block: u32,
    /// Payload bytes that the reply may still take.
    pub reply_budget: u32,
    /// Arena bytes that the request may still set aside.
    pub write_budget: u64,
    /// Set when an item is found on flash alone.
    pub is_on_flash: bool,
}

impl Operation<'_> {
    /// Turns a request's item into the reply's. `generation` is a fresh one, for a new block.
    /// Returns the block that was pinned for a transfer, if any.
    pub fn apply(&mut self, item: &mut Item, generation: u64) -> Result<Option<Slot>, Status> {
        let head = self.origin.head;
        let placement_key = item.placement_key_in(head.op).map(std::mem::take);
        let outcome = self.run(item, generation);
        if let Some(given) = placement_key.filter(|_| head.op != Op::Lookup || head.refreshes())
            && matches!(outcome, Ok(_) | Err(Status::Exists))
        {
            let given = if self.may_write { given } else { 0 };
            self.moves.note_use(self.cache, (self.namespace, &item.key), given);
        }
        outcome
    }

    fn run(&mut self, item: &mut Item, generation: u64) -> Result<Option<Slot>, Status> {
        match self.origin.head.op {
            Op::Put => self.put(item, generation).map(Some),
            Op::Get | Op::Recheck => self.read(item).map(Some),
            Op::Lookup => self.lookup(item).map(|()| None),
            Op::Reserve => self.reserve(item, generation).map(|()| None),
            Op::Invalidate => self.invalidate(item).map(|()| None),
            Op::Retain | Op::Release | Op::Prefetch => self.hint(item).map(|()| None),
            Op::Erase => self.erase(item).map(|()| None),
        }
    }

    fn hint(&mut self, item: &mut Item) -> Result<(), Status> {
        let Origin { head, tenant, .. } = self.origin;
        match head.op {
            Op::Retain => {
                return self.cache.retain(
                    self.namespace,
                    item,
                    (!head.flag).then_some(head.reserve_ms),
                );
            }
            Op::Release if head.flag => self.cache.release_named(tenant, item.generation),
            Op::Release => self.cache.release(self.namespace, item, self.chain),
            _ => {
                let (found, room) = (self.find(item)?, (&mut *self.chain, &mut self.write_budget));
                self.cache.prefetch((self.namespace, item), found, room)?;
            }
        }
        Ok(())
    }

    fn erase(&mut self, item: &Item) -> Result<(), Status> {
        let (tenant, tag) = (self.origin.tenant, SaltTag::of_key(&item.key));
        if !fault_point!(MoveOverErase) {
            self.moves.fence.add(tenant, Removal::CacheSalt(tag));
        }
        self.cache.erase(tenant, Selector::CacheSalt(tag), self.next_generation);
        Ok(())
    }

    /// The item of a miss says why.
    #[inline]
    fn find(&mut self, item: &mut Item) -> Result<Located, Status> {
        self.locate(item).map_err(|miss| match miss {
            Miss::Reserved => Status::Busy,
            Miss::OnItsWay => {
                item.generation = Item::ON_ITS_WAY;
                Status::Absent
            }
            Miss::Absent => Status::Absent,
        })
    }

    fn lookup(&mut self, item: &mut Item) -> Result<(), Status> {
        let found = self.find(item)?;
        (item.generation, item.length) = (found.generation, found.length);
        if self.origin.head.refreshes() {
            self.cache.refresh((self.namespace, item), found, self.chain);
        } else if self.origin.head.reorders() {
            self.cache.reorder((self.namespace, item), found, self.chain);
        }
        Ok(())
    }

    fn reserve(&mut self, item: &mut Item, generation: u64) -> Result<(), Status> {
        let (Origin { session, tenant, .. }, lapses_at) = (self.origin, self.lapses_at);
        if !self.reservations.has_room(tenant) {
            return Err(Status::TableFull);
        }
        let slot = self.allocate(item, generation)?;
        self.reservations.insert(Reservation { session, tenant, slot, lapses_at });
        item.generation = generation;
        Ok(())
    }

    fn put(&mut self, item: &mut Item, generation: u64) -> Result<Slot, Status> {
        if !item.checksum.is_known() {
            return Err(Status::UnknownChecksum);
        }
        let slot = self.allocate(item, generation)?;
        item.generation = generation;
        self.cache.dram.start_write(slot, item.checksum);
        Ok(slot)
    }

    fn read(&mut self, item: &mut Item) -> Result<Slot, Status> {
        self.reply_budget = self.reply_budget.checked_sub(item.length).ok_or(Status::OverBudget)?;
        let found = self.locate(item).map_err(|_| Status::Absent)?;
        if found.length != item.length {
            return Err(Status::WrongLength);
        }
        let slot = self.cache.pin(self.namespace, &item.key, found, &mut self.write_budget)?;
        (item.generation, item.checksum) = (found.generation, self.cache.dram[slot].checksum);
        Ok(slot)
    }

    /// Also stops a write in progress, which may carry the very bytes being withdrawn.
    fn invalidate(&mut self, item: &Item) -> Result<(), Status> {
        let address = self.cache.address(self.namespace, item.key);
        if !fault_point!(MoveOverInvalidation) {
            self.moves.fence.add(address.tenant, Removal::Block(&item.key));
        }
        let is_named = self.cache.has(&address, |generation| names(item, generation));
        // A slower tier may have what this one knows nothing of.
        if is_named || item.generation == 0 {
            let slot = self.cache.dram.find(self.namespace, &item.key);
            let reserved = slot.filter(|&slot| self.cache.dram[slot].state == BlockState::Reserved);
            self.cache.invalidate(address, self.next_generation);
            if let Some(slot) = reserved {
                self.reservations.end_where(&mut self.cache.dram, |own, _| own.slot == slot);
            }
        }
        if is_named { Ok(()) } else { Err(Status::Absent) }
    }

    fn allocate(&mut self, item: &Item, generation: u64) -> Result<Slot, Status> {
        if item.length > self.max_block {
            return Err(Status::TooLarge);
        }
        if let Some(found) = self.cache.find(self.namespace, &item.key) {
            // Someone computed this block again, which counts as a use.
            self.cache.refresh((self.namespace, item), found, self.chain);
            return Err(Status::Exists);
        }
        if let Some(slot) = self.cache.dram.find(self.namespace, &item.key) {
            self.cache.discard_if_picked(slot);
            if self.cache.dram.find(self.namespace, &item.key).is_some() {
                return Err(Status::Busy);
            }
        }
        let birth = (generation, self.cache.wall_time());
        self.cache.dram.reserve(self.namespace, item, birth, &mut self.write_budget)
    }

    /// The committed block that the item names.
    #[inline]
    fn locate(&mut self, item: &Item) -> Result<Located, Miss> {
        let found = self.cache.locate(self.namespace, &item.key)?;
        self.is_on_flash = found.slot.is_none();
        if names(item, found.generation) && !fault_point!(AlwaysMiss) {
            Ok(found)
        } else {
            Err(Miss::Absent)
        }
    }
}

/// Whether the item asks for this generation, or for any.
fn names(item: &Item, generation: u64) -> bool {
    item.generation == 0 || item.generation == generation || fault_point!(IgnoreGeneration)
}
