//! Takes erased, purged and expired blocks out of every tier, and has their bytes overwritten.
//!
//! The blocks are hidden at once. A scan then removes them, from DRAM first, so that flash gets no
//! more of them. Last, each tier scrubs its free room, because a block that was evicted earlier
//! has left its bytes there too. Erasures are numbered, and the start is the first.

use kvdock_proto::counters::{Counter, Tier};
use kvdock_proto::{SaltTag, fault_point};

use super::Cache;
use super::dram::{BlockState, Slot};
use super::selector::{Provenance, Selection, Selector};
use super::tasks::{SLICE, Task};
use crate::{TenantConfig, TenantId};

/// The erasure that stands for whatever an earlier run has left undone.
pub const FIRST_ERASURE: u64 = 1;
/// Expired blocks are looked for so many times within the maximum age, within these milliseconds.
const SWEEPS_PER_AGE: u64 = 16;
const SWEEP_GAP_MS: (u64, u64) = (1000, 60 * 60 * 1000);

#[derive(Debug, Default)]
struct Rules {
    max_age: Option<u32>,
    expired_through: Option<u32>,
    /// What the present scan is for, and what has come since it began.
    scanning: Errand,
    queued: Errand,
}

impl Rules {
    /// The last second of the blocks that have expired by the time `wall`.
    fn last_expired(&self, wall: u32) -> Option<u32> {
        self.max_age.map(|age| wall.saturating_sub(age)).max(self.expired_through)
    }
}

/// What a scan does for one tenant.
#[derive(Debug, Default)]
struct Errand {
    erased: Selection,
    sweeps: bool,
}

impl Errand {
    fn is_empty(&self) -> bool {
        self.erased.is_empty() && !self.sweeps
    }
}

#[derive(Debug)]
pub(super) struct Erasures {
    by_tenant: Vec<Rules>,
    /// Whether any tenant has any rule.
    has_rules: bool,
    begun: u64,
    is_scanning: bool,
    /// When the last scan began. Once it has ended, when the next may: it rests as long as it ran.
    scan_time: u64,
    next_sweep: u64,
    /// Seconds since 1970.
    pub wall: u32,
}

/// A scan for the erasures up to `number`.
#[derive(Debug)]
pub(super) enum Scan {
    Dram { number: u64, next: Slot },
    Flash { number: u64, next: usize },
}

impl Erasures {
    pub fn new() -> Self {
        let (by_tenant, begun) = (Vec::new(), FIRST_ERASURE);
        Self {
            by_tenant,
            has_rules: false,
            begun,
            is_scanning: false,
            scan_time: 0,
            next_sweep: 0,
            wall: 0,
        }
    }

    pub fn add_tenant(&mut self) {
        self.by_tenant.push(Rules::default());
    }

    pub fn is_resting(&self, now: u64) -> bool {
        now < self.scan_time
    }

    #[inline]
    pub fn has_rules(&self) -> bool {
        self.has_rules
    }

    /// Whether a block that a tier still has counts as absent.
    pub fn hides(&self, tenant: TenantId, salt: SaltTag, block: (Provenance, u64)) -> bool {
        (self.is_expired(tenant, block.0) && !fault_point!(IgnoreMaxAge))
            || (self.is_erased(tenant, salt, block) && !fault_point!(ServeErased))
    }

    /// A block from far in the future expires too, or a clock that is set back would keep it.
    pub fn is_expired(&self, tenant: TenantId, Provenance { stored, .. }: Provenance) -> bool {
        let Rules { max_age, expired_through, .. } = self.by_tenant[tenant];
        max_age.is_some_and(|age| self.wall.abs_diff(stored) >= age)
            || (Some(stored) <= expired_through && !fault_point!(ReviveExpired))
    }

    fn picks(&self, tenant: TenantId, salt: SaltTag, block: (Provenance, u64)) -> bool {
        self.is_expired(tenant, block.0) || self.is_erased(tenant, salt, block)
    }

    fn is_erased(&self, tenant: TenantId, salt: SaltTag, block: (Provenance, u64)) -> bool {
        let (Rules { scanning, queued, .. }, (own, generation)) = (&self.by_tenant[tenant], block);
        [scanning, queued].iter().any(|errand| errand.erased.picks(salt, own.model, generation))
    }

    fn review_rules(&mut self) {
        self.has_rules = self.by_tenant.iter().any(|rules| {
            rules.max_age.is_some() || !rules.scanning.is_empty() || !rules.queued.is_empty()
        });
    }
}

impl Cache {
    /// Erases the selected blocks below the generation `before`, and gives the erasure's number.
    pub fn erase(&mut self, tenant: TenantId, selector: Selector, before: u64) -> u64 {
        self.erasures.by_tenant[tenant].queued.erased.add(selector, before);
        self.erasures.has_rules = true;
        self.cold.erase(tenant, selector, before, self.erasures.begun + 1);
        self.begin_erasure()
    }

    /// It takes effect at once. The blocks that it ends go with the next [`Self::sweep_expired`].
    pub fn set_max_age(&mut self, tenant: TenantId, config: &TenantConfig) {
        let rules = &mut self.erasures.by_tenant[tenant];
        (rules.max_age, rules.expired_through) = (config.max_age, config.expired_through);
        // Once that sweep is over, a limit that has been lifted costs a lookup nothing.
        rules.queued.sweeps |= config.expired_through.is_some();
        self.erasures.next_sweep = 0;
        self.erasures.review_rules();
    }

