//! What any node does for the fleet unasked: it routes around the dead, and finishes changes.

use std::collections::BTreeMap;
use std::ops::Range;

use kvdock_proto::fault_point;
use serde::{Deserialize, Serialize};

use crate::{FleetState, Member};

/// A node serves its old table again if no new one has come in this time, as when etcd fails.
pub const HANDOVER_MS: u64 = 2000;
/// A node that has not stopped by then does not hold the others up.
const PUBLISH_MS: u64 = 1200;
/// A node whose lease has gone may be about to take another.
const ABSENCE_MS: u64 = 500;

/// What a running node says of itself. It lasts as long as the node's lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Report {
    /// Tells the node from another of the same name. It is the same at each start.
    pub id: u64,
    pub address: String,
    pub weight: u32,
    pub shards: u16,
    pub version: String,
    pub epoch: u64,
    /// The epoch that it has last stopped serving for.
    pub stopped_for: u64,
    /// The serial of the last state that the node has applied.
    pub serial: u64,
    /// The latest version of the state that it reads, or zero for version 1.
    #[serde(default)]
    pub format: u32,
}

/// By the node's name.
pub type Reports = BTreeMap<String, Report>;

#[derive(Debug)]
pub struct Reconciler {
    /// No node is marked down before this time, because after an outage of etcd the others need
    /// time to come back too.
    judges_from: u64,
    absent_since: BTreeMap<String, u64>,
    pending_since: Option<(u64, u64)>,
}

impl Reconciler {
    /// For a node that has just got in touch with the store. Times are milliseconds.
    pub fn new(now: u64, reserve_ms: u64) -> Self {
        Self { judges_from: now + reserve_ms, absent_since: BTreeMap::new(), pending_since: None }
    }

    /// Whether [`Self::review`] may have more to do soon, with no news.
    pub fn is_waiting(&self) -> bool {
        self.pending_since.is_some() || !self.absent_since.is_empty()
    }

    /// The state that should replace this one, if any. Many nodes may try, and one wins.
    /// `look_back` is as for [`Table::follow`](crate::Table::follow).
    pub fn review(
        &mut self,
        state: &FleetState,
        reports: &Reports,
        now: u64,
        look_back: Range<u64>,
    ) -> Option<FleetState> {
        self.pending_since =
            state.pending.as_ref().filter(|_| !fault_point!(NeverPublish)).map(|pending| {
                self.pending_since
                    .filter(|&(epoch, _)| epoch == pending.epoch)
                    .unwrap_or((pending.epoch, now))
            });
        if let (Some(pending), Some((_, since))) = (&state.pending, self.pending_since) {
            let concerned = state.table.members.iter().chain(&pending.members);
            let mut live = concerned.filter_map(|member| reports.get(&member.name));
            let is_due =
                now - since >= PUBLISH_MS || live.all(|report| report.stopped_for >= pending.epoch);
            return is_due.then(|| {
                let mut next =
                    FleetState { table: pending.clone(), pending: None, ..state.clone() };
                next.table.follow(&state.table, look_back);
                next.forget_removed_nodes();
                next
            });
        }
        let members = self.observed(&state.table.members, reports, now);
        if members == state.table.members {
            return None;
        }
        let mut next = state.clone();
        // A table can be refused, as when no node is left to serve. It is then better to wait.
        next.propose(members).is_ok().then_some(next)
    }

    fn observed(&mut self, members: &[Member], reports: &Reports, now: u64) -> Vec<Member> {
        let before = std::mem::take(&mut self.absent_since);
        // A table with an address twice is refused, and that would hold up all other news.
        let report_of = |member: &Member| {
            let report = reports.get(&member.name)?;
            let takes_it = |other: &Member| {
                let address = reports.get(&other.name).map_or(&other.address, |own| &own.address);
                other.name != member.name && *address == report.address
            };
            (report.address == member.address || !members.iter().any(takes_it)).then_some(report)
        };
        let observe = |member: &Member| match report_of(member) {
            Some(Report { address, weight, .. }) => Member {
                address: address.clone(),
                weight: *weight,
                is_down: false,
                ..member.clone()
            },
            None if member.is_down => member.clone(),
            None => {
                let since = before.get(&member.name).copied().unwrap_or(now);
                self.absent_since.insert(member.name.clone(), since);
                Member {
                    is_down: now >= self.judges_from.max(since + ABSENCE_MS),
                    ..member.clone()
                }
            }
        };
        members.iter().map(observe).collect()
    }
}
