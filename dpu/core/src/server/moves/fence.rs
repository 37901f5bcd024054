//! Keeps a block that was removed here from being moved in again.
//!
//! A removal reaches the nodes at different moments, so a node that it has not reached yet can send
//! the block to one that it has passed. It is complete only once all nodes have taken it in one
//! term, and a move has to arrive in the epoch in which its block was read. So it is enough to
//! remember the removals of the present term.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use kvdock_proto::{BlockKey, LONGEST_REMOVAL, SaltTag, Status, fault_point};

use crate::{TenantConfig, TenantId};

/// A Bloom filter. After 2,000 removals in a term, it keeps out one other block in a hundred.
type Filter = [u64; 1024];

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) enum Removal<'a> {
    Block(&'a BlockKey),
    CacheSalt(SaltTag),
    /// By its weights.
    Model(&'a str),
    Tenant,
}

#[derive(Debug, Default)]
pub(crate) struct Fence {
    /// `None` outside a table.
    term: Option<u64>,
    /// A start forgets the removals of its term, so nothing passes until they must have ended.
    opens_at: u64,
    filters: BTreeMap<TenantId, Box<Filter>>,
}

impl Fence {
    /// `is_first` says whether this is the first table since the start.
    pub fn handle_term(&mut self, term: Option<u64>, is_first: bool, now: u64) {
        if std::mem::replace(&mut self.term, term) != term {
            self.filters.clear();
            let has_forgotten = is_first && !fault_point!(MoveAfterRestart);
            self.opens_at = now + u64::from(has_forgotten) * 2000 * LONGEST_REMOVAL.as_secs();
        }
    }

    pub fn add(&mut self, tenant: TenantId, removal: Removal<'_>) {
        if self.term.is_some() {
            let filter = self.filters.entry(tenant).or_insert_with(|| Box::new([0; _]));
            bits(removal).for_each(|(word, bit)| filter[word] |= bit);
        }
    }

    /// Adds the purges that lie between two configs of a tenant.
    pub fn add_purges(&mut self, tenant: TenantId, old: &TenantConfig, new: &TenantConfig) {
        let is_purged =
            |(weights, salt): &(&String, &u64)| old.model_salts.get(*weights) != Some(salt);
        let models = new.model_salts.iter().filter(is_purged).map(|own| Removal::Model(own.0));
        let all = models.chain((old.purge_salt != new.purge_salt).then_some(Removal::Tenant));
        all.filter(|_| !fault_point!(MoveOverPurge)).for_each(|purge| self.add(tenant, purge));
    }

    /// Refuses a block that one of these removals would have taken.
    pub fn check(
        &self,
        tenant: TenantId,
        removals: &[Removal<'_>],
        now: u64,
    ) -> Result<(), Status> {
        let has =
            |filter: &Filter, &removal| bits(removal).all(|(word, bit)| filter[word] & bit != 0);
        match self.filters.get(&tenant) {
            _ if now < self.opens_at => Err(Status::Busy),
            Some(filter) if removals.iter().any(|one| has(filter, one)) => Err(Status::Cancelled),
            _ => Ok(()),
        }
    }
}

/// A false match for a model or a tenant would keep out all its blocks, so those have more bits.
fn bits(removal: Removal<'_>) -> impl Iterator<Item = (usize, u64)> {
    let count = if matches!(removal, Removal::Model(_) | Removal::Tenant) { 16 } else { 2 };
    (0..count).map(move |seed| {
        let hash = FixedState::with_seed(seed).hash_one(removal);
        ((hash >> 54) as usize, 1 << (hash % 64))
    })
}
