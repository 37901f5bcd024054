//! What each operation does to one item.

use kvdock_proto::{Item, Op, Status};

use crate::cache::dram::{BlockState, Slot};
use crate::cache::{Cache, Chain, Located, Miss};
use crate::namespaces::NamespaceId;
use crate::server::holds::{Hold, HoldKind, Holds};
use crate::server::in_flight::Origin;

/// One request being run.
pub(super) struct Operation<'a> {
    pub cache: &'a mut Cache,
    pub chain: &'a mut Chain,
    pub holds: &'a mut Holds,
    pub origin: Origin,
    pub namespace: NamespaceId,
    /// When the holds that it takes lapse.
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
    /// Turns a request's item into the reply's. `ticket` is a fresh id, for operations that need
    /// one. Returns the block that was pinned for a transfer, if any.
    pub fn apply(&mut self, item: &mut Item, ticket: u64) -> Result<Option<Slot>, Status> {
        match self.origin.head.op {
            Op::Put => return self.put(item, ticket).map(Some),
            Op::Get | Op::Recheck => return self.read(item).map(Some),
            Op::Lookup if self.origin.head.lease_ms == 0 => self.lookup(item),
            Op::Lookup => self.lease(item, ticket),
            Op::Reserve => self.reserve(item, ticket),
            Op::Commit => self.commit(item),
            Op::Release => self.end_hold(item, HoldKind::Lease),
            Op::Cancel => self.end_hold(item, HoldKind::Reservation),
            Op::Invalidate => self.invalidate(item),
        }
        .map(|()| None)
    }

    fn lookup(&mut self, item: &mut Item) -> Result<(), Status> {
        let found = self.locate(item).map_err(|miss| match miss {
            Miss::Reserved => Status::Busy,
            Miss::OnItsWay => {
                item.generation = Item::ON_ITS_WAY;
                Status::Absent
            }
            Miss::Absent => Status::Absent,
        })?;
        (item.generation, item.length) = (found.generation, found.length);
        if self.origin.head.refreshes() {
            self.cache.refresh((self.namespace, item), found, self.chain);
        }
        Ok(())
    }

    /// A block on flash is brought into DRAM meanwhile.
    fn lease(&mut self, item: &mut Item, ticket: u64) -> Result<(), Status> {
        let found = self.locate(item).map_err(|_| Status::Absent)?;
        self.check_room_to_hold()?;
        let slot = self.cache.pin(self.namespace, &item.key, found, &mut self.write_budget)?;
        self.hold(item, ticket, HoldKind::Lease, slot);
        Ok(())
    }

    fn reserve(&mut self, item: &mut Item, ticket: u64) -> Result<(), Status> {
        self.check_room_to_hold()?;
        let slot = self.allocate(item, ticket)?;
        self.hold(item, ticket, HoldKind::Reservation, slot);
        Ok(())
    }

    fn put(&mut self, item: &mut Item, ticket: u64) -> Result<Slot, Status> {
        if !item.checksum.is_known() {
            return Err(Status::UnknownChecksum);
        }
        let slot = if item.generation == 0 && !self.origin.head.defers_commit() {
            self.allocate(item, ticket)?
        } else {
            self.claim_reserved(item)?
        };
        item.generation = self.cache.dram[slot].generation;
        self.cache.dram.start_write(slot, item.checksum);
        Ok(slot)
    }

    fn claim_reserved(&mut self, item: &Item) -> Result<Slot, Status> {
        let slot = self.held(item, HoldKind::Reservation)?;
        match self.cache.dram[slot].state {
            BlockState::Evicting => Err(Status::Cancelled),
            BlockState::Reserved if self.cache.dram[slot].length != item.length => {
                Err(Status::WrongLength)
            }
            BlockState::Reserved => {
                self.cache.dram.pin(slot);
                Ok(slot)
            }
            _ => Err(Status::Busy),
        }
    }

    fn commit(&mut self, item: &Item) -> Result<(), Status> {
        let slot = self.held(item, HoldKind::Reservation)?;
        let outcome = match self.cache.dram[slot].state {
            BlockState::Written => {
                let position = self.cache.follow(slot, item.depth, self.chain);
                self.cache.commit(slot, position);
                Ok(())
            }
            BlockState::Evicting => Err(Status::Cancelled),
            _ => return Err(Status::NotWritten),
        };
        self.holds.end(item.generation, &mut self.cache.dram);
        outcome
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

    fn end_hold(&mut self, item: &Item, kind: HoldKind) -> Result<(), Status> {
        self.held(item, kind)?;
        self.holds.end(item.generation, &mut self.cache.dram);
        Ok(())
    }

    /// Also stops a write in progress, which may carry the very bytes being withdrawn.
    fn invalidate(&mut self, item: &Item) -> Result<(), Status> {
        let address = self.cache.address(self.namespace, item.key);
        let is_named = self.cache.has(&address, |generation| names(item, generation));
        // A slower tier may have what this one knows nothing of.
        if is_named || item.generation == 0 {
            self.cache.invalidate(address, self.next_generation);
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
        match self.cache.dram.find(self.namespace, &item.key) {
            Some(_) => Err(Status::Busy),
            None => {
                self.cache.dram.reserve(self.namespace, item, generation, &mut self.write_budget)
            }
        }
    }

    /// The committed block that the item names.
    #[inline]
    fn locate(&mut self, item: &Item) -> Result<Located, Miss> {
        let found = self.cache.locate(self.namespace, &item.key)?;
        self.is_on_flash = found.slot.is_none();
        if names(item, found.generation) { Ok(found) } else { Err(Miss::Absent) }
    }

    /// The block of the hold that the item names, if that hold is this session's.
    fn held(&self, item: &Item, kind: HoldKind) -> Result<Slot, Status> {
        let hold = self.holds.get(item.generation).ok_or(Status::NotHeld)?;
        let block = &self.cache.dram[hold.slot];
        let is_named = block.key == item.key && block.namespace == self.namespace;
        let is_own = hold.session == self.origin.session && hold.kind == kind;
        if is_named && is_own { Ok(hold.slot) } else { Err(Status::NotHeld) }
    }

    fn check_room_to_hold(&self) -> Result<(), Status> {
        if self.holds.has_room(self.origin.tenant) { Ok(()) } else { Err(Status::TableFull) }
    }

    fn hold(&mut self, item: &mut Item, ticket: u64, kind: HoldKind, slot: Slot) {
        let (Origin { session, tenant, .. }, lapses_at) = (self.origin, self.lapses_at);
        self.holds.insert(Hold { ticket, kind, session, tenant, slot, lapses_at });
        item.generation = ticket;
    }
}

/// Whether the item asks for this generation, or for any.
fn names(item: &Item, generation: u64) -> bool {
    item.generation == 0 || item.generation == generation
}
