//! The seam that every flash driver works through.

use std::ops::Range;

use super::Flash;
use super::geometry::{LOGS_PER_DEVICE, siblings};
use super::log::{Carried, Health};
use crate::Memory;
use crate::store::Store;

/// A read that takes longer than this makes its device slow.
const SLOW_MS: u64 = 1000;
/// Anything that takes longer than this makes its device failed.
const FAILED_MS: u64 = 60_000;

/// Names a [`FlashIo`] until its end is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IoId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoKind {
    Read,
    Write,
    /// Makes every write that has ended durable.
    Flush,
}

/// Work for a device. These may run, and end, in any order.
#[derive(Clone, Debug)]
pub struct FlashIo {
    pub id: IoId,
    /// A position in [`FlashConfig::devices`](super::FlashConfig::devices).
    pub device: usize,
    pub kind: IoKind,
    pub offset: u64,
    /// Whole pages of the shard's memory, which lie one after another on the device.
    pub pieces: Vec<Range<u64>>,
}

#[derive(Debug)]
pub(super) enum Purpose {
    Record {
        carried: Carried,
        position: u64,
    },
    /// Each record's new serial follows on from `first`.
    Records {
        first: u64,
        carried: Vec<Carried>,
    },
    TaskRead(Range<u64>),
    /// A task's write or flush.
    TaskWrite,
}

#[derive(Debug)]
pub(super) struct InFlight {
    pub log_id: usize,
    pub purpose: Purpose,
    bytes: u64,
    pub since: u64,
}

impl Flash {
    pub(super) fn issue(
        &mut self,
        log_id: usize,
        (kind, offset): (IoKind, u64),
        pieces: Vec<Range<u64>>,
        purpose: Purpose,
    ) {
        let log = &mut self.logs[log_id];
        let bytes = pieces.iter().map(|piece| piece.end - piece.start).sum();
        match purpose {
            Purpose::Record { .. } => {
                log.reads += 1;
                log.reading_bytes += bytes;
            }
            Purpose::Records { .. } => log.writes += 1,
            Purpose::TaskRead(_) | Purpose::TaskWrite => log.task_ios += 1,
        }
        let id = IoId(self.in_flight.insert(InFlight { log_id, purpose, bytes, since: self.now }));
        self.unpolled.push_back(FlashIo {
            id,
            device: log_id / LOGS_PER_DEVICE,
            kind,
            offset,
            pieces,
        });
    }

    pub(super) fn issue_flush(&mut self, log_id: usize) {
        self.issue(log_id, (IoKind::Flush, 0), Vec::new(), Purpose::TaskWrite);
    }

    /// Writes staged pages over one copy of the summary pages that start at `number`.
    pub(super) fn issue_pages(&mut self, log_id: usize, copy: u64, number: u64, pages: Range<u64>) {
        self.wear.count_upkeep(pages.end - pages.start);
        let offset = self.logs[log_id].geometry.page_offset(copy, number);
        self.issue(log_id, (IoKind::Write, offset), vec![pages], Purpose::TaskWrite);
    }

    pub fn poll(&mut self, store: &mut Store, memory: &mut impl Memory) -> Option<FlashIo> {
        if self.unpolled.is_empty() && std::mem::take(&mut self.has_news) {
            self.schedule(store, memory);
        }
        self.unpolled.pop_front()
    }

    fn schedule(&mut self, store: &mut Store, memory: &mut impl Memory) {
        self.sweep(store);
        for log_id in 0..self.logs.len() {
            self.write_moves(log_id, store);
        }
        self.write_new(store, memory);
        // A device's young log comes first, since its moves tell the old one to make room.
        for log_id in 0..self.logs.len() {
            if self.logs[log_id].is_in_use() {
                self.reclaim(log_id, store);
                self.read(log_id, store);
                self.recover(log_id, memory);
                self.checkpoint(log_id, memory);
            }
        }
    }

    pub fn handle_end(
        &mut self,
        id: IoId,
        is_done: bool,
        store: &mut Store,
        memory: &mut impl Memory,
    ) {
        let InFlight { log_id, purpose, bytes, .. } = self.in_flight.remove(id.0);
        let is_write = matches!(purpose, Purpose::Records { .. } | Purpose::TaskWrite);
        if is_write && !is_done {
            self.fail(log_id, store);
        }
        let log = &mut self.logs[log_id];
        match purpose {
            Purpose::Record { carried, .. } => {
                log.reads -= 1;
                log.reading_bytes -= bytes;
                self.end_read(carried, is_done, store, memory);
            }
            Purpose::Records { first, carried } => {
                log.writes -= 1;
                self.end_write(log_id, first, &carried, store);
            }
            Purpose::TaskRead(pages) => {
                log.task_ios -= 1;
                if !is_done {
                    memory.bytes_mut(pages).fill(0);
                }
            }
            Purpose::TaskWrite => log.task_ios -= 1,
        }
        self.has_news = true;
    }

    /// Called every tick.
    pub fn check_devices(&mut self, store: &mut Store) {
        self.has_news = true;
        for log_id in 0..self.logs.len() {
            let late = |limit, only_reads: bool| {
                self.in_flight_on_device(log_id).any(|io| {
                    let is_read = matches!(io.purpose, Purpose::Record { .. });
                    self.now - io.since > limit && (is_read || !only_reads)
                })
            };
            if late(FAILED_MS, false) {
                self.fail(log_id, store);
            } else if self.logs[log_id].is_in_use() {
                let is_slow = late(SLOW_MS, true);
                self.logs[log_id].health = if is_slow { Health::Slow } else { Health::Good };
                if is_slow {
                    self.abandon_reads(log_id, store);
                }
            }
        }
    }

    pub(super) fn starts_of_record_io(&self) -> impl Iterator<Item = u64> {
        let holds_blocks =
            |io: &&InFlight| matches!(io.purpose, Purpose::Record { .. } | Purpose::Records { .. });
        self.in_flight.iter().map(|(_, io)| io).filter(holds_blocks).map(|io| io.since)
    }

    pub(super) fn in_flight_on(&self, log_id: usize) -> impl Iterator<Item = &InFlight> {
        self.in_flight.iter().map(|(_, io)| io).filter(move |io| io.log_id == log_id)
    }

    /// On any log of the same device.
    pub(super) fn in_flight_on_device(&self, log_id: usize) -> impl Iterator<Item = &InFlight> {
        siblings(log_id).flat_map(|log_id| self.in_flight_on(log_id))
    }

    /// What is in flight keeps its memory until it ends, if it ever does.
    fn fail(&mut self, failed: usize, store: &mut Store) {
        if self.logs[failed].is_in_use() {
            self.failures.push_back(failed / LOGS_PER_DEVICE);
            siblings(failed).for_each(|log_id| self.logs[log_id].health = Health::Failed);
            for log_id in siblings(failed) {
                self.abandon_reads(log_id, store);
                while let Some(carried) = self.logs[log_id].unwritten.pop_front() {
                    self.abandon_move(carried, store);
                }
            }
        }
    }
}
