//! Keeps a misbehaving host from filling the log.

use std::fmt;
use std::time::{Duration, Instant};

const LINES_PER_PERIOD: u64 = 20;
const PERIOD: Duration = Duration::from_secs(10);

/// One thread's allowance of warnings.
#[derive(Debug)]
pub(crate) struct Throttle {
    since: Instant,
    lines: u64,
}

impl Throttle {
    pub fn new() -> Self {
        Self { since: Instant::now(), lines: 0 }
    }

    pub fn warn(&mut self, message: fmt::Arguments<'_>) {
        if self.since.elapsed() >= PERIOD {
            *self = Self::new();
        }
        self.lines += 1;
        if self.lines <= LINES_PER_PERIOD {
            tracing::warn!("{message}");
        } else if self.lines == LINES_PER_PERIOD + 1 {
            tracing::warn!("too many warnings; leaving them out for up to {PERIOD:?}");
        }
    }
}
