//! Makes a log's state durable: seals new records, buries dead ones, and gives up reclaimed room.
//!
//! Each page has two copies. The steps below each end with a flush, so a power cut tears one copy
//! at most, and an anchor never names a summary or a record that is not durable.

use super::Flash;
use super::format::{ANCHOR, Anchor, ENTRIES_PER_PAGE, Summary};
use super::index::Life;
use super::io::Purpose;
use super::log::{Carried, Task};
use crate::Memory;

/// Nothing stays unsealed for much longer than this.
const SEAL_MS: u64 = 1000;
/// Records are also sealed once they fill a region, if that is at least this much.
const SEAL_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Records are durable before any summary tells of them.
    FlushRecords,
    WritePages(u64),
    WriteAnchor(u64),
    Flush,
}

#[derive(Debug)]
pub(super) struct Checkpoint {
    /// The numbers of the staged pages. The anchor is staged after them.
    pages: Vec<u64>,
    anchor: Anchor,
    steps: std::vec::IntoIter<Step>,
}

impl Flash {
    pub(super) fn checkpoint(&mut self, log_id: usize, memory: &mut impl Memory) {
        while self.logs[log_id].task_ios == 0 && !self.logs[log_id].is_recovering() {
            let log = &mut self.logs[log_id];
            if let Task::Checkpointing(checkpoint) = &mut log.task {
                match checkpoint.steps.next() {
                    Some(step) => self.take_step(log_id, step),
                    None => self.end_checkpoint(log_id),
                }
            } else if !log.needs_checkpoint() {
                (log.is_starting, log.is_awaited, log.unsaved_since) = (false, false, None);
                return;
            } else if self.is_checkpoint_due(log_id) {
                self.begin(log_id, memory);
            } else {
                return;
            }
        }
    }

    /// The first record whose write has not ended.
    pub(super) fn written(&self, log_id: usize) -> u64 {
        let writing = self.in_flight_on(log_id).filter_map(|io| match io.purpose {
            Purpose::Records { first, .. } => Some(first),
            _ => None,
        });
        writing.fold(self.logs[log_id].next, u64::min)
    }

    fn is_checkpoint_due(&mut self, log_id: usize) -> bool {
        let written = self.written(log_id);
        let log = &mut self.logs[log_id];
        let waited = self.now - *log.unsaved_since.get_or_insert(self.now);
        let unsealed = log.position(written, &self.index) - log.anchor.positions.end;
        let has_tombstones = !log.dirty_pages.is_empty();
        let has_work =
            has_tombstones || log.is_anchor_dirty || log.anchor.serials != (log.tail..written);
        let is_stopping = self.unswept.is_some() && self.queue.is_empty() && log.writes == 0;
        has_work
            && ((log.is_starting || is_stopping || waited >= SEAL_MS)
                || (!log.unsealed_moves.is_empty() && log.moving == 0)
                || (log.is_awaited && has_tombstones)
                || (log.tail > log.anchor.serials.start && log.tail == log.scan)
                || unsealed >= log.geometry.region().max(SEAL_BYTES))
    }

