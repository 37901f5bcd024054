//! A node's purge salts apart from its state, so that they can travel with its blocks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::stored::{from_json, to_json};
use crate::{FleetState, Refused};

/// By tenant: its salt, and those of its models. A tenant with none is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct PurgeSalts(BTreeMap<String, (u64, BTreeMap<String, u64>)>);

impl PurgeSalts {
    pub fn encode(&self) -> Vec<u8> {
        to_json(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refused> {
        from_json(bytes)
    }
}

impl FleetState {
    /// The salts that `node` files blocks under, without `elsewhere`: the part that another source,
    /// such as the routes file, will supply again.
    pub fn salts(&self, node: &str, elsewhere: u64) -> PurgeSalts {
        let all = self.tenants.iter().map(|(name, tenant)| {
            (name.clone(), (self.salt(node, name) ^ elsewhere, tenant.model_salts.clone()))
        });
        PurgeSalts(all.filter(|(_, (salt, models))| *salt != 0 || !models.is_empty()).collect())
    }

    /// Replaces all tenants' salts, in a state that has no table. A tenant that the state lacks is
    /// added with no credential.
    pub fn set_salts(&mut self, PurgeSalts(salts): PurgeSalts) {
        for tenant in self.tenants.values_mut() {
            (tenant.salt, tenant.model_salts) = Default::default();
        }
        for (name, salts) in salts {
            let tenant = self.tenants.entry(name).or_default();
            (tenant.salt, tenant.model_salts) = salts;
        }
    }
}
