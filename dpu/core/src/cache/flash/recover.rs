//! Reads a zone's table at a start. No block is read.
//!
//! An entry counts only if every whole copy of its page has it, so a tombstone in either holds.
//! Copies that differ are made equal before the zone serves.

use super::dirty::Need;
use super::format::{ENTRIES_PER_PAGE, Record, SUPERBLOCK, Superblock};
use super::geometry::Geometry;
use super::io::TableIo;
use super::staging::Staging;
use super::table::{Entry, Table};
use crate::Memory;

#[derive(Debug, Default)]
enum Step {
    /// A killed process may have left writes that are not durable.
    #[default]
    Flush,
    ReadSuperblock,
    TakeSuperblock,
    ReadPages,
    /// With their numbers.
    TakePages(Vec<u64>),
    Done,
}

#[derive(Debug, Default)]
pub(super) struct Recovery {
    step: Step,
    pub superblock: Superblock,
    /// Whether both copies of the superblock say just that.
    pub is_durable: bool,
    /// Whether the device had never been written before this start.
    is_blank: bool,
}

impl Recovery {
    pub fn new(is_blank: bool) -> Self {
        Self { is_blank, ..Self::default() }
    }

    /// The I/O to do once all before it has ended. `None` when the table is loaded. `entry_of` is
    /// told each record's slot, and gives `None` for one that is void.
    pub fn next_step(
        &mut self,
        table: &mut Table,
        staging: &Staging,
        memory: &impl Memory,
        mut entry_of: impl FnMut(usize, Record) -> Option<Entry>,
    ) -> Option<Vec<TableIo>> {
        let half = staging.pages() / 2;
        let read = |numbers: &[u64]| {
            staging.reads(0, numbers, 0).into_iter().chain(staging.reads(1, numbers, half))
        };
        let mut ios = Vec::new();
        // A checkpoint writes the first copy first. If that is the only whole one, the second is
        // mended now.
        let mut open = |number: u64, staged: usize| {
            let name = staging.geometry.page_name(number);
            let copies =
                [0, half].map(|first| name.open(memory.bytes(staging.page(first + staged))));
            if let [Some(_), None] = copies {
                ios.extend(staging.writes(1, &[number], staged));
            }
            copies
        };
        let loaded = table.slots().len() / ENTRIES_PER_PAGE;
        self.step = match std::mem::take(&mut self.step) {
            Step::Flush => {
                ios.push(TableIo::flush());
                Step::ReadSuperblock
            }
            Step::ReadSuperblock => {
                ios.extend(read(&[SUPERBLOCK]));
                Step::TakeSuperblock
            }
            Step::TakeSuperblock => {
                let copies = open(SUPERBLOCK, 0);
                let found = agreed_superblock(copies, &staging.geometry);
                // With a smaller index than at the last start, the pages beyond it go for good.
                let most = (table.capacity() / ENTRIES_PER_PAGE) as u64;
                let untouched = if self.is_blank { staging.geometry.data_pages } else { 0 };
                let own = found.unwrap_or(Superblock { untouched, ..Superblock::default() });
                self.superblock = Superblock { pages: own.pages.min(most), ..own };
                self.is_durable = found == Some(self.superblock) && copies[0] == copies[1];
                Step::ReadPages
            }
            Step::ReadPages if loaded as u64 == self.superblock.pages => {
                ios.push(TableIo::flush());
                Step::Done
            }
            Step::ReadPages => {
                let Superblock { first, pages, .. } = self.superblock;
                let numbers: Vec<u64> = (first + loaded as u64..first + pages).take(half).collect();
                ios.extend(read(&numbers));
                Step::TakePages(numbers)
            }
            Step::TakePages(numbers) => {
                for (staged, number) in numbers.into_iter().enumerate() {
                    take_page(table, loaded + staged, open(number, staged), &mut entry_of);
                }
                Step::ReadPages
            }
            Step::Done => return None,
        };
        Some(ios)
    }
}

/// Of two that differ, the smaller. The other may take in pages that have been given up.
pub(super) fn agreed_superblock(
    copies: [Option<&[u8]>; 2],
    geometry: &Geometry,
) -> Option<Superblock> {
    let fits = |own: &Superblock| own.first.max(own.pages) <= geometry.table_pages;
    copies.into_iter().flatten().map(Superblock::decode).filter(fits).min_by_key(|own| own.pages)
}

fn take_page(
    table: &mut Table,
    page: usize,
    copies: [Option<&[u8]>; 2],
    mut entry_of: impl FnMut(usize, Record) -> Option<Entry>,
) {
    let mut is_clean = copies[0].is_some() && copies[0] == copies[1];
    let mut records = copies.map(|body| body.map(Record::decode_all));
    for slot in table.slots_of_page(page) {
        let versions = records.iter_mut().flatten().map(|copy| copy.next().flatten());
        let agreed = versions.reduce(|a, b| a.filter(|a| b.is_some_and(|b| a.is_same_block(&b))));
        let entry = agreed.flatten().map(|record| entry_of(slot, record));
        is_clean &= !matches!(entry, Some(None));
        table.load(entry.flatten());
    }
    if !is_clean {
        table.dirty.mark(page, Need::Entries);
    }
}
