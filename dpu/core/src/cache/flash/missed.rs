//! Invalidations and erasures that some device has missed. A start applies them as it reads the
//! tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::format::{Fingerprint, Record, TenantTag, fingerprint, salt_tag, tenant_tag};
use crate::cache::invalidation::Invalidation;
use crate::cache::selector::{Selection, Selector};

#[derive(Debug, Default)]
struct Tenant {
    /// Each with the first generation that is spared.
    blocks: BTreeMap<Fingerprint, u64>,
    erased: Selection,
}

/// A node's shards share one.
#[derive(Clone, Debug, Default)]
pub struct Missed(Arc<BTreeMap<TenantTag, Tenant>>);

impl Missed {
    pub fn new(invalidations: &[Invalidation]) -> Self {
        let (mut tags, mut tenants) = (BTreeMap::new(), BTreeMap::<_, Tenant>::new());
        let named = invalidations.iter().filter(|own| !own.tenant.is_empty());
        for Invalidation { tenant, block, before } in named {
            let tag = *tags.entry(tenant).or_insert_with(|| tenant_tag(tenant));
            let Tenant { blocks, erased } = tenants.entry(tag).or_default();
            if let Some(selector) = Selector::named(block.as_ref()) {
                erased.add(selector, *before);
            } else if let Some((identity, key)) = block {
                let first = blocks.entry(fingerprint(identity, key)).or_default();
                *first = (*before).max(*first);
            }
        }
        Self(tenants.into())
    }

    pub(super) fn has_erasures(&self) -> bool {
        self.0.values().any(|tenant| !tenant.erased.is_empty())
    }

    pub(super) fn voids(&self, record: &Record) -> bool {
        let Record { fingerprint, generation, provenance, .. } = *record;
        self.0.get(&record.tenant).is_some_and(|Tenant { blocks, erased }| {
            blocks.get(&fingerprint).is_some_and(|&first| generation < first)
                || erased.picks(salt_tag(&fingerprint), provenance.model, generation)
        })
    }
}
