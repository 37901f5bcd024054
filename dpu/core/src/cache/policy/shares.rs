//! Divides a tier among tenants, by choosing whose block makes way.

use kvdock_proto::fault_point;

use super::recency::Order;
use crate::TenantId;

/// What a tenant holds of a tier, and what it is entitled to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Share {
    pub held: u64,
    pub guaranteed: u64,
    pub cap: u64,
    /// Whether it has made a request lately.
    pub is_active: bool,
}

/// The block that a tenant would lose first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub order: Order,
    pub slot: usize,
    pub bytes: u64,
}

/// What a tenant would still hold more than. The first gives up a block first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Above {
    Cap,
    FairShare,
    Guarantee,
}

/// The slot to evict so that `taker` can have `taken` more bytes of a tier of `capacity`.
///
/// Each active tenant has an equal fair share, which it keeps for as long as anyone has more than
/// theirs. Room beyond that goes by rank. No tenant is taken below its guarantee.
pub(crate) fn pick_victim<'a>(
    shares: impl Iterator<Item = &'a Share> + Clone,
    capacity: u64,
    (taker, taken): (TenantId, u64),
    candidate_of: impl Fn(TenantId) -> Option<Candidate>,
) -> Option<usize> {
    let active = shares.clone().filter(|share| share.is_active).count() as u64;
    let judge = |(tenant, share): (TenantId, &Share)| {
        let Candidate { order, slot, bytes } = (share.held > 0).then(|| candidate_of(tenant))??;
        let wanted = share.held + if tenant == taker { taken } else { 0 };
        let left = wanted.saturating_sub(bytes);
        let excess = if wanted > share.cap {
            Above::Cap
        } else if left < share.guaranteed && !fault_point!(IgnoreGuarantee) {
            return None;
        } else if !share.is_active || left >= capacity / active {
            Above::FairShare
        } else {
            Above::Guarantee
        };
        Some((excess, order, slot))
    };
    Some(shares.enumerate().filter_map(judge).min()?.2)
}