    pub fn sweep_expired(&mut self) {
        let Erasures { by_tenant, wall, next_sweep, .. } = &mut self.erasures;
        let least = by_tenant.iter().filter_map(|own| own.max_age).min().unwrap_or(u32::MAX);
        let gap = (u64::from(least) * 1000 / SWEEPS_PER_AGE).clamp(SWEEP_GAP_MS.0, SWEEP_GAP_MS.1);
        *next_sweep = self.now + gap;
        for (tenant, rules) in by_tenant.iter_mut().enumerate() {
            rules.queued.sweeps |= rules.max_age.is_some();
            if let Some(last) = rules.last_expired(*wall).filter(|_| rules.queued.sweeps) {
                self.cold.expire(tenant, last);
            }
        }
        if by_tenant.iter().any(|rules| rules.queued.sweeps) {
            self.begin_erasure();
        }
    }

    pub(super) fn sweep_expired_if_due(&mut self) {
        if self.erasures.has_rules && self.now >= self.erasures.next_sweep {
            self.sweep_expired();
        }
    }

    pub fn erasures_begun(&self) -> u64 {
        self.erasures.begun
    }

    /// Whether no restart can find the erasure's blocks on a device in use.
    pub fn has_recorded_erasure(&self, number: u64) -> bool {
        self.flash.as_ref().is_none_or(|flash| flash.has_recorded_erasure(number))
            || fault_point!(SkipErasureWait)
    }

    /// Whether the tier has no bytes left of the erasures up to this one.
    pub fn has_scrubbed(&self, tier: Tier, number: u64) -> bool {
        match tier {
            Tier::Dram => self.dram.has_scrubbed(number),
            Tier::Flash => self.flash.as_ref().is_none_or(|flash| flash.has_scrubbed(number)),
            Tier::Cold => self.cold.has_scrubbed(number),
        }
    }

    fn begin_erasure(&mut self) -> u64 {
        self.erasures.begun += 1;
        self.cold.barrier(self.erasures.begun);
        // It starts in the next turn, so that one scan serves all the salts of a request.
        if !std::mem::replace(&mut self.erasures.is_scanning, true) {
            self.tasks.push_back(Task::Erase(None));
        }
        self.erasures.begun
    }

    /// Does a slice of a scan, or starts one. Gives what is left to do.
    pub(super) fn scan(&mut self, scan: Option<Scan>) -> Option<Task> {
        let rest = match scan {
            None => {
                // The cold tier hears of a sweep there, which a new limit may still be waiting for.
                self.sweep_expired_if_due();
                self.erasures.scan_time = self.now;
                let rules = self.erasures.by_tenant.iter_mut();
                rules.for_each(|rules| rules.scanning = std::mem::take(&mut rules.queued));
                return self.scan(Some(Scan::Dram { number: self.erasures.begun, next: 0 }));
            }
            Some(Scan::Dram { number, next }) => {
                let end = self.dram.slots().min(next + SLICE);
                (next..end).for_each(|slot| self.discard_if_picked(slot));
                if end < self.dram.slots() {
                    Scan::Dram { number, next: end }
                } else {
                    self.dram.scrub_for(number);
                    Scan::Flash { number, next: 0 }
                }
            }
            Some(Scan::Flash { number, next }) => {
                let picks = |tenant, salt, block| self.erasures.picks(tenant, salt, block);
                match self.flash.as_mut().and_then(|flash| flash.erase(next, SLICE, picks)) {
                    Some(next) => Scan::Flash { number, next },
                    None => return self.end_scan(number),
                }
            }
        };
        Some(Task::Erase(Some(rest)))
    }

    fn end_scan(&mut self, number: u64) -> Option<Task> {
        let erasures = &mut self.erasures;
        if let Some(flash) = &mut self.flash {
            let rules = erasures.by_tenant.iter().enumerate();
            flash
                .scrub_for(number, rules.filter(|own| !own.1.scanning.is_empty()).map(|own| own.0));
        }
        erasures.by_tenant.iter_mut().for_each(|rules| rules.scanning = Errand::default());
        erasures.review_rules();
        erasures.scan_time = 2 * self.now - erasures.scan_time;
        erasures.is_scanning = erasures.begun > number;
        erasures.is_scanning.then_some(Task::Erase(None))
    }

    /// Removes a block in DRAM that is erased or has expired, which also frees its key.
    pub fn discard_if_picked(&mut self, slot: Slot) {
        let Some(block) = self.dram.get(slot).filter(|own| own.state != BlockState::Evicting)
        else {
            return;
        };
        let (tenant, salt) = (block.tenant.into(), SaltTag::of_key(&block.key));
        // A reservation has no bytes, and is its session's to end.
        if block.state != BlockState::Reserved
            && self.erasures.picks(tenant, salt, (self.dram.provenance(slot), block.generation))
        {
            self.counters[tenant][Counter::Erased] += 1;
            self.discard(slot);
        }
    }
}
