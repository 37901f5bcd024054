//! What each operation does to one item.

use kvdock_proto::{Item, Op, Status};

use crate::exchange::Origin;
use crate::holds::{Hold, HoldKind, Holds};
use crate::namespaces::NamespaceId;
use crate::store::{Slot, State, Store};

/// One request being run.
pub(super) struct Operation<'a> {
    pub store: &'a mut Store,
    pub holds: &'a mut Holds,
    pub origin: Origin,
    pub namespace: NamespaceId,
    /// When the holds that it takes lapse.
    pub lapses_at: u64,
    pub max_block: u32,
    /// Payload bytes that the reply may still take.
    pub reply_budget: u32,
    /// Arena bytes that the request may still set aside.
    pub write_budget: u64,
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

    fn lookup(&self, item: &mut Item) -> Result<(), Status> {
        let block = &self.store[self.committed(item)?];
        (item.generation, item.length) = (block.generation, block.length);
        Ok(())
    }

    fn lease(&mut self, item: &mut Item, ticket: u64) -> Result<(), Status> {
        let slot = self.committed(item)?;
        self.check_room_to_hold()?;
        self.store.pin(slot);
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
        let slot = if item.generation == 0 && !self.origin.head.defer_commit {
            self.allocate(item, ticket)?
        } else {
            self.claim_reserved(item)?
        };
        item.generation = self.store[slot].generation;
        self.store.start_write(slot, item.checksum);
        Ok(slot)
    }

    fn claim_reserved(&mut self, item: &Item) -> Result<Slot, Status> {
        let slot = self.held(item, HoldKind::Reservation)?;
        match self.store[slot].state {
            State::Evicting => Err(Status::Cancelled),
            State::Reserved if self.store[slot].length != item.length => Err(Status::WrongLength),
            State::Reserved => {
                self.store.pin(slot);
                Ok(slot)
            }
            _ => Err(Status::Busy),
        }
    }

    fn commit(&mut self, item: &Item) -> Result<(), Status> {
        let slot = self.held(item, HoldKind::Reservation)?;
        let outcome = match self.store[slot].state {
            State::Written => {
                self.store.commit(slot);
                Ok(())
            }
            State::Evicting => Err(Status::Cancelled),
            _ => return Err(Status::NotWritten),
        };
        self.holds.end(item.generation, self.store);
        outcome
    }

    fn read(&mut self, item: &mut Item) -> Result<Slot, Status> {
        self.reply_budget = self.reply_budget.checked_sub(item.length).ok_or(Status::OverBudget)?;
        let slot = self.committed(item)?;
        let block = &self.store[slot];
        if block.length != item.length {
            return Err(Status::WrongLength);
        }
        (item.generation, item.checksum) = (block.generation, block.checksum);
        self.store.pin(slot);
        Ok(slot)
    }

    fn end_hold(&mut self, item: &Item, kind: HoldKind) -> Result<(), Status> {
        self.held(item, kind)?;
        self.holds.end(item.generation, self.store);
        Ok(())
    }

    /// Also stops a write in progress, which may carry the very bytes being withdrawn.
    fn invalidate(&mut self, item: &Item) -> Result<(), Status> {
        self.store.discard(self.named(item).ok_or(Status::Absent)?);
        Ok(())
    }

    fn allocate(&mut self, item: &Item, generation: u64) -> Result<Slot, Status> {
        if item.length > self.max_block {
            return Err(Status::TooLarge);
        }
        self.store.reserve(self.namespace, item, generation, &mut self.write_budget)
    }

    /// The block with the item's key, and with its generation if it gives one.
    fn named(&self, item: &Item) -> Option<Slot> {
        let slot = self.store.find(self.namespace, &item.key)?;
        (item.generation == 0 || item.generation == self.store[slot].generation).then_some(slot)
    }

    fn committed(&self, item: &Item) -> Result<Slot, Status> {
        let is_committed = |&slot: &Slot| self.store[slot].state == State::Committed;
        self.named(item).filter(is_committed).ok_or(Status::Absent)
    }

    /// The block of the hold that the item names, if that hold is this session's.
    fn held(&self, item: &Item, kind: HoldKind) -> Result<Slot, Status> {
        let hold = self.holds.get(item.generation).ok_or(Status::NotHeld)?;
        let block = &self.store[hold.slot];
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
