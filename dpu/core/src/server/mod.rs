//! The shard's state, the actions that it emits, and its sense of time.

mod admission;
pub(crate) mod dedup;
pub(crate) mod holds;
pub(crate) mod in_flight;
pub(crate) mod meter;
mod operations;
mod requests;
pub(crate) mod session;
mod sessions;
mod stats;
mod storage;
pub mod stream;
pub(crate) mod tenant;
mod tenants;
mod transfers;
mod waits;

use std::collections::VecDeque;
use std::sync::Arc;

use kvdock_proto::counters::Counter;
use kvdock_proto::{RefusalCode, Routes};
use slab::Slab;

use self::admission::HeldBack;
pub use self::requests::Rejected;
pub use self::stats::Usage;
pub use self::tenants::{Denial, Fate};
pub use self::transfers::TransferEnd;
use crate::cache::Cache;
use crate::counters::Counters;
use crate::server::holds::Holds;
use crate::server::in_flight::{InFlightRequests, Phase};
use crate::server::session::Session;
use crate::{InFlightId, LinkId, Memory, ShardConfig};

/// The most that one reading of the clock moves time on, so that a jump expires nothing.
const MAX_CLOCK_STEP_MS: u64 = 1000;

/// Something that the driver must do for a link. It must do so even if the link is gone, since
/// each request keeps its pins until the driver reports back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The request waits for a slower tier. Another action follows later, unless the session
    /// leaves the link first.
    Wait(InFlightId),
    /// Fill the request's ranges from the host, then call [`Shard::handle_transfer_end`].
    Receive(InFlightId),
    /// Move the request's ranges to the host, then call [`Shard::handle_transfer_end`]. On a
    /// streamed link [`Shard::reply`] goes in front of them, and no `Reply` action follows.
    Send(InFlightId),
    /// Call [`Shard::handle_recheck`].
    Recheck(InFlightId),
    /// Send [`Shard::reply`], then call [`Shard::handle_replied`].
    Reply(InFlightId),
    /// End the link, and report each of its transfers once that can no longer touch the arena.
    Close(RefusalCode),
}

/// One thread's part of the cache. It shares nothing with other shards.
#[derive(Debug)]
pub struct Shard {
    /// Its epoch, id ranges and tenants are kept current.
    config: ShardConfig,
    routes: Option<Arc<Routes>>,
    /// False while its node is not in the table.
    is_member: bool,
    denials: Vec<Denial>,
    cache: Cache,
    holds: Holds,
    sessions: Slab<Session>,
    requests: InFlightRequests,
    waiting: Vec<InFlightId>,
    /// Requests that wait for memory, in their order of arrival.
    held_back: Vec<HeldBack>,
    counters: Vec<Counters>,
    actions: VecDeque<(LinkId, Action)>,
    attachments: u64,
    /// Milliseconds that have surely passed. Unlike the driver's clock, it never jumps.
    now: u64,
    last_reading: Option<u64>,
    next_sweep: u64,
}

impl Shard {
    /// How often [`Self::handle_time`] must be called, and so how late something may lapse.
    pub const TICK_MS: u64 = 100;

    pub fn new(config: ShardConfig) -> Self {
        Self {
            cache: Cache::new(&config),
            holds: Holds::new(&config),
            sessions: Slab::new(),
            requests: InFlightRequests::new(config.max_in_flight, config.tenants.len()),
            routes: None,
            is_member: true,
            denials: Vec::new(),
            waiting: Vec::new(),
            held_back: Vec::new(),
            counters: vec![Counters::default(); config.tenants.len()],
            actions: VecDeque::with_capacity(config.max_in_flight),
            attachments: 0,
            now: 0,
            last_reading: None,
            next_sweep: 0,
            config,
        }
    }

    /// The next thing to do. Poll until `None` after each event.
    pub fn poll_action(&mut self) -> Option<(LinkId, Action)> {
        self.actions.pop_front()
    }

    /// Takes a reading of the driver's clock, in milliseconds from any start.
    pub fn handle_time(&mut self, reading: u64) {
        let previous = self.last_reading.replace(reading).unwrap_or(reading);
        self.now += reading.saturating_sub(previous).min(MAX_CLOCK_STEP_MS);
        self.cache.set_time(self.now);
        if self.now >= self.next_sweep {
            self.next_sweep = self.now + Self::TICK_MS;
            self.sweep();
        }
    }

    /// Does a slice of the work that is too long for one turn, such as checking what flash has
    /// read, or a purge. Call it once in each turn of the driver's loop.
    pub fn work(&mut self, memory: &impl Memory) {
        if self.cache.work(memory) {
            self.review_waits();
        }
    }

    /// Whether the driver should take its next turn without sleeping.
    pub fn has_work(&self) -> bool {
        self.cache.has_work()
    }

    /// Its place among its node's shards.
    pub fn number(&self) -> u16 {
        self.config.shard
    }

    /// It differs whenever a request that was turned back may have become able to go on.
    pub(crate) fn changes(&self) -> u64 {
        self.cache.dram.unpins() + self.requests.closings() + self.cache.cold.acknowledged()
    }

    pub(crate) fn now(&self) -> u64 {
        self.now
    }

    fn sweep(&mut self) {
        let now = self.now;
        for id in self.requests.ids() {
            let in_flight = &self.requests[id];
            if in_flight.phase == Phase::Transferring && in_flight.deadline < now {
                self.drop_link(in_flight.origin.session_position, Some(RefusalCode::TimedOut));
            }
        }
        self.holds.end_where(&mut self.cache.dram, |hold| {
            let lapsed = hold.lapses_at < now;
            self.counters[hold.tenant][Counter::LapsedHolds] += u64::from(lapsed);
            lapsed
        });
        self.end_sessions(None, |session| session.link.is_none() && session.lapses_at < now);
        self.cache.tick();
        self.review_waits();
    }

    /// When something that is asked to last `duration_ms` ends.
    pub(crate) fn deadline_after(&self, duration_ms: u32) -> u64 {
        self.now + u64::from(duration_ms.min(self.config.max_hold_ms))
    }
}
