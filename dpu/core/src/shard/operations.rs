//! What each operation does to one item.

use kvdock_proto::{Item, Op, Status};

use crate::exchange::Origin;
use crate::flash::{Flash, Found, Name};
use crate::holds::{Hold, HoldKind, Holds};
use crate::namespaces::NamespaceId;
use crate::outer::{Address, Outbox};
use crate::store::{Slot, State, Store};

/// One request being run.
pub(super) struct Operation<'a> {
    pub store: &'a mut Store,
    pub flash: Option<&'a mut Flash>,
    pub outbox: &'a mut Outbox,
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
        let (found, _) = self.locate(item).map_err(|miss| {
            let slot = self.store.find(self.namespace, &item.key);
            let is_reserved = slot.is_some_and(|slot| self.store[slot].state == State::Reserved);
            if is_reserved { Status::Busy } else { miss }
        })?;
        (item.generation, item.length) = (found.generation, found.length);
        Ok(())
    }

    /// A block on flash is brought into DRAM meanwhile.
    fn lease(&mut self, item: &mut Item, ticket: u64) -> Result<(), Status> {
        let (_, slot) = self.locate(item)?;
        self.check_room_to_hold()?;
        let slot = self.pin_or_fetch(item, slot)?;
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
                self.outbox.offer(self.store, slot);
                self.flash.iter_mut().for_each(|flash| flash.offer(self.store, slot));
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
        let (found, slot) = self.locate(item)?;
        if found.length != item.length {
            return Err(Status::WrongLength);
        }
        let slot = self.pin_or_fetch(item, slot)?;
        (item.generation, item.checksum) = (found.generation, self.store[slot].checksum);
        if self.origin.head.op == Op::Get {
            self.count_use(item, Some(slot));
        }
        Ok(slot)
    }

    fn end_hold(&mut self, item: &Item, kind: HoldKind) -> Result<(), Status> {
        self.held(item, kind)?;
        self.holds.end(item.generation, self.store);
        Ok(())
    }

    /// Also stops a write in progress, which may carry the very bytes being withdrawn.
    fn invalidate(&mut self, item: &Item) -> Result<(), Status> {
        let slot = self.store.find(self.namespace, &item.key);
        let name = Name::of(self.store, self.namespace, &item.key);
        let is_named = slot.is_some_and(|slot| names(item, self.store[slot].generation))
            || self
                .flash
                .as_ref()
                .is_some_and(|flash| flash.has(name, |generation| names(item, generation)));
        // A slower tier may have what this one knows nothing of.
        if is_named || item.generation == 0 {
            slot.into_iter().for_each(|slot| self.store.discard(slot));
            self.flash.iter_mut().for_each(|flash| flash.kill_all(name));
            let address = Address::of(self.store, self.namespace, item.key);
            self.outbox.forget(address, self.next_generation);
        }
        if is_named { Ok(()) } else { Err(Status::Absent) }
    }

    fn allocate(&mut self, item: &Item, generation: u64) -> Result<Slot, Status> {
        if item.length > self.max_block {
            return Err(Status::TooLarge);
        }
        match self.store.find(self.namespace, &item.key) {
            Some(slot) if !self.store[slot].is_visible() => return Err(Status::Busy),
            // Someone computed this block again, which counts as a use.
            Some(slot) => {
                self.store.pin(slot);
                self.count_use(item, Some(slot));
                self.store.unpin(slot);
            }
            None if self.on_flash(item).is_some() => self.count_use(item, None),
            None => {
                return self.store.reserve(
                    self.namespace,
                    item,
                    generation,
                    &mut self.write_budget,
                );
            }
        }
        Err(Status::Exists)
    }

    /// The committed block that the item names, and its slot if it is in DRAM.
    fn locate(&mut self, item: &Item) -> Result<(Found, Option<Slot>), Status> {
        let slot = self.store.find(self.namespace, &item.key);
        let found = match slot.map(|slot| &self.store[slot]) {
            Some(block) => {
                let found = Found { generation: block.generation, length: block.length };
                block.is_visible().then_some(found)
            }
            None => self.on_flash(item),
        };
        self.is_on_flash = slot.is_none() && found.is_some();
        if slot.is_none() && found.is_none() {
            self.outbox.miss(self.store, self.namespace, item.key);
        }
        Ok((found.filter(|found| names(item, found.generation)).ok_or(Status::Absent)?, slot))
    }

    fn on_flash(&self, item: &Item) -> Option<Found> {
        self.flash.as_ref()?.find(Name::of(self.store, self.namespace, &item.key))
    }

    fn pin_or_fetch(&mut self, item: &Item, slot: Option<Slot>) -> Result<Slot, Status> {
        match (slot, &mut self.flash) {
            (Some(slot), _) => self.store.pin(slot),
            (None, Some(flash)) => {
                return flash.fetch(self.store, self.namespace, item, &mut self.write_budget);
            }
            (None, None) => {}
        }
        slot.ok_or(Status::Absent)
    }

    /// The caller holds a pin on `slot`.
    fn count_use(&mut self, item: &Item, slot: Option<Slot>) {
        if let Some(slot) = slot.filter(|&slot| self.store[slot].state == State::Committed) {
            self.store.count_use(slot);
            self.outbox.offer_reused(self.store, slot);
        }
        if let Some(flash) = &mut self.flash {
            flash.count_use(Name::of(self.store, self.namespace, &item.key), self.store, slot);
        }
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

/// Whether the item asks for this generation, or for any.
fn names(item: &Item, generation: u64) -> bool {
    item.generation == 0 || item.generation == generation
}
