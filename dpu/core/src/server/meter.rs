//! Holds a tenant to its rate, and to its bytes in flight.

use crate::TenantConfig;

/// What a request and each of its items count as besides their payload: about the bytes that could
/// be copied in the time that they take.
const REQUEST_BYTES: u64 = 16 << 10;
const ITEM_BYTES: u64 = 512;
/// A tenant that has been idle can run this far ahead of its rate.
const BURST_US: u64 = 20_000;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Meter {
    /// When all that it has asked for so far will have been paid for.
    paid_at_us: u64,
    pub in_flight: u64,
}

impl Meter {
    /// When a request that moves `bytes` is worth offering again, unless it can run now. One
    /// request can always run alone, however large.
    pub fn wait(&self, limits: &TenantConfig, bytes: u64, now: u64) -> Option<u64> {
        let is_full = |most| bytes > 0 && self.in_flight > 0 && self.in_flight + bytes > most;
        let ready_at = self.paid_at_us.saturating_sub(BURST_US).div_ceil(1000);
        if limits.bytes_per_s.is_some() && ready_at > now {
            Some(ready_at)
        } else {
            limits.bytes_in_flight.is_some_and(is_full).then_some(now + 1)
        }
    }

    pub fn charge(&mut self, limits: &TenantConfig, items: usize, bytes: u64, now: u64) {
        self.in_flight += bytes;
        if let Some(rate) = limits.bytes_per_s {
            let cost = REQUEST_BYTES + items as u64 * ITEM_BYTES + bytes;
            self.paid_at_us =
                self.paid_at_us.max(now * 1000) + (cost * 1_000_000).div_ceil(rate.max(1));
        }
    }

    /// For a new rate, under which the old debt means nothing.
    pub fn forgive(&mut self) {
        self.paid_at_us = 0;
    }
}
