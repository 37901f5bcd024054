//! Reads a record straight into the memory that it is then sent from.

use kvdock_proto::{Checksum, Checksummer, Item, Status};

use super::Flash;
use super::format::{Trailer, fingerprint, record_bytes};
use super::geometry::old_log;
use super::index::Name;
use super::io::{IoKind, Purpose};
use super::log::{Carried, Log};
use crate::Memory;
use crate::namespaces::NamespaceId;
use crate::store::{Slot, State, Store};

/// Reads in flight on one log.
const DEPTH: usize = 64;
/// No third read starts while so much is in flight on its log. Deeper queues tend to complete all at
/// once, and the drive then stands idle while the replies are sent.
const BYTES_IN_FLIGHT: u64 = 2 << 20;

impl Flash {
    /// Starts to bring a block into DRAM, and gives the caller a pin on it.
    pub fn fetch(
        &mut self,
        store: &mut Store,
        namespace: NamespaceId,
        item: &Item,
        budget: &mut u64,
    ) -> Result<Slot, Status> {
        let place = self.servable(Name::of(store, namespace, &item.key)).ok_or(Status::Absent)?;
        let entry = self.index[place];
        let item = Item { length: entry.length, ..*item };
        let slot = store.reserve(namespace, &item, entry.generation, budget)?;
        store.start_fetch(slot);
        store.pin(slot);
        let log_id = usize::from(entry.log_id);
        let log = &mut self.logs[log_id];
        log.unread.push_back(Carried { slot, log_id, serial: log.serial(place), is_move: false });
        self.has_news = true;
        Ok(slot)
    }

    pub(super) fn read(&mut self, log_id: usize, store: &mut Store) {
        let has_room =
            |log: &Log| log.reads < 2 || (log.reads < DEPTH && log.reading_bytes < BYTES_IN_FLIGHT);
        while has_room(&self.logs[log_id])
            && let Some(carried) = self.logs[log_id].unread.pop_front()
        {
            let log = &self.logs[log_id];
            if log.is_live(carried.serial, &self.index) {
                let position = log.position(carried.serial, &self.index);
                let (what, pieces) =
                    ((IoKind::Read, log.geometry.offset(position)), store.ranges(carried.slot));
                self.issue(log_id, what, pieces.collect(), Purpose::Record { carried, position });
            } else {
                self.abandon_read(carried, store);
            }
        }
    }

    pub(super) fn end_read(
        &mut self,
        carried: Carried,
        is_done: bool,
        store: &mut Store,
        memory: &impl Memory,
    ) {
        let Carried { slot, log_id, serial, is_move } = carried;
        let trailer = Trailer::decode(memory.bytes(store.trailer(slot))).filter(|_| is_done);
        let (log, block) = (&self.logs[log_id], &store[slot]);
        let (place, tenant) = (log.place(serial), usize::from(block.tenant));
        let is_live = log.is_in_use() && log.is_live(serial, &self.index);
        let is_named = |trailer: &Trailer| match is_move {
            true => fingerprint(&trailer.identity, &trailer.key) == self.index[place].fingerprint,
            false => {
                trailer.identity == *store.namespaces.digest(block.namespace)
                    && trailer.key == block.key
            }
        };
        let expected = (self.tenant_tags[tenant], block.generation, block.length);
        let found = trailer
            .filter(|found| (found.tenant, found.generation, found.length) == expected)
            .filter(is_named)
            // After a misdirected write the payload can be another tenant's, under a whole trailer.
            .filter(|found| is_move || checksum_of(store, slot, memory) == found.checksum);
        self.counters[tenant].read_bytes += record_bytes(block.length);
        match found {
            Some(_) if is_move && is_live => {
                self.logs[old_log(log_id)].unwritten.push_back(carried)
            }
            Some(trailer) if block.state == State::Fetching => {
                store.finish_fetch(slot, trailer.checksum);
                store.unpin(slot);
            }
            _ => {
                if found.is_none() && is_live {
                    self.counters[tenant].bad_records += 1;
                    self.kill(place);
                }
                self.abandon_read(carried, store);
            }
        }
    }

    /// Makes the device's blocks miss for those who wait for them.
    pub(super) fn abandon_reads(&mut self, log_id: usize, store: &mut Store) {
        while let Some(carried) = self.logs[log_id].unread.pop_front() {
            self.abandon_read(carried, store);
        }
        for io in self.in_flight_on(log_id) {
            if let Purpose::Record { carried, .. } = io.purpose {
                store.discard(carried.slot);
            }
        }
    }

    fn abandon_read(&mut self, carried: Carried, store: &mut Store) {
        if carried.is_move {
            self.abandon_move(carried, store);
        } else {
            store.discard(carried.slot);
            store.unpin(carried.slot);
        }
    }
}

fn checksum_of(store: &Store, slot: Slot, memory: &impl Memory) -> Checksum {
    let mut checksummer = Checksummer::new(&store[slot].key, store[slot].length);
    store.payload(slot, memory).for_each(|piece| checksummer.update(piece));
    checksummer.finish()
}
