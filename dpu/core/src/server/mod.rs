//! Serves hosts from the cache: sessions, deduplication, tenants' limits and requests in flight.
//!
//! It decides whether and when a request runs. Where a block lies is for `cache` to say.

mod admission;
pub(crate) mod dedup;
mod epochs;
pub(crate) mod in_flight;
pub(crate) mod meter;
pub(crate) mod models;
pub(crate) mod moves;
mod operations;
mod requests;
mod reservations;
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
use kvdock_proto::fault_point;
use kvdock_proto::{RefusalCode, Routes};
use slab::Slab;

use self::admission::HeldBack;
pub use self::requests::Rejected;
pub use self::stats::Usage;
pub use self::tenants::{Denial, Erased, Fate};
pub use self::transfers::TransferEnd;
use crate::cache::Cache;
use crate::counters::Counters;
use crate::server::in_flight::{InFlightRequests, Phase};
use crate::server::moves::Moves;
use crate::server::reservations::Reservations;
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
///
/// It is a state machine, and its methods are of three kinds:
///
/// - `handle_*` methods tell it what has happened: a request, the end of a transfer or of a
///   device's I/O, a reading of the clock. The control plane's methods, such as [`Self::adopt`] and
///   [`Self::set_tenant`], count among them.
/// - `poll_*` methods ask it what to do. Each gives `None` when there is nothing more.
/// - The rest only read, such as [`Self::stats`] and [`Self::reply`].
///
/// A driver goes round this loop:
///
/// 1. Call [`Self::handle_time`] and [`Self::handle_wall_time`], at least every [`Self::TICK_MS`].
/// 2. Report all that has happened. Drain [`Self::poll_action`] after each event, before the next.
///    [`StreamServer`](stream::StreamServer) does this step for connections.
/// 3. Call [`Self::work`] once. Drain [`Self::poll_flash`], [`Self::poll_failed_device`] and
///    [`Self::poll_notice`], and then the actions again.
/// 4. Sleep until there is I/O or the next tick, unless [`Self::has_work`].
///
/// The bytes of a transfer or of a device's I/O belong to the driver until it reports the end,
/// whatever has timed out meanwhile. A breach of this contract, or of the shard's own invariants,
/// is a panic in every build: a restart costs misses, where going on could serve wrong bytes.
#[derive(Debug)]
pub struct Shard {
    /// Its epoch, id ranges and tenants are kept current.
    config: ShardConfig,
    routes: Option<Arc<Routes>>,
    /// False while its node is not in the table.
    is_member: bool,
    /// Set during a handover.
    handover_ends: Option<u64>,
    moves: Moves,
    denials: Vec<Denial>,
    erased: Vec<Erased>,
    cache: Cache,
    reservations: Reservations,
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
            reservations: Reservations::new(config.tenants.len(), config.reservations_per_tenant),
            sessions: Slab::new(),
            requests: InFlightRequests::new(config.max_in_flight, config.tenants.len()),
            routes: None,
            is_member: true,
            handover_ends: None,
            moves: Moves::default(),
            denials: Vec::new(),
            erased: Vec::new(),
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
        let longest = if fault_point!(TrustClock) { u64::MAX } else { MAX_CLOCK_STEP_MS };
        self.now += reading.saturating_sub(previous).min(longest);
        self.cache.set_time(self.now);
        self.handover_ends.take_if(|ends| *ends <= self.now);
        if self.now >= self.next_sweep {
            self.next_sweep = self.now + Self::TICK_MS;
            self.sweep();
        }
    }

    /// Takes the seconds since 1970, which blocks' ages go by. It must come before the first turn.
    pub fn handle_wall_time(&mut self, seconds: u64) {
        self.cache.set_wall_time(seconds.try_into().unwrap_or(u32::MAX));
    }

    /// Does a slice of the work that is too long for one turn, such as checking what flash has
    /// read, or an erasure. Call it once in each turn of the driver's loop.
    pub fn work(&mut self, memory: &mut impl Memory) {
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
        self.cache.dram.unpins()
            + self.requests.closings()
            + self.cache.cold.acknowledged()
            + self.config.epoch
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
        self.reservations.end_where(&mut self.cache.dram, |reservation, _| {
            let lapsed = reservation.lapses_at < now;
            self.counters[reservation.tenant][Counter::LapsedReservations] += u64::from(lapsed);
            lapsed
        });
        self.end_sessions(None, |session| session.link.is_none() && session.lapses_at < now);
        self.cache.tick();
        self.moves.handle_time(now);
        self.review_waits();
    }

    /// When something that is asked to last `duration_ms` ends.
    pub(crate) fn deadline_after(&self, duration_ms: u32) -> u64 {
        self.now + u64::from(duration_ms.min(self.config.longest_pin_ms))
    }
}
