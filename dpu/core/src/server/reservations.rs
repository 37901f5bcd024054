//! Keys that a host has set aside for a time, so that lookups of them answer "busy".

use crate::TenantId;
use crate::cache::dram::{Dram, Slot};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Reservation {
    pub session: u64,
    pub tenant: TenantId,
    /// A block with no bytes yet, which the reservation pins.
    pub slot: Slot,
    pub lapses_at: u64,
}

#[derive(Debug)]
pub(crate) struct Reservations {
    all: Vec<Reservation>,
    /// By tenant.
    counts: Vec<usize>,
    limit_per_tenant: usize,
}

impl Reservations {
    pub fn new(tenants: usize, limit_per_tenant: usize) -> Self {
        Self { all: Vec::new(), counts: vec![0; tenants], limit_per_tenant }
    }

    pub fn add_tenant(&mut self) {
        self.counts.push(0);
    }

    pub fn count(&self, tenant: TenantId) -> usize {
        self.counts[tenant]
    }

    pub fn has_room(&self, tenant: TenantId) -> bool {
        self.counts[tenant] < self.limit_per_tenant
    }

    pub fn any_of(&self, session: u64) -> bool {
        self.all.iter().any(|reservation| reservation.session == session)
    }

    /// Takes over the caller's pin on the block.
    pub fn insert(&mut self, reservation: Reservation) {
        self.counts[reservation.tenant] += 1;
        self.all.push(reservation);
    }

    /// Ends those that `is_over` picks, and frees their blocks.
    pub fn end_where(
        &mut self,
        dram: &mut Dram,
        mut is_over: impl FnMut(&Reservation, &Dram) -> bool,
    ) {
        self.all.retain(|reservation| {
            let is_over = is_over(reservation, dram);
            if is_over {
                self.counts[reservation.tenant] -= 1;
                dram.discard(reservation.slot);
                dram.unpin(reservation.slot);
            }
            !is_over
        });
    }
}
