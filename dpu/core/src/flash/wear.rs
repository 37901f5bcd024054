//! Limits what is written to the devices.

const DAY_MS: u128 = 24 * 60 * 60 * 1000;
/// The budget can be saved up for this part of a day.
const BURST_DIVISOR: u64 = 24;
/// Moves and summaries may come to this percentage of new records.
const UPKEEP_PERCENT: u64 = 28;

#[derive(Debug)]
pub(super) struct Wear {
    bytes_per_day: Option<u64>,
    /// Bytes that may be written now, times [`DAY_MS`].
    budget: u128,
    /// Bytes that may be moved now, and the most that can be saved up.
    upkeep: (i128, i128),
}

impl Wear {
    pub fn new(bytes_per_day: Option<u64>, capacity: u64) -> Self {
        let unfilled = Self { bytes_per_day, budget: 0, upkeep: (0, (capacity / 4).into()) };
        Self { budget: unfilled.burst(), ..unfilled }
    }

    pub fn pass(&mut self, ms: u64) {
        if let Some(per_day) = self.bytes_per_day {
            self.budget = (self.budget + u128::from(per_day) * u128::from(ms)).min(self.burst());
        }
    }

    /// Takes a new record out of the budget, if it fits. The last half is for reused blocks.
    pub fn may_write(&mut self, bytes: u64, is_reused: bool) -> bool {
        let fits = self.has_budget(bytes, if is_reused { 0 } else { self.burst() / 2 });
        if fits {
            self.spend(bytes);
        }
        fits
    }

    pub fn may_move(&self, bytes: u64) -> bool {
        self.upkeep.0 >= bytes.into() && self.has_budget(bytes, 0)
    }

    /// How freely blocks may be moved, from 0 to 100.
    pub fn ease(&self) -> i64 {
        let (saved, most) = self.upkeep;
        (saved * 100 / most.max(1)).clamp(0, 100).try_into().unwrap_or(0)
    }

    pub fn count_new(&mut self, bytes: u64) {
        let (saved, most) = self.upkeep;
        self.upkeep.0 = (saved + i128::from(bytes * UPKEEP_PERCENT / 100)).min(most);
    }

    /// A move, or a summary, which is written even on debt.
    pub fn count_upkeep(&mut self, bytes: u64) {
        let (saved, most) = self.upkeep;
        self.upkeep.0 = (saved - i128::from(bytes)).max(-most);
        self.spend(bytes);
    }

    fn burst(&self) -> u128 {
        u128::from(self.bytes_per_day.unwrap_or(0) / BURST_DIVISOR) * DAY_MS
    }

    fn has_budget(&self, bytes: u64, kept: u128) -> bool {
        self.bytes_per_day.is_none() || self.budget >= u128::from(bytes) * DAY_MS + kept
    }

    fn spend(&mut self, bytes: u64) {
        self.budget = self.budget.saturating_sub(u128::from(bytes) * DAY_MS);
    }
}