    fn begin(&mut self, log_id: usize, memory: &mut impl Memory) {
        let written = self.written(log_id);
        let log = &mut self.logs[log_id];
        let (room, sealed) = (log.staging_pages() - 1, log.summarised);
        let first_page = sealed / ENTRIES_PER_PAGE;
        log.summarised = written.min((first_page + room.div_ceil(2)) * ENTRIES_PER_PAGE);
        let mut pages: Vec<u64> = Vec::new();
        if log.summarised > sealed {
            pages.extend(first_page..log.summarised.div_ceil(ENTRIES_PER_PAGE));
            pages.iter().for_each(|page| _ = log.dirty_pages.remove(page));
        }
        while (pages.len() as u64) < room
            && let Some(page) = log.dirty_pages.pop_first()
        {
            pages.push(page);
        }
        for (staged, &page) in (0..).zip(&pages) {
            self.stage(log_id, page, staged, memory);
        }

        let log = &mut self.logs[log_id];
        let serials = log.tail.min(log.summarised)..log.summarised;
        let [start, end] = [serials.start, serials.end].map(|at| log.position(at, &self.index));
        let anchor = Anchor { serials, positions: start..end };
        let mut steps = Vec::new();
        steps.extend((log.summarised > sealed).then_some(Step::FlushRecords));
        if !pages.is_empty() {
            steps.extend([Step::WritePages(0), Step::Flush, Step::WritePages(1), Step::Flush]);
        }
        if std::mem::take(&mut log.is_anchor_dirty) || anchor != log.anchor {
            let page = memory.bytes_mut(log.staged(pages.len() as u64, 1));
            log.page_name(ANCHOR).encode_anchor(&anchor, page);
            steps.extend([Step::WriteAnchor(0), Step::Flush, Step::WriteAnchor(1), Step::Flush]);
        }
        log.is_awaited &= !log.dirty_pages.is_empty();
        log.unsaved_since = log.unsaved_since.filter(|_| log.summarised < written);
        log.task = Task::Checkpointing(Checkpoint { pages, anchor, steps: steps.into_iter() });
    }

    fn stage(&mut self, log_id: usize, page: u64, staged: u64, memory: &mut impl Memory) {
        let log = &self.logs[log_id];
        let known = log.serials_of(page);
        let summaries = (page * ENTRIES_PER_PAGE..).map(|serial| {
            let entry = &mut self.index[known.contains(&serial).then(|| log.place(serial))?];
            if entry.life == Life::Dead {
                entry.life = Life::Burying;
            }
            (entry.life == Life::Live).then(|| Summary {
                fingerprint: entry.fingerprint,
                tenant: self.tenant_tags[usize::from(entry.tenant)],
                generation: entry.generation,
                position: entry.position,
                length: entry.length,
                reuses: entry.standing.reuses,
            })
        });
        log.page_name(page).encode_summaries(summaries, memory.bytes_mut(log.staged(staged, 1)));
    }

    fn take_step(&mut self, log_id: usize, step: Step) {
        let log = &self.logs[log_id];
        let Task::Checkpointing(Checkpoint { pages, .. }) = &log.task else { return };
        let writes: Vec<_> = match step {
            Step::FlushRecords | Step::Flush => return self.issue_flush(log_id),
            Step::WriteAnchor(copy) => vec![(copy, ANCHOR, log.staged(pages.len() as u64, 1))],
            Step::WritePages(copy) => (0..)
                .zip(pages)
                .map(|(staged, &page)| (copy, page, log.staged(staged, 1)))
                .collect(),
        };
        for (copy, number, staged) in writes {
            self.issue_pages(log_id, copy, number, staged);
        }
    }

    fn end_checkpoint(&mut self, log_id: usize) {
        let log = &mut self.logs[log_id];
        let task = std::mem::replace(&mut log.task, Task::Idle);
        let Task::Checkpointing(Checkpoint { pages, anchor, .. }) = task else { return };
        for serial in pages.into_iter().flat_map(|page| log.serials_of(page)) {
            if self.index[log.place(serial)].life == Life::Burying {
                self.index.forget(log.place(serial));
            }
        }
        for serial in log.anchor.serials.start..anchor.serials.start {
            self.index.forget(log.place(serial));
        }
        // Their place in the ring may soon be another page's.
        log.dirty_pages = log.dirty_pages.split_off(&(anchor.serials.start / ENTRIES_PER_PAGE));
        let is_sealed = |(copy, _): &mut (u64, _)| *copy < anchor.serials.end;
        let sealed: Vec<_> = log.unsealed_moves.extract_if(.., is_sealed).collect();
        log.anchor = anchor;
        for (_, Carried { log_id, serial, .. }) in sealed {
            if self.logs[log_id].is_live(serial, &self.index) {
                self.pass_over(self.logs[log_id].place(serial));
            }
        }
        self.has_news = true;
    }
}
