//! Appends committed blocks to the logs, many at a time, straight from DRAM.

use super::Flash;
use super::format::{Trailer, record_bytes};
use super::geometry::{LOGS_PER_DEVICE, old_log, siblings};
use super::index::{Entry, Life, Name};
use super::io::{IoKind, Purpose};
use super::log::{Carried, Health, Log};
use crate::store::{Saving, Slot, State, Store};
use crate::{Memory, TenantId};

/// A write is about this long at most, so that a read never queues behind much.
const WRITE_BYTES: u64 = 4 << 20;
/// Writes in flight on one log. While its device has reads, one.
const DEPTH: usize = 2;
/// Less than this waits for more, up to the time below.
const WORTH_WRITING: u64 = 1 << 20;
const LINGER_MS: u64 = 50;
/// Writers wait while so much, or a quarter of DRAM, is not on flash yet.
const BACKLOG_BYTES: u64 = 64 << 20;
/// With no block this long in the queue, flash is keeping up and is worth waiting for.
const PATIENCE_MS: u64 = 1000;

/// Other devices take over from one whose I/O has been in flight for this long.
const LAG_MS: u64 = 80;
/// A device's logs take turns this often in a lap. Shorter turns would split chains between them.
const TURNS: u128 = 16;
/// The old log's load counts this much for a block that the policy remembers.
const KNOWN_PERCENT: u64 = 10;

/// A pinned block that waits for its write.
#[derive(Clone, Copy, Debug)]
pub(super) struct Queued {
    slot: Slot,
    since: u64,
}

/// A write that is being put together.
struct Batch {
    log_id: usize,
    /// Positions up to here hold nothing that is needed.
    limit: u64,
    bytes: u64,
    carried: Vec<Carried>,
}

impl Flash {
    /// Queues a committed block, unless flash is far behind or out of budget.
    pub fn offer(&mut self, store: &mut Store, slot: Slot) {
        let (bytes, is_reused) = (record_bytes(store[slot].length), store[slot].is_reused());
        let has_room = self.backlog <= self.dram_bytes / 2;
        let is_usable = self.logs.iter().any(|log| log.is_in_use());
        if has_room && is_usable && self.wear.may_write(bytes, is_reused) {
            store.pin(slot);
            store.set_saving(slot, Saving::Queued);
            self.queue.push_back(Queued { slot, since: self.now });
            self.backlog += bytes;
            self.has_news = true;
        } else {
            self.counters[usize::from(store[slot].tenant)].skipped += 1;
        }
    }

    /// Whether memory will come free soon. A slow device must not slow writers down.
    pub fn is_keeping_up(&self) -> bool {
        let is_recent = |since: u64| self.now - since <= PATIENCE_MS;
        let is_prompt = |log_id: usize| {
            let mut ios = self.in_flight_on_device(log_id);
            self.logs[log_id].is_in_use() && ios.all(|io| is_recent(io.since))
        };
        match self.queue.front() {
            Some(queued) => is_recent(queued.since) && (0..self.logs.len()).any(is_prompt),
            None => self.starts_of_record_io().any(is_recent),
        }
    }

    pub fn is_behind(&self) -> bool {
        self.backlog > BACKLOG_BYTES.min(self.dram_bytes / 4)
    }

    /// Someone waits for the queue, so it should not linger.
    pub fn hurry(&mut self) {
        (self.is_hurried, self.has_news) = (true, true);
    }

    /// Gives up on writing one block, `only` of that tenant, so that its memory can be used. False
    /// if none is queued.
    pub fn shed(&mut self, store: &mut Store, only: Option<TenantId>) -> bool {
        let will_do =
            |queued: &Queued| only.is_none_or(|id| id == store[queued.slot].tenant.into());
        let last = self.queue.iter().rposition(will_do);
        let Some(Queued { slot, .. }) = last.and_then(|at| self.queue.remove(at)) else {
            return false;
        };
        self.counters[usize::from(store[slot].tenant)].skipped += 1;
        self.release(store, slot, Saving::No);
        true
    }

    /// At a stop, queues what is in DRAM alone.
    pub(super) fn sweep(&mut self, store: &mut Store) {
        while let Some(slot) = self.unswept.filter(|&slot| slot < store.slots())
            && (self.queue.is_empty() || !self.is_behind())
        {
            self.unswept = Some(slot + 1);
            if store.get(slot).is_some_and(|block| {
                (block.state == State::Committed && block.saving != Saving::Queued)
                    && self.servable(Name::of(store, block.namespace, &block.key)).is_none()
            }) {
                self.offer(store, slot);
            }
        }
    }

