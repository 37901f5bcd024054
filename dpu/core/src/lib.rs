//! One shard of the cache, as a state machine: no I/O, clock, threads or unsafe code.
//!
//! A driver feeds a [`Shard`] events through its `handle_*` methods and carries out the
//! [`Action`]s that it polls. Blocks are ranges of an arena that only the driver can touch.
//! [`stream::StreamServer`] wraps a shard for links that are byte streams.

#![forbid(unsafe_code)]

mod cache;
mod config;
mod counters;
mod curve;
mod hash_index;
mod namespaces;
mod sampler;
mod server;
mod wiped;

use std::ops::Range;

pub use cache::cold::{Address, Backing, Notice};
pub use cache::erasure::FIRST_ERASURE;
pub use cache::invalidation::Invalidation;
pub use cache::policy::Scoreboard;
pub use cache::selector::{ModelTag, Provenance, Selector};
pub use cache::{Export, flash};
pub use config::{MemoryPlan, ShardConfig};
pub use curve::{Curve, CurvePoint};
pub use namespaces::Sighting;
pub use sampler::Sampler;
pub use server::in_flight::{ArenaRange, Cursor, InFlightId};
pub use server::moves::{Departure, Membership, Ticket};
pub use server::session::{LinkId, LinkMode, SessionHandle};
pub use server::tenant::{Credential, Rights, TenantConfig, TenantId};
pub use server::{Action, Denial, Erased, Fate, Rejected, Shard, TransferEnd, Usage, stream};
pub use wiped::Wiped;

/// The driver's memory for a shard: [`ShardConfig::driver_bytes`] that start on a page boundary,
/// and are zero at first. The core asks only for bytes that no transfer or device is changing.
pub trait Memory {
    fn bytes(&self, range: Range<u64>) -> &[u8];
    fn bytes_mut(&mut self, range: Range<u64>) -> &mut [u8];
}

#[allow(clippy::cast_possible_truncation)] // The ranges are within the vector.
impl Memory for Vec<u8> {
    fn bytes(&self, range: Range<u64>) -> &[u8] {
        &self[range.start as usize..range.end as usize]
    }

    fn bytes_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        &mut self[range.start as usize..range.end as usize]
    }
}

/// A table index as it is stored. Table sizes are checked against `u32` at start.
#[allow(clippy::cast_possible_truncation)]
fn narrow(index: usize) -> u32 {
    assert!(index < NONE as usize, "a table has outgrown its index");
    index as u32
}

/// The stored index that points nowhere.
const NONE: u32 = u32::MAX;
