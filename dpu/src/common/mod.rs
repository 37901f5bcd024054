//! What the node's other folders share: I/O memory, wakeups, events, clocks and random numbers.
//!
//! It is the lowest layer, and knows nothing of settings, stores, shards or fleets.

pub(crate) mod arena;
pub(crate) mod caller;
pub(crate) mod doorbell;
pub(crate) mod events;
pub(crate) mod log_limit;

use std::time::{Duration, SystemTime};

use tokio::runtime::{Builder, Runtime};

pub(crate) fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Seconds since 1970.
pub(crate) fn wall_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub(crate) fn random() -> anyhow::Result<u64> {
    getrandom::u64().map_err(|error| anyhow::anyhow!("no random bytes: {error}"))
}

/// A random number that is above any epoch, and small enough for TOML's signed integers.
pub(crate) fn random_id() -> anyhow::Result<u64> {
    Ok(random()? >> 1 | 1 << 62)
}

/// An async runtime on the calling thread.
pub(crate) fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}
