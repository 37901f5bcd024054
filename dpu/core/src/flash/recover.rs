//! Rebuilds a log's index from its summaries. No record is read.
//!
//! A record counts only if every whole copy of its page has it, so a tombstone in either holds.
//! Copies that differ are made equal before the log serves.

use std::ops::Range;

use super::Flash;
use super::format::{ANCHOR, Anchor, ENTRIES_PER_PAGE, PAGE, Summary, record_bytes};
use super::index::{Entry, Life, Name};
use super::io::{IoKind, Purpose};
use super::log::Task;
use crate::Memory;

/// The step that comes once the last one's I/O has ended.
#[derive(Clone, Debug)]
pub(super) enum Recovery {
    /// A killed process may have left writes that are not durable.
    Begin,
    ReadAnchors,
    TakeAnchors,
    ReadPages(u64),
    TakePages(Range<u64>),
}

impl Flash {
    pub(super) fn recover(&mut self, log_id: usize, memory: &impl Memory) {
        while self.logs[log_id].task_ios == 0
            && let Task::Recovering(step) = &self.logs[log_id].task
        {
            let next = self.take_recovery_step(log_id, step.clone(), memory);
            self.logs[log_id].task = next.map_or(Task::Idle, Task::Recovering);
        }
    }

    fn take_recovery_step(
        &mut self,
        log_id: usize,
        step: Recovery,
        memory: &impl Memory,
    ) -> Option<Recovery> {
        let log = &self.logs[log_id];
        Some(match step {
            Recovery::Begin => {
                self.issue_flush(log_id);
                Recovery::ReadAnchors
            }
            Recovery::ReadAnchors => {
                self.read_copies(log_id, ANCHOR, 1);
                Recovery::TakeAnchors
            }
            Recovery::TakeAnchors => {
                self.take_anchors(log_id, memory);
                Recovery::ReadPages(self.logs[log_id].tail / ENTRIES_PER_PAGE)
            }
            Recovery::ReadPages(first) if first * ENTRIES_PER_PAGE < log.summarised => {
                let to_ring_end = log.geometry.summary_pages - first % log.geometry.summary_pages;
                let left = log.summarised.div_ceil(ENTRIES_PER_PAGE) - first;
                let count = left.min(to_ring_end).min(log.staging_pages() / 2);
                self.read_copies(log_id, first, count);
                Recovery::TakePages(first..first + count)
            }
            Recovery::ReadPages(_) => {
                self.issue_flush(log_id);
                return None;
            }
            Recovery::TakePages(pages) => {
                for (staged, page) in (0..).zip(pages.clone()) {
                    self.take_page(log_id, page, staged, memory);
                }
                Recovery::ReadPages(pages.end)
            }
        })
    }

    /// Each copy goes to its own half of the staging memory.
    fn read_copies(&mut self, log_id: usize, number: u64, count: u64) {
        for copy in 0..2 {
            let log = &self.logs[log_id];
            let pages = log.staged(copy * log.staging_pages() / 2, count);
            let what = (IoKind::Read, log.geometry.page_offset(copy, number));
            self.summary_bytes_read += count * PAGE;
            self.issue(log_id, what, vec![pages.clone()], Purpose::TaskRead(pages));
        }
    }

