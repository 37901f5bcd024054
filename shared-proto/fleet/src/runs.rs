//! Who has served under each name. A node that cannot show that it was the last one may have missed
//! invalidations.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{FleetState, Member, Reports, VERSION};

/// One start of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Run {
    /// The ids of its data directory's history and of the run, and how long its journal was.
    pub history: u64,
    pub id: u64,
    pub position: u64,
    /// Its node's count of starts.
    pub start: u32,
    pub has_stopped: bool,
    /// The salts belong to the name, and pass from run to run. A new `salt` puts all blocks held
    /// under the name out of reach, and a new one in `tenant_salts` those of one tenant.
    #[serde(rename = "mark")]
    pub salt: u64,
    #[serde(rename = "tenant_marks")]
    pub tenant_salts: BTreeMap<String, u64>,
}

impl FleetState {
    /// Whether runs may be recorded. They may not while a node of an earlier release is running,
    /// because it could not read a state that has them.
    pub fn can_keep_runs(&self, reports: &Reports) -> bool {
        let is_known = |member: &Member| member.is_down || reports.contains_key(&member.name);
        let are_all_known = self.table.members.iter().all(is_known);
        !self.runs.is_empty()
            || (are_all_known && reports.values().all(|report| report.format >= VERSION))
    }

    /// Records that `run` now serves under `name`. The name keeps its salts, and those in `run` are
    /// ignored.
    pub fn record_run(&mut self, name: &str, run: Run) -> &mut Run {
        let Run { salt, tenant_salts, .. } = self.runs.remove(name).unwrap_or_default();
        self.runs.entry(name.into()).or_insert(Run { salt, tenant_salts, ..run })
    }

    /// A node that comes back after it was removed has a new salt anyway.
    pub(crate) fn forget_removed_nodes(&mut self) {
        let tables = [Some(&self.table), self.pending.as_ref()];
        let is_member = |name: &str| tables.iter().flatten().any(|one| one.member(name).is_some());
        self.runs.retain(|name, _| is_member(name));
        self.missed.retain(|missed| is_member(&missed.node));
    }
}
