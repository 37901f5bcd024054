//! Invalidations that some device has missed. A start applies them as it reads the tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::format::{Fingerprint, Record, TenantTag, fingerprint, tenant_tag};
use crate::cache::invalidation::Invalidation;

/// By tenant and block: the first generation that is spared. A node's shards share one.
#[derive(Clone, Debug, Default)]
pub struct Missed(Arc<BTreeMap<(TenantTag, Option<Fingerprint>), u64>>);

impl Missed {
    pub fn new(invalidations: &[Invalidation]) -> Self {
        let (mut tags, mut spared) = (BTreeMap::new(), BTreeMap::new());
        for Invalidation { tenant, block, before } in invalidations {
            let tag = *tags.entry(tenant).or_insert_with(|| tenant_tag(tenant));
            let block = block.map(|(identity, key)| fingerprint(&identity, &key));
            let first = spared.entry((tag, block)).or_insert(0);
            *first = (*before).max(*first);
        }
        Self(spared.into())
    }

    pub(super) fn voids(&self, record: &Record) -> bool {
        let firsts = [None, Some(record.fingerprint)].map(|one| self.0.get(&(record.tenant, one)));
        firsts.into_iter().flatten().any(|&first| record.generation < first)
    }
}
