//! Invalidations that the fleet keeps for a node that was not there to take them.

use std::collections::BTreeMap;

use kvdock_proto::Deferral;
use kvdock_proto::fault_point;
use serde::{Deserialize, Serialize};

use crate::{FleetState, Refused, require};

/// The most keys that wait, over all nodes. Each deferral counts as a few more keys than it has.
pub const MAX_MISSED_KEYS: usize = 1 << 17;
const OVERHEAD: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Hex(#[serde(with = "hex")] pub [u8; 32]);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Missed {
    /// The serial of the first state that has this entry.
    pub serial: u64,
    pub node: String,
    pub tenant: String,
    /// The identity's weights, and its digest.
    pub weights: String,
    pub identity: Hex,
    pub keys: Vec<Hex>,
}

impl FleetState {
    /// Keeps an invalidation for a node that is away. Past [`MAX_MISSED_KEYS`], the tenant with the
    /// most keys waiting for one node loses all its blocks there, by getting the random `salt`.
    /// Gives that node and tenant.
    pub fn defer(
        &mut self,
        Deferral { identity, node, epoch, keys }: &Deferral,
        salt: u64,
    ) -> Result<Option<(String, String)>, Refused> {
        require!(
            self.table.member(node).or(self.next_table().member(node)).is_some(),
            "the table has no node {node:?}"
        );
        // The node may since have moved the blocks to nodes that have forgotten the invalidation.
        require!(*epoch >= self.table.term, "the table has changed since the invalidation");
        self.missed.push(Missed {
            serial: self.serial + 1,
            node: node.clone(),
            tenant: identity.tenant.clone(),
            weights: identity.weights.clone(),
            identity: Hex(identity.digest()),
            keys: keys.iter().map(|key| Hex(key.0)).collect(),
        });
        let mut counts = BTreeMap::<_, usize>::new();
        for Missed { node, tenant, keys, .. } in &self.missed {
            *counts.entry((node, tenant)).or_default() += keys.len() + OVERHEAD;
        }
        let is_over = counts.values().sum::<usize>() > MAX_MISSED_KEYS;
        let most = counts.into_iter().max_by_key(|&(_, count)| count).filter(|_| is_over);
        let loser = most.map(|((node, tenant), _)| (node.clone(), tenant.clone()));
        if let Some((node, tenant)) = &loser {
            self.missed.retain(|missed| (&missed.node, &missed.tenant) != (node, tenant));
            self.runs.entry(node.clone()).or_default().tenant_salts.insert(tenant.clone(), salt);
        }
        Ok(loser)
    }

    /// The node has durably applied all that a state with this serial had for it.
    pub fn settle_missed(&mut self, node: &str, serial: u64) {
        self.missed.retain(|missed| {
            (missed.node != node && !fault_point!(SettleOthersInvalidations))
                || missed.serial > serial
        });
    }
}
