//! Shares a shard's time between loads and lookups, and among tenants.
//!
//! A lookup waits for the turn in progress, so turns are short while lookups are coming in.
//!
//! While a light tenant is active, a heavy one moves little in each round of the shard's loop,
//! however many connections it has. Tenants that move about as much as each other are not limited.

use std::time::{Duration, Instant};

use kvdock_core::TenantId;

const LONG_TURN: usize = 1 << 20;
/// It costs some throughput, so it is used only for so long after a lookup.
const SHORT_TURN: (usize, Duration) = (256 << 10, Duration::from_millis(100));
/// A thread that is offered the core and keeps it so long has other work than a lookup.
const CROWDED_OUT: Duration = Duration::from_millis(1);
/// What a heavy tenant moves in a round.
const BYTES_PER_ROUND: usize = 128 << 10;
/// So often, tenants are weighed anew, and what they have moved counts for an eighth less.
const WEIGHING: Duration = Duration::from_millis(50);
const ACTIVE_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
struct Tenant {
    recent_bytes: usize,
    last_active: Option<Instant>,
    is_heavy: bool,
    /// The last round in which it moved bytes, and how many.
    spent: (u64, usize),
}

#[derive(Debug)]
pub(super) struct Turns {
    tenants: Vec<Tenant>,
    round: u64,
    now: Instant,
    weighed: Instant,
    is_short: bool,
    /// The core is not offered to other threads before this.
    yields_from: Instant,
}

impl Turns {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { tenants: Vec::new(), round: 0, now, weighed: now, is_short: false, yields_from: now }
    }

    pub fn set_last_lookup(&mut self, last: Option<Instant>) {
        self.is_short = last.is_some_and(|last| self.now - last < SHORT_TURN.1);
    }

    /// The bytes of one turn.
    pub fn length(&self) -> usize {
        if self.is_short { SHORT_TURN.0 } else { LONG_TURN }
    }

    /// A lookup needs every shard, and on the node's own machine its host too. One of those may be
    /// waiting for this core, which the kernel would leave to this thread for a millisecond or more.
    pub fn end_round(&mut self, moved: usize) {
        if self.is_short && moved >= SHORT_TURN.0 && self.now >= self.yields_from {
            let before = Instant::now();
            std::thread::yield_now();
            let lost = before.elapsed();
            if lost >= CROWDED_OUT {
                // So a thread that never sleeps is given only a twentieth of this one's time.
                self.yields_from = before + 20 * lost;
            }
        }
    }

    pub fn begin_round(&mut self, now: Instant) {
        (self.round, self.now) = (self.round + 1, now);
        if now - self.weighed < WEIGHING {
            return;
        }
        self.weighed = now;
        let is_active = |own: &&Tenant| own.last_active.is_some_and(|last| now - last < ACTIVE_FOR);
        let lightest = self.tenants.iter().filter(is_active).map(|own| own.recent_bytes).min();
        for tenant in &mut self.tenants {
            tenant.is_heavy = lightest.is_some_and(|least| tenant.recent_bytes / 2 > least);
            tenant.recent_bytes -= tenant.recent_bytes / 8;
        }
    }

    pub fn is_heavy(&self, tenant: TenantId) -> bool {
        self.tenants.get(tenant).is_some_and(|own| own.is_heavy)
    }

    /// How much more the tenant may move in this round.
    pub fn allowance(&self, tenant: TenantId) -> usize {
        match self.tenants.get(tenant).filter(|own| own.is_heavy).map(|own| own.spent) {
            Some((round, spent)) if round == self.round => BYTES_PER_ROUND.saturating_sub(spent),
            Some(_) => BYTES_PER_ROUND,
            None => usize::MAX,
        }
    }

    pub fn spend(&mut self, tenant: TenantId, bytes: usize) {
        self.tenants.resize(self.tenants.len().max(tenant + 1), Tenant::default());
        let (own, bytes) = (&mut self.tenants[tenant], bytes);
        let (round, spent) = own.spent;
        own.spent = (self.round, bytes + if round == self.round { spent } else { 0 });
        own.recent_bytes += bytes;
        own.last_active = Some(self.now);
    }
}
