//! The one value that holds all that a fleet agrees on.

use std::collections::BTreeMap;

use kvdock_proto::fault_point;
use serde::{Deserialize, Serialize};

use crate::{Member, Missed, Run, Table, Tenant};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct FleetState {
    /// Tells one fleet from another. It is zero outside etcd.
    pub fleet: u64,
    /// Rises with each change.
    pub serial: u64,
    pub table: Table,
    /// The next table. It is published once the nodes have stopped serving this one.
    pub pending: Option<Table>,
    /// The members before an operator's last change.
    pub previous: Option<Vec<Member>>,
    pub tenants: BTreeMap<String, Tenant>,
    /// By name, the last run that has served under it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub runs: BTreeMap<String, Run>,
    /// Invalidations that wait for their nodes, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missed: Vec<Missed>,
    /// Outside etcd, by id: when each credential that was retired or rotated ends.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub retired: BTreeMap<String, u64>,
}

impl FleetState {
    /// The table that is, or is about to be.
    pub fn next_table(&self) -> &Table {
        self.pending.as_ref().unwrap_or(&self.table)
    }

    /// The salt under which a node files a tenant's blocks. A change of it puts them out of reach.
    pub fn salt(&self, node: &str, tenant: &str) -> u64 {
        let of_run = |run: &Run| run.salt ^ run.tenant_salts.get(tenant).unwrap_or(&0);
        self.tenants
            .get(tenant)
            .filter(|_| !fault_point!(IgnoreTenantSalt))
            .map_or(0, |tenant| tenant.salt)
            ^ self
                .table
                .member(node)
                .filter(|_| !fault_point!(IgnoreMemberSalt))
                .map_or(0, |member| member.salt)
            ^ self.runs.get(node).map_or(0, of_run)
    }
}
