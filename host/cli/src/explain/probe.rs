//! Finds out what a tenant has: by lookups if it is the token's own, and else from the nodes' control
//! planes, since not even an operator's token reaches another tenant's blocks.

use std::collections::{BTreeMap, BTreeSet};

use kvdock::{BlockId, CacheIdentity};
use kvdock_fleet::admin::{Identity, MAX_REQUEST, Models, Request};
use serde::de::DeserializeOwned;

use crate::control::Control;
use crate::node::Node;

const IDS_PER_LOOKUP: usize = 65_536;
/// A key takes up to 130 bytes as JSON, and the identity needs room too.
const KEYS_PER_REQUEST: usize = MAX_REQUEST / 256;

pub struct Probe<'a> {
    pub node: &'a Node,
    pub control: &'a Control,
    pub tenant: &'a str,
}

impl Probe<'_> {
    pub fn identities(&self) -> anyhow::Result<Vec<CacheIdentity>> {
        let request = match self.is_own() {
            true => Request::Identities,
            false => Request::IdentitiesOf { tenant: self.tenant.into() },
        };
        let answers = self.answers::<Vec<Identity>>(&request)?.into_iter().flatten();
        let mut known: Vec<_> = answers.map(|Identity(identity)| identity).collect();
        known.sort_by_cached_key(CacheIdentity::digest);
        known.dedup();
        Ok(known)
    }

    /// What people call the models, by their weights.
    pub fn model_names(&self) -> BTreeMap<String, BTreeSet<String>> {
        let known = self.answers::<Models>(&Request::Models { tenant: self.tenant.into() });
        let mut all = BTreeMap::<_, BTreeSet<_>>::new();
        for (weights, names) in known.into_iter().flatten().flatten() {
            all.entry(weights).or_default().extend(names);
        }
        all
    }

    /// Its position, and whether it is on its way from the cold tier.
    pub fn first_miss(
        &self,
        identity: &CacheIdentity,
        all: &[BlockId],
    ) -> anyhow::Result<Option<(usize, bool)>> {
        if self.is_own() {
            let cache = self.node.client().namespace(identity.clone())?;
            return Ok(all.chunks(IDS_PER_LOOKUP).enumerate().find_map(|(call, ids)| {
                let found = cache.lookup(ids);
                let at = found.prefix();
                (at < ids.len()).then(|| (call * IDS_PER_LOOKUP + at, found.is_on_its_way(at)))
            }));
        }
        for (call, ids) in all.chunks(KEYS_PER_REQUEST).enumerate() {
            let keys = ids.iter().map(|id| id.key().0).collect();
            let request = Request::Holds { identity: Identity(identity.clone()), keys };
            let by_node = self.answers::<Vec<bool>>(&request)?;
            let misses = |&at: &usize| by_node.iter().all(|held| held.get(at) != Some(&true));
            if let Some(at) = (0..ids.len()).find(misses) {
                return Ok(Some((call * KEYS_PER_REQUEST + at, false)));
            }
        }
        Ok(None)
    }

    fn is_own(&self) -> bool {
        self.tenant == self.node.client().tenant()
    }

    /// Those of the nodes that give one. It fails if none does.
    fn answers<T: DeserializeOwned + Send>(&self, request: &Request) -> anyhow::Result<Vec<T>> {
        Ok(self.control.ask_any(request)?.into_iter().flat_map(|(_, answer)| answer).collect())
    }
}
