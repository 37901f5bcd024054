//! Blocks on their way between a buffer and a device, and the events that tell how they ended.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;

use kvdock_proto::counters::Counter;

use super::format::PAGE;
use super::index::Index;
use super::io::{IoKind, Part, Purpose, Scheduler, cut_into_parts};
use super::table::Entry;

/// Whole pages of the driver's memory, lent to flash until an [`Event`] gives their token back.
#[derive(Debug)]
pub(crate) struct Buffer {
    pub token: usize,
    pub pieces: Vec<Range<u64>>,
}

impl Buffer {
    pub(super) fn bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.end - piece.start).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// The buffer is back, filled. It holds the block only if its bytes give this seal.
    Read { token: usize, seal: u32 },
    /// A read has failed or is overdue. Its buffer comes back later.
    Unreadable(usize),
    /// The buffer is back, from a write or from a read that was of no use.
    Returned(usize),
    /// It has read its tables.
    Recovered,
    /// It no longer holds the blocks that were on some device.
    DeviceFailed,
}

#[derive(Debug)]
struct Job {
    kind: IoKind,
    token: usize,
    /// The block's slot, and then its pieces'. Each is pinned.
    slots: Vec<usize>,
    bytes: u64,
    /// The memory of the footer that it writes.
    footer: Option<Range<u64>>,
    parts_left: usize,
    /// Nobody waits for it any more, and a write is out of the backlog.
    has_failed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Jobs {
    jobs: Slab<Job>,
    pub events: VecDeque<Event>,
    /// Bytes that are queued or being written.
    pub backlog: u64,
}

impl Jobs {
    /// Whether some job is still expected to end well.
    pub fn has_any(&self) -> bool {
        self.jobs.iter().any(|(_, job)| !job.has_failed)
    }

    pub fn read(&mut self, slot: usize, buffer: &Buffer, index: &mut Index, io: &mut Scheduler) {
        let (zone, account) = (index.zone_of(slot), index.entry(slot).name.account);
        for part in self.begin(IoKind::Read, slot, (buffer, None), index) {
            io.queue_read(zone, account, part);
        }
    }

    pub fn write(
        &mut self,
        slot: usize,
        memory: (&Buffer, Option<Range<u64>>),
        index: &mut Index,
        io: &mut Scheduler,
    ) {
        for part in self.begin(IoKind::Write, slot, memory, index) {
            io.queue_write(index.zone_of(slot), part);
        }
    }

    /// Returns a buffer that will not be written after all.
    pub fn give_back(&mut self, account: u16, buffer: &Buffer, index: &mut Index) {
        self.end_backlog(account, buffer.bytes(), index);
        self.events.push_back(Event::Returned(buffer.token));
    }

    /// Gives up on a zone's reads or writes. One in flight keeps its buffer until it ends.
    pub fn abandon(&mut self, zone: usize, kind: IoKind, index: &mut Index, io: &mut Scheduler) {
        for started in io.in_flight(zone).filter(|started| started.kind == kind) {
            if let Purpose::Blocks(jobs) = &started.purpose {
                jobs.iter().for_each(|&job| self.fail(job, index));
            }
        }
        for job in io.withdraw(zone, kind) {
            self.fail(job, index);
            self.end_part(job, true, index);
        }
    }

    /// A block that the device cannot read is dropped.
    pub fn end_part(&mut self, job: usize, is_done: bool, index: &mut Index) {
        let slot = self.jobs[job].slots[0];
        let entry @ Entry { name, seal, .. } = *index.entry(slot);
        let is_in_use = index.zones[index.zone_of(slot)].is_in_use();
        if !is_done {
            self.fail(job, index);
            if entry.is_block() && is_in_use {
                index.accounts[name.account].counters[Counter::FlashBadRecords] += 1;
                index.kill(slot);
            }
        }
        self.jobs[job].parts_left -= 1;
        if self.jobs[job].parts_left > 0 {
            return;
        }
        let Job { kind, token, slots, bytes, footer, has_failed, .. } = self.jobs.remove(job);
        if kind == IoKind::Read {
            index.accounts[name.account].counters[Counter::FlashReadBytes] += bytes;
        } else if !has_failed {
            self.end_backlog(name.account, bytes, index);
            index.mark_written(slot);
        }
        let zone = index.zone_of(slot);
        slots.into_iter().for_each(|slot| index.zones[zone].table.unpin(slot));
        footer.into_iter().for_each(|page| index.zones[zone].footers.give_back(page));
        let is_filled = kind == IoKind::Read && !has_failed;
        self.events.push_back(if is_filled {
            Event::Read { token, seal }
        } else {
            Event::Returned(token)
        });
    }

    fn begin(
        &mut self,
        kind: IoKind,
        slot: usize,
        (buffer, footer): (&Buffer, Option<Range<u64>>),
        index: &mut Index,
    ) -> Vec<Part> {
        let zone = index.zone_of(slot);
        let zone = &mut index.zones[zone];
        let (slots, runs): (Vec<usize>, Vec<Range<u64>>) = zone.table.pin(slot).into_iter().unzip();
        let on_device = runs.into_iter().map(|run| {
            let start = zone.geometry().data_offset(run.start);
            start..start + (run.end - run.start) * PAGE
        });
        let in_memory = Vec::from_iter(buffer.pieces.iter().chain(&footer).cloned());
        let parts = cut_into_parts(on_device, &in_memory, self.jobs.vacant_key());
        let (token, bytes, parts_left) = (buffer.token, buffer.bytes(), parts.len());
        self.jobs.insert(Job { kind, token, slots, bytes, footer, parts_left, has_failed: false });
        parts
    }

    fn fail(&mut self, job: usize, index: &mut Index) {
        let Job { kind, token, bytes, ref slots, ref mut has_failed, .. } = self.jobs[job];
        let account = index.entry(slots[0]).name.account;
        match (std::mem::replace(has_failed, true), kind) {
            (true, _) => {}
            (false, IoKind::Read) => self.events.push_back(Event::Unreadable(token)),
            (false, _) => self.end_backlog(account, bytes, index),
        }
    }

    fn end_backlog(&mut self, account: u16, bytes: u64, index: &mut Index) {
        self.backlog -= bytes;
        index.accounts[account].backlog -= bytes;
    }
}