    /// Both copies of a page that has been read. A checkpoint writes the first copy first, so if
    /// that is the only whole one, the second is mended now.
    fn copies<'a>(
        &mut self,
        log_id: usize,
        (number, staged): (u64, u64),
        memory: &'a impl Memory,
    ) -> [Option<&'a [u8]>; 2] {
        let log = &self.logs[log_id];
        let pages = [0, log.staging_pages() / 2].map(|half| log.staged(half + staged, 1));
        let copies = pages.clone().map(|page| log.page_name(number).open(memory.bytes(page)));
        if let ([Some(_), None], [whole, _]) = (copies, pages) {
            self.issue_pages(log_id, 1, number, whole);
        }
        copies
    }

    fn take_anchors(&mut self, log_id: usize, memory: &impl Memory) {
        let copies = self.copies(log_id, (ANCHOR, 0), memory);
        let log = &mut self.logs[log_id];
        let fits = |range: &Range<u64>, most| {
            range.start <= range.end && range.end - range.start <= most && range.end < 1 << 63
        };
        let anchors = copies.into_iter().flatten().map(Anchor::decode).filter(|anchor| {
            fits(&anchor.serials, log.geometry.entries())
                && fits(&anchor.positions, log.geometry.bytes)
        });
        let latest = anchors.max_by_key(|anchor| (anchor.serials.end, anchor.serials.start));
        log.is_anchor_dirty = latest.is_none() || copies[0] != copies[1];
        log.anchor = latest.unwrap_or_default();
        // With less memory than at the last start, the oldest records go.
        let Range { start, end } = log.anchor.serials;
        let first = start.max(end.saturating_sub(log.capacity()));
        log.is_anchor_dirty |= first > start;
        (log.anchor.serials.start, log.tail, log.scan) = (first, first, first);
        (log.next, log.summarised) = (end, end);
        log.head = if first == end { log.anchor.positions.end } else { log.anchor.positions.start };
    }

    fn take_page(&mut self, log_id: usize, page: u64, staged: u64, memory: &impl Memory) {
        let copies = self.copies(log_id, (page, staged), memory);
        if copies[0].is_none() || copies[0] != copies[1] {
            self.logs[log_id].dirty_pages.insert(page);
        }
        for serial in self.logs[log_id].serials_of(page) {
            let decode = |body| Summary::decode(body, serial % ENTRIES_PER_PAGE);
            let agreed = copies.into_iter().flatten().map(decode).reduce(|a, b| {
                a.filter(|a| b.is_some_and(|b| *a == Summary { reuses: a.reuses, ..b }))
            });
            self.take_summary(log_id, serial, agreed.flatten());
            let log = &mut self.logs[log_id];
            if serial + 1 == log.next {
                log.head = log.anchor.positions.end;
            }
        }
    }

    /// Meanwhile the log's head is the end of the last record taken.
    fn take_summary(&mut self, log_id: usize, serial: u64, summary: Option<Summary>) {
        let log = &mut self.logs[log_id];
        let place = log.place(serial);
        let lies_in_log = |summary: &Summary| {
            let (position, bytes) = (summary.position, record_bytes(summary.length));
            (log.head..log.anchor.positions.end).contains(&position)
                && (position.is_multiple_of(PAGE) && position + bytes <= log.anchor.positions.end)
                && log.geometry.place(position, bytes) == position
        };
        let Some(summary) = summary.filter(lies_in_log) else {
            return self.index.insert(place, Entry { position: log.head, ..Entry::default() });
        };
        let Summary { fingerprint, generation, position, length, .. } = summary;
        log.head = position + record_bytes(length);
        let is_void = self.missed.voids(&summary);
        if is_void {
            log.dirty_pages.insert(serial / ENTRIES_PER_PAGE);
        }
        let Some(&tenant) = self.tenants_by_tag.get(&summary.tenant).filter(|_| !is_void) else {
            return self.index.insert(place, Entry { position, ..Entry::default() });
        };
        let name = Name { tenant, fingerprint };
        let (standing, life) =
            (self.policy.readmit(summary.reuses, record_bytes(length)), Life::Writing);
        let log_id = log_id.try_into().unwrap_or(u8::MAX);
        // A log that has started already may be writing the block, which the cold tier gave back.
        let is_outdated = self.has(name, |other| other > generation);
        if !is_outdated {
            self.kill_all(name);
        }
        let entry = Entry::named(name);
        self.index
            .insert(place, Entry { generation, position, standing, length, log_id, life, ..entry });
        self.make_live(place);
        if is_outdated {
            self.kill(place);
        }
    }
}
