//! A node's purge marks apart from its state, so that they can travel with its blocks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::stored::{from_json, to_json};
use crate::{Refused, State};

/// By tenant: its mark, and those of its models. A tenant with none is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Marks(BTreeMap<String, (u64, BTreeMap<String, u64>)>);

impl Marks {
    pub fn encode(&self) -> Vec<u8> {
        to_json(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refused> {
        from_json(bytes)
    }
}

impl State {
    /// What `node` files blocks under, less the part that `elsewhere` supplies again.
    pub fn marks(&self, node: &str, elsewhere: u64) -> Marks {
        let all = self.tenants.iter().map(|(name, tenant)| {
            (name.clone(), (self.mark(node, name) ^ elsewhere, tenant.model_marks.clone()))
        });
        Marks(all.filter(|(_, (mark, models))| *mark != 0 || !models.is_empty()).collect())
    }

    /// For a state with no table. A tenant that it lacks is added with no credential.
    pub fn set_marks(&mut self, Marks(marks): Marks) {
        for tenant in self.tenants.values_mut() {
            (tenant.mark, tenant.model_marks) = Default::default();
        }
        for (name, marks) in marks {
            let tenant = self.tenants.entry(name).or_default();
            (tenant.mark, tenant.model_marks) = marks;
        }
    }
}
