//! Follows which of a zone's pages hold the bytes of removed blocks, and which erasures are over.
//!
//! An erasure is *recorded* once its tombstones are durable, and the superblock says that the zone
//! needs a scrub. A round then zeroes all the leftovers of its tenant, unless a new block
//! overwrites them first. The erasure is done with the checkpoint that flushes those writes. Other
//! tenants' leftovers stay, so that no tenant can double what the others write.

use std::collections::BTreeMap;
use std::ops::Range;

use kvdock_proto::fault_point;
use rangemap::{RangeMap, RangeSet};

use super::format::{PAGE, Superblock};
use crate::FIRST_ERASURE;

/// The superblock lets the writer this far into untouched room, or this part of the zone if that is
/// more. It is over twice the largest block, so that a write need not wait for the next step.
const REACH_STEP: u64 = (256 << 20) / PAGE;
const REACH_DIVISOR: u64 = 256;

/// The numbers of the last erasures that have come so far. None is above the one before it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    asked: u64,
    pub recorded: u64,
    zeroed: u64,
    pub done: u64,
}

#[derive(Debug, Default)]
pub(super) struct Scrub {
    data_pages: u64,
    /// No page from here on has been written. It spares a start from suspecting a whole new drive.
    touched: u64,
    /// The pages of removed blocks, each with its account if that is known. Those that the present
    /// round must clean are in `due`.
    leftovers: RangeMap<u64, Option<u16>>,
    /// The last erasure of each account that no round has begun for.
    erasing: BTreeMap<u16, u64>,
    due: RangeSet<u64>,
    round: Option<u64>,
    pub progress: Progress,
}

impl Scrub {
    /// Any page that is `free` at a start may be a leftover, unless it is untouched.
    pub fn new(
        (superblock, data_pages): (Superblock, u64),
        free: impl Iterator<Item = Range<u64>>,
        has_missed_erasures: bool,
    ) -> Self {
        let touched = data_pages.saturating_sub(superblock.untouched);
        let leftovers = free.map(|run| run.start..run.end.min(touched));
        let is_due = (superblock.needs_scrub && !fault_point!(ForgetScrub)) || has_missed_erasures;
        let done = FIRST_ERASURE - u64::from(is_due);
        Self {
            data_pages,
            touched,
            leftovers: leftovers.filter(|run| !run.is_empty()).map(|run| (run, None)).collect(),
            progress: Progress { asked: FIRST_ERASURE, recorded: done, zeroed: done, done },
            ..Self::default()
        }
    }

    /// All the blocks of the erasures up to this one have been killed. The new ones were for these
    /// accounts.
    pub fn ask(&mut self, number: u64, accounts: &[u16]) {
        self.erasing.extend(accounts.iter().map(|&account| (account, number)));
        self.progress.asked = number;
    }

    pub fn note_taken(&mut self, run: &Range<u64>) {
        self.touched = self.touched.max(run.end);
    }

    pub fn note_dead(&mut self, run: Range<u64>, account: u16) {
        if !run.is_empty() {
            // A block that dies before it is written leaves the earlier bytes in place.
            let is_own = self.leftovers.overlapping(&run).all(|(_, own)| *own == Some(account));
            self.leftovers.insert(run, is_own.then_some(account));
        }
    }

    pub fn note_overwritten(&mut self, run: Range<u64>) {
        if !run.is_empty() {
            self.leftovers.remove(run.clone());
            self.due.remove(run);
        }
    }

    /// The pages that are to be zeroed. Some may not be free yet.
    pub fn due(&mut self) -> impl Iterator<Item = &Range<u64>> {
        let recorded = self.progress.recorded;
        while self.due.is_empty() && self.progress.zeroed < recorded {
            match self.round.take() {
                Some(number) => self.progress.zeroed = number,
                None if fault_point!(SkipFlashScrub) => self.progress.zeroed = recorded,
                None => self.begin_round(recorded),
            }
        }
        self.due.iter()
    }

    fn begin_round(&mut self, number: u64) {
        for (run, account) in std::mem::take(&mut self.leftovers) {
            match account.is_none_or(|account| self.erasing.contains_key(&account)) {
                true => self.due.insert(run),
                false => self.leftovers.insert(run, account),
            }
        }
        self.erasing.retain(|_, last| *last > number);
        self.round = Some(number);
    }

    /// Whether a block of so many pages stays within what the device's superblock allows.
    pub fn may_take(&self, pages: u64, durable: &Superblock) -> bool {
        durable.untouched == 0 || self.touched + pages + durable.untouched <= self.data_pages
    }

    /// Whether only a checkpoint can take it further.
    pub fn needs_checkpoint(&self, durable: &Superblock) -> bool {
        let Progress { asked, recorded, zeroed, done } = self.progress;
        asked > recorded || zeroed > done || self.untouched(durable) < durable.untouched
    }

    /// The superblock for a checkpoint, and the progress that it makes. It may leave tombstones for
    /// the next one.
    pub fn plan(&self, durable: Superblock, has_all_tombstones: bool) -> (Superblock, Progress) {
        let Progress { asked, recorded, zeroed, .. } = self.progress;
        let recorded = if has_all_tombstones { asked } else { recorded };
        let (untouched, needs_scrub) = (self.untouched(&durable), asked > zeroed);
        (
            Superblock { untouched, needs_scrub, ..durable },
            Progress { asked, recorded, zeroed, done: zeroed },
        )
    }

    pub fn end_checkpoint(&mut self, planned: Progress) {
        (self.progress.recorded, self.progress.done) = (planned.recorded, planned.done);
    }

    fn untouched(&self, durable: &Superblock) -> u64 {
        let step = REACH_STEP.max(self.data_pages / REACH_DIVISOR);
        match self.may_take(step / 2, durable) {
            true => durable.untouched,
            false => self.data_pages.saturating_sub(self.touched + step),
        }
    }
}
