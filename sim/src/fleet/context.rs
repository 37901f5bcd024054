//! What every part of a simulated fleet draws on, and what its runs have done.

use std::collections::BTreeMap;

use fastrand::Rng;
use sha2::{Digest, Sha256};

use super::oracle::Oracle;
use super::plan::{FAULTS, Fault, Plan};

/// Rare states, besides the faults.
const MARKS: [&str; 21] = [
    "host.hit",
    "host.invalidated",
    "host.unacknowledged",
    "host.behind",
    "host.started_over",
    "host.calm_change",
    "node.marked_down",
    "node.handover_lapsed",
    "node.purged_while_away",
    "node.warm_start",
    "node.throttled",
    "node.caught_up",
    "node.succeeded",
    "node.applied_deferred",
    "device.emptied",
    "bucket.emptied",
    "bucket.lost",
    "host.deferred",
    "move.done",
    "move.fenced",
    "refusal.over_limit",
];

#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// Of the largest fleet.
    pub nodes: usize,
    pub shards: usize,
    /// Tables that were published.
    pub epochs: usize,
    /// Operations on blocks that hosts have seen through to an outcome.
    pub operations: u64,
    pub reached: BTreeMap<String, u64>,
    digest: Sha256,
}

impl Tally {
    pub fn new() -> Self {
        let faults = FAULTS.iter().map(|(_, name, _)| format!("fault.{name}"));
        let reached = faults.chain(MARKS.map(Into::into)).map(|name| (name, 0)).collect();
        Self { reached, ..Self::default() }
    }

    pub fn mark(&mut self, name: &str) {
        *self.reached.get_mut(name).expect("it is listed") += 1;
    }

    pub fn faults(&self) -> u64 {
        self.reached.iter().filter(|(name, _)| name.starts_with("fault.")).map(|(_, n)| n).sum()
    }

    /// Adds to the digest, which is equal only for runs that went the same way.
    pub fn witness(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
    }

    pub fn digest(&self) -> String {
        self.digest.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

#[derive(Debug)]
pub struct Context {
    pub rng: Rng,
    pub plan: Plan,
    /// Milliseconds.
    pub now: u64,
    pub oracle: Oracle,
    pub tally: Tally,
}

impl Context {
    pub fn strikes(&mut self, fault: Fault) -> bool {
        let rarity = self.plan.rarities[fault as usize];
        let strikes = rarity > 0 && self.one_in(rarity);
        if strikes {
            self.tally.mark(&format!("fault.{}", FAULTS[fault as usize].1));
        }
        strikes
    }

    /// The same on every width of `usize`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.rng.u32(..u32::try_from(limit).unwrap_or(u32::MAX)) as usize
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    /// When some trouble that begins now ends: sooner than a handover, or later than a lease.
    pub fn end_of_trouble(&mut self) -> u64 {
        let longest = if self.rng.bool() { 1500 } else { 9000 };
        self.now + self.rng.u64(..longest)
    }
}