    pub(super) fn write_new(&mut self, store: &mut Store, memory: &mut impl Memory) {
        while let Some(&Queued { slot, since }) = self.queue.front() {
            let bytes = record_bytes(store[slot].length);
            let is_due = self.is_hurried
                || self.unswept.is_some()
                || self.backlog >= WORTH_WRITING
                || self.now - since >= LINGER_MS;
            let fits = |log: &Log| log.is_in_use() && bytes <= log.geometry.largest_record();
            if store[slot].state != State::Committed || !self.logs.iter().any(fits) {
                self.queue.pop_front();
                self.release(store, slot, Saving::No);
                continue;
            }
            self.logs.iter_mut().filter(|log| fits(log)).for_each(|log| log.expected = bytes);
            let is_known = self.is_remembered(store, slot);
            let batch = is_due.then(|| self.best_batch(bytes, is_known)).flatten();
            let Some(mut batch) = batch else { return };
            while let Some(&Queued { slot, .. }) = self.queue.front()
                && store[slot].state == State::Committed
                && self.is_remembered(store, slot) == is_known
                && self.takes(&batch, record_bytes(store[slot].length))
            {
                self.queue.pop_front();
                self.add_new(&mut batch, slot, store, memory);
            }
            self.write(batch, store);
        }
        self.is_hurried = false;
    }

    pub(super) fn write_moves(&mut self, log_id: usize, store: &mut Store) {
        while !self.logs[log_id].unwritten.is_empty() && self.may_write(log_id) {
            let mut batch = self.batch(log_id, 0);
            while let Some(&carried) = self.logs[log_id].unwritten.front() {
                let (log, bytes) =
                    (&self.logs[carried.log_id], record_bytes(store[carried.slot].length));
                let fits = log.is_live(carried.serial, &self.index) && self.takes(&batch, bytes);
                if !fits && !batch.carried.is_empty() {
                    break;
                }
                let entry = self.index[log.place(carried.serial)];
                self.logs[log_id].unwritten.pop_front();
                if fits {
                    self.logs[log_id].moving -= bytes;
                    self.counters[usize::from(entry.tenant)].rewritten_bytes += bytes;
                    self.append(&mut batch, carried, entry);
                } else {
                    self.abandon_move(carried, store);
                }
            }
            self.write(batch, store);
        }
    }

    pub(super) fn end_write(
        &mut self,
        log_id: usize,
        first: u64,
        carried: &[Carried],
        store: &mut Store,
    ) {
        for (serial, carried) in (first..).zip(carried) {
            let (log, slot) = (&self.logs[log_id], carried.slot);
            let (place, is_written) = (log.place(serial), log.is_in_use());
            let source = &self.logs[carried.log_id];
            if carried.is_move && source.is_live(carried.serial, &self.index) {
                self.index[place].standing = self.index[source.place(carried.serial)].standing;
                self.logs[log_id].unsealed_moves.push((serial, *carried));
            }
            if is_written && self.index[place].life == Life::Writing {
                self.make_live(place);
            } else {
                self.index.forget(place);
            }
            match carried.is_move {
                true => store.unpin(slot),
                false if is_written => self.release(store, slot, Saving::Done),
                false => self.release(store, slot, Saving::No),
            }
        }
    }

    /// How far the log may be written: up to what is durably given up and is not being read.
    pub(super) fn limit(&self, log_id: usize) -> u64 {
        let reads = self.in_flight_on(log_id).filter_map(|io| match io.purpose {
            Purpose::Record { position, .. } => Some(position),
            _ => None,
        });
        let log = &self.logs[log_id];
        reads.fold(log.anchor.positions.start, u64::min) + log.geometry.bytes
    }

    fn is_remembered(&self, store: &Store, slot: Slot) -> bool {
        let name = Name::of(store, store[slot].namespace, &store[slot].key);
        self.policy.remembers(name.for_history())
    }

    /// Picks the log that has had the least for its size. The old log counts for more, by how much
    /// longer the policy wants a reused block to stay, unless this is such a block.
    fn best_batch(&self, bytes: u64, is_known: bool) -> Option<Batch> {
        let old_percent = if is_known { KNOWN_PERCENT } else { self.policy.stretch_percent() };
        let load = |log_id: usize| {
            let percent = if log_id == old_log(log_id) { old_percent } else { 100 };
            let log = &self.logs[log_id];
            (u128::from(log.taken * percent / 100) << 32) / u128::from(log.geometry.bytes)
        };
        let choice = |young| siblings(young).min_by_key(|&log_id| (load(log_id) * TURNS) >> 32);
        let fits = |&log_id: &usize| bytes <= self.logs[log_id].geometry.largest_record();
        let choices = (0..self.logs.len()).step_by(LOGS_PER_DEVICE).filter(fits).filter_map(choice);
        // A device that is merely busy is waited for, or a small one would fill before a large one.
        let least = choices.clone().filter(|&log_id| !self.lags(log_id)).map(load).min();
        let is_near =
            |&log_id: &usize| least.is_none_or(|least| load(log_id) <= least + (1 << 32) / TURNS);
        let ready = choices.filter(is_near).filter(|&log_id| self.may_write(log_id));
        let batches = ready.map(|log_id| self.batch(log_id, self.promised(log_id)));
        batches.filter(|batch| self.takes(batch, bytes)).min_by_key(|batch| load(batch.log_id))
    }

