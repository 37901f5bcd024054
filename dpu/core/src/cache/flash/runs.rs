//! The free pages of a zone, as runs that merge with their neighbours.
//!
//! DRAM's allocator keeps a tag for each unit, which a zone of terabytes cannot afford.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A shorter run is of no use to a block of four times as many pages, which it would splinter. Each
/// record of format 1 leaves one where its trailer was.
const LEAST_PIECE: u64 = 4;

#[derive(Debug, Default)]
pub(super) struct FreeRuns {
    /// Each run's end, by its start.
    by_start: BTreeMap<u64, u64>,
    /// Each run's length and start.
    by_length: BTreeSet<(u64, u64)>,
    pages: u64,
    /// Those in runs shorter than [`LEAST_PIECE`].
    crumbs: u64,
}

impl FreeRuns {
    pub fn pages(&self) -> u64 {
        self.pages
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.by_start.iter().map(|(&start, &end)| start..end)
    }

    /// The free pages that a block of so many can use.
    pub fn pages_for(&self, pages: u64) -> u64 {
        self.pages - if pages >= 4 * LEAST_PIECE { self.crumbs } else { 0 }
    }

    /// How many runs [`Self::take`] would give for `pages`. `None` if so many are not free.
    pub fn count_for(&self, pages: u64) -> Option<usize> {
        if pages > self.pages_for(pages) {
            return None;
        }
        let sums = self.by_length.iter().rev().scan(0, |sum, (length, _)| {
            *sum += length;
            Some(*sum)
        });
        Some(sums.take_while(|&sum| sum < pages).count() + 1)
    }

    /// Takes `pages`, or all that is free: from the closest fit, and until one fits from the
    /// longest runs.
    pub fn take(&mut self, mut pages: u64) -> Vec<Range<u64>> {
        let mut taken = Vec::new();
        while pages > 0
            && let Some(&(length, start)) =
                self.by_length.range((pages, 0)..).next().or(self.by_length.last())
        {
            self.remove(start..start + length);
            let end = start + length.min(pages);
            self.insert(end..start + length);
            pages -= end - start;
            taken.push(start..end);
        }
        taken
    }

    /// Takes up to `most` pages from the first free ones `within` a range.
    pub fn take_within(&mut self, within: &Range<u64>, most: u64) -> Option<Range<u64>> {
        let before = self.by_start.range(..within.start).next_back();
        let mut runs = before.into_iter().chain(self.by_start.range(within.clone()));
        let (&start, &end) = runs.find(|&(_, &end)| end > within.start)?;
        let first = start.max(within.start);
        let taken = first..end.min(within.end).min(first + most);
        self.remove(start..end);
        self.insert(start..taken.start);
        self.insert(taken.end..end);
        Some(taken)
    }

    pub fn free(&mut self, mut run: Range<u64>) {
        if run.is_empty() {
            return;
        }
        if let Some((&start, &end)) = self.by_start.range(..run.start).next_back()
            && end == run.start
        {
            self.remove(start..end);
            run.start = start;
        }
        if let Some(&end) = self.by_start.get(&run.end) {
            self.remove(run.end..end);
            run.end = end;
        }
        self.insert(run);
    }

    fn insert(&mut self, run: Range<u64>) {
        if !run.is_empty() {
            self.by_start.insert(run.start, run.end);
            self.by_length.insert((run.end - run.start, run.start));
            self.pages += run.end - run.start;
            self.crumbs += crumbs_in(&run);
        }
    }

    fn remove(&mut self, run: Range<u64>) {
        self.by_start.remove(&run.start);
        self.by_length.remove(&(run.end - run.start, run.start));
        self.pages -= run.end - run.start;
        self.crumbs -= crumbs_in(&run);
    }
}

fn crumbs_in(run: &Range<u64>) -> u64 {
    Some(run.end - run.start).filter(|&pages| pages < LEAST_PIECE).unwrap_or(0)
}
