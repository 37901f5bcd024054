//! Shares a shard's time among tenants.
//!
//! A request takes a few rounds of its shard's loop, and a round is as long as all that is copied in
//! it. So while a light tenant is active, a heavy one moves little in each round, however many
//! connections it has. Tenants that move about as much as each other are not limited.

use std::time::{Duration, Instant};

use kvdock_core::TenantId;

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
}

impl Turns {
    pub fn new() -> Self {
        Self { tenants: Vec::new(), round: 0, now: Instant::now(), weighed: Instant::now() }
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