    fn lags(&self, log_id: usize) -> bool {
        let mut ios = self.in_flight_on_device(log_id);
        self.logs[log_id].health != Health::Good || ios.any(|io| self.now - io.since > LAG_MS)
    }

    fn may_write(&self, log_id: usize) -> bool {
        let log = &self.logs[log_id];
        let has_reads = siblings(log_id).any(|at| self.logs[at].reads > 0);
        let depth = if has_reads { 1 } else { DEPTH };
        log.health == Health::Good && !log.is_starting && log.writes < depth
    }

    fn batch(&self, log_id: usize, promised: u64) -> Batch {
        let limit = self.limit(log_id).saturating_sub(promised);
        Batch { log_id, limit, bytes: 0, carried: Vec::new() }
    }

    fn takes(&self, batch: &Batch, bytes: u64) -> bool {
        let log = &self.logs[batch.log_id];
        let position = log.geometry.place(log.head, bytes);
        let follows_on = position == log.head && !position.is_multiple_of(log.geometry.bytes);
        let is_short = batch.bytes + bytes <= WRITE_BYTES.min(self.dram_bytes / 16);
        (batch.carried.is_empty() || (follows_on && is_short))
            && (position + bytes <= batch.limit && bytes <= log.geometry.largest_record())
            && log.has_free_entry()
    }

    fn add_new(&mut self, batch: &mut Batch, slot: Slot, store: &Store, memory: &mut impl Memory) {
        let block = &store[slot];
        let (tenant, bytes) = (usize::from(block.tenant), record_bytes(block.length));
        let trailer = Trailer {
            identity: *store.namespaces.digest(block.namespace),
            key: block.key,
            tenant: self.tenant_tags[tenant],
            generation: block.generation,
            length: block.length,
            checksum: block.checksum,
        };
        trailer.encode(memory.bytes_mut(store.trailer(slot)));
        let name = Name::of(store, block.namespace, &block.key);
        // A copy on a slow device counted as absent.
        self.kill_all(name);
        let standing = self.policy.admit(name.for_history(), bytes);
        self.wear.count_new(bytes);
        self.counters[tenant].written_bytes += bytes;
        let (generation, length) = (block.generation, block.length);
        let entry = Entry { generation, length, standing, ..Entry::named(name) };
        self.append(
            batch,
            Carried { slot, log_id: batch.log_id, serial: 0, is_move: false },
            entry,
        );
    }

    fn append(&mut self, batch: &mut Batch, carried: Carried, entry: Entry) {
        let (log, bytes) = (&mut self.logs[batch.log_id], record_bytes(entry.length));
        let position = log.geometry.place(log.head, bytes);
        let log_id = batch.log_id.try_into().unwrap_or(u8::MAX);
        let entry = Entry { position, log_id, life: Life::Writing, ..entry };
        self.index.insert(log.place(log.next), entry);
        (log.next, log.head) = (log.next + 1, position + bytes);
        // With small records it is the index that sets the length of a lap.
        log.taken += bytes.max(log.geometry.bytes / log.capacity());
        if log.taken > log.geometry.bytes {
            self.logs.iter_mut().for_each(|log| log.taken -= log.taken / 4);
        }
        batch.bytes += bytes;
        batch.carried.push(carried);
    }

    fn write(&mut self, Batch { log_id, bytes, carried, .. }: Batch, store: &Store) {
        if !carried.is_empty() {
            let log = &self.logs[log_id];
            let (first, offset) =
                (log.next - carried.len() as u64, log.geometry.offset(log.head - bytes));
            let pieces = carried.iter().flat_map(|carried| store.ranges(carried.slot)).collect();
            self.issue(
                log_id,
                (IoKind::Write, offset),
                pieces,
                Purpose::Records { first, carried },
            );
        }
    }

    fn release(&mut self, store: &mut Store, slot: Slot, saving: Saving) {
        self.backlog -= record_bytes(store[slot].length);
        store.set_saving(slot, saving);
        store.unpin(slot);
    }
}
