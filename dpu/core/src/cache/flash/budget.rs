//! The write budget, which limits what is written to the devices in a day.

const DAY_MS: u128 = 24 * 60 * 60 * 1000;
/// The budget can be saved up for this part of a day.
const BURST_DIVISOR: u64 = 24;

#[derive(Debug)]
pub(super) struct WriteBudget {
    bytes_per_day: Option<u64>,
    /// Bytes that may be written now, times [`DAY_MS`].
    saved: u128,
}

impl WriteBudget {
    pub fn new(bytes_per_day: Option<u64>) -> Self {
        let unfilled = Self { bytes_per_day, saved: 0 };
        Self { saved: unfilled.burst(), ..unfilled }
    }

    pub fn pass(&mut self, ms: u64) {
        if let Some(per_day) = self.bytes_per_day {
            self.saved = (self.saved + u128::from(per_day) * u128::from(ms)).min(self.burst());
        }
    }

    /// Whether `bytes` fit. The last half of the budget is for reused blocks.
    pub fn allows(&self, bytes: u64, is_reused: bool) -> bool {
        let kept = if is_reused { 0 } else { self.burst() / 2 };
        self.bytes_per_day.is_none() || self.saved >= u128::from(bytes) * DAY_MS + kept
    }

    /// A table's pages are written even when nothing is left.
    pub fn spend(&mut self, bytes: u64) {
        self.saved = self.saved.saturating_sub(u128::from(bytes) * DAY_MS);
    }

    fn burst(&self) -> u128 {
        u128::from(self.bytes_per_day.unwrap_or(0) / BURST_DIVISOR) * DAY_MS
    }
}
