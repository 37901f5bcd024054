//! Brings a zone's table on the device up to date: new entries, tombstones and recency.
//!
//! Each page has two copies. Every step ends with a flush, so a power cut tears one copy at most,
//! no entry is durable before its block, and the superblock never takes in a page that is not.

use super::dirty::Need;
use super::format::{Record, SUPERBLOCK, Superblock};
use super::io::TableIo;
use super::names::Names;
use super::scrub::Progress;
use super::staging::Staging;
use super::table::{Entry, Life, Table};
use crate::Memory;

#[derive(Debug)]
pub(super) struct Checkpoint {
    /// The table's pages that are staged, in order. The superblock is staged after them.
    pages: Vec<usize>,
    superblock: Superblock,
    progress: Progress,
    steps: std::vec::IntoIter<Vec<TableIo>>,
}

impl Checkpoint {
    /// Stages as many dirty pages as there is room for, and the superblock if it changes or is
    /// not durable as it is.
    pub fn begin(
        table: &mut Table,
        (superblock, is_durable): (Superblock, bool),
        staging: &Staging,
        memory: &mut impl Memory,
        record_of: impl Fn(usize, &Entry) -> Option<Record>,
    ) -> Self {
        let popped = std::iter::from_fn(|| table.dirty.pop());
        let mut pages: Vec<usize> = popped.take(staging.pages() - 1).collect();
        pages.sort_unstable();
        table.new_pages = 0;
        let numbers: Vec<u64> = pages.iter().map(|&page| superblock.first + page as u64).collect();
        let is_new = |slot| table[slot].life == Life::Written;
        let has_new_blocks = pages.iter().any(|&page| table.slots_of_page(page).any(is_new));
        for (staged, (&page, &number)) in pages.iter().zip(&numbers).enumerate() {
            let slots = table.slots_of_page(page);
            let records = slots.map(|slot| record_of(slot, table.stage(slot)?));
            let bytes = memory.bytes_mut(staging.page(staged));
            staging.geometry.page_name(number).encode_table(records, bytes);
        }

        let (planned, progress) =
            table.scrub.plan(superblock, table.dirty.count(Need::Urgent) == 0);
        let has_new_data = has_new_blocks || progress.done > table.scrub.progress.done;
        let mut steps = Vec::from_iter(has_new_data.then(|| vec![TableIo::flush()]));
        if !pages.is_empty() {
            for copy in 0..2 {
                steps.extend([staging.writes(copy, &numbers, 0), vec![TableIo::flush()]]);
            }
        }
        let reached = pages.last().map_or(0, |&last| last as u64 + 1);
        let grown = Superblock { pages: superblock.pages.max(reached), ..planned };
        if grown != superblock || !is_durable {
            let bytes = memory.bytes_mut(staging.page(pages.len()));
            staging.geometry.page_name(SUPERBLOCK).encode_superblock(grown, bytes);
            for copy in 0..2 {
                let write = staging.writes(copy, &[SUPERBLOCK], pages.len());
                steps.extend([write, vec![TableIo::flush()]]);
            }
        }
        Self { pages, superblock: grown, progress, steps: steps.into_iter() }
    }

    /// The I/O to do once all before it has ended. `None` when the checkpoint is durable.
    pub fn next_step(&mut self) -> Option<Vec<TableIo>> {
        self.steps.next()
    }

    /// Frees what its tombstones were for, and gives the superblock that the device now has.
    pub fn end(&self, table: &mut Table, names: &mut Names) -> Superblock {
        self.pages.iter().for_each(|&page| table.mark_durable(page, names));
        table.scrub.end_checkpoint(self.progress);
        self.superblock
    }
}
