//! Decides what a block is worth, for one tier.
//!
//! A block's rank is the time of its last use, plus a credit that grows with its reuses. A chain's
//! earlier block is used whenever a later one is, so it never ranks lower. How large the credit
//! should be depends on the traffic: the policy works out which hits each of a few credits would
//! have had, and follows the best. One of them is zero, which is plain LRU.

mod contest;
mod history;

pub use self::contest::Scoreboard;
use self::contest::{Contest, EPOCHS_PER_CAPACITY};
use self::history::History;

const MOST_REUSES: u8 = 7;
/// Blocks with as many reuses form a class.
pub(crate) const CLASSES: usize = MOST_REUSES as usize + 1;

/// So that blocks which are large for their tier do not each end an epoch.
const MIN_ADMISSIONS_PER_EPOCH: u32 = 4;

/// How a block has been used. Time is counted in epochs, and passes as blocks are admitted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Standing {
    pub epoch: u32,
    pub reuses: u8,
}

#[derive(Debug)]
pub(crate) struct Policy {
    contest: Contest,
    history: History,
    epoch_bytes: u64,
    /// Bytes and blocks admitted in this epoch.
    admitted: (u64, u32),
}

impl Policy {
    pub const BYTES_PER_REMEMBERED: u64 = History::BYTES_PER_BLOCK;

    /// For a tier of `capacity` bytes. Up to `remembered` evicted blocks keep their standing.
    pub fn new(capacity: u64, remembered: usize, scoreboard: Scoreboard) -> Self {
        Self {
            contest: Contest::new(capacity, scoreboard),
            history: History::new(remembered),
            epoch_bytes: capacity / EPOCHS_PER_CAPACITY,
            admitted: (0, 0),
        }
    }

    pub fn epoch(&self) -> u32 {
        self.contest.epoch()
    }

    /// A block enters the tier. `name` is some 64 bits of its key.
    pub fn admit(&mut self, name: u64, bytes: u64) -> Standing {
        self.pass(bytes);
        match self.history.take(name) {
            Some(earlier) => self.reuse(earlier, bytes),
            None => self.contest.enter(0, bytes),
        }
    }

    /// A block is found again at a start, with the reuses that it had.
    pub fn readmit(&mut self, reuses: u8, bytes: u64) -> Standing {
        self.pass(bytes);
        self.contest.enter(reuses, bytes)
    }

    pub fn reuse(&mut self, standing: Standing, bytes: u64) -> Standing {
        self.contest.score(standing, bytes);
        self.contest.enter(standing.reuses + 1, bytes)
    }

    pub fn evict(&mut self, name: u64, standing: Standing) {
        self.history.insert(name, standing, self.epoch());
    }

    pub fn remembers(&self, name: u64) -> bool {
        self.history.contains(name)
    }

    /// How long a well-used block should stay, in percent of one that was never reused.
    pub fn stretch_percent(&self) -> u64 {
        100 + 100 * self.well_used_rank().unsigned_abs() / EPOCHS_PER_CAPACITY
    }

    /// The lowest goes first. Ranks compare only until the next admission.
    pub fn rank(&self, standing: Standing) -> i64 {
        self.contest.rank(standing)
    }

    /// For a log, where a block that is kept stays for as long as a new one. At an `ease` of 100 it
    /// need only outlast a part of that time by its rank. The bar rises smoothly as `ease` falls,
    /// since dropping blocks at random would break chains.
    pub fn deserves_another_lap(&self, standing: Standing, ease: i64) -> bool {
        let low = self.contest.lowest_rank() + (EPOCHS_PER_CAPACITY / 4).cast_signed();
        let high = self.well_used_rank().max(low);
        standing.reuses > 0 && self.rank(standing) >= high - (high - low) * ease / 100
    }

    fn well_used_rank(&self) -> i64 {
        self.rank(Standing { epoch: self.epoch(), reuses: 3 })
    }

    fn pass(&mut self, bytes: u64) {
        self.admitted = (self.admitted.0 + bytes, self.admitted.1 + 1);
        if self.admitted.0 >= self.epoch_bytes && self.admitted.1 >= MIN_ADMISSIONS_PER_EPOCH {
            self.admitted = (0, 0);
            self.contest.end_epoch();
        }
    }
}
