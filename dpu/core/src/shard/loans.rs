//! Blocks whose own memory a driver has handed to the kernel, in place of a copy.
//!
//! The kernel reads that memory until the host has the bytes, which is long after the write has
//! ended. So a loan pins its blocks until the host says so, hangs up, or has stopped waiting.

use kvdock_proto::LOAN_GRACE_MS;

use super::Shard;
use crate::store::{ChainEnd, Slot};
use crate::{ExchangeId, SessionHandle, TenantId};

const MAX_LOANS: usize = 256;
const MAX_LENT_BLOCKS: usize = 16 * 1024;
/// Loans pin at most this fraction of their tenant's cap, and of what is not guaranteed to others.
const SHARE_DIVISOR: u64 = 8;

/// Both lists have all their room from the start, so lending allocates nothing.
#[derive(Debug)]
pub(super) struct Loans {
    open: Vec<Loan>,
    /// Each with its depth, in the order of the loans.
    blocks: Vec<(Slot, u32)>,
}

impl Loans {
    pub(super) fn new() -> Self {
        Self { open: Vec::with_capacity(MAX_LOANS), blocks: Vec::with_capacity(MAX_LENT_BLOCKS) }
    }

    fn can_list(&self, blocks: usize) -> bool {
        self.open.len() < MAX_LOANS && self.blocks.len() + blocks <= MAX_LENT_BLOCKS
    }
}

#[derive(Debug)]
struct Loan {
    session: u64,
    request: u64,
    lapses_at: u64,
    tenant: TenantId,
    charge: u64,
    blocks: usize,
    /// What the session had moved before its blocks.
    chain: Option<ChainEnd>,
}

impl Shard {
    /// Pins the blocks of a get that is about to be sent, if it has `least` bytes and there is
    /// room. If not, the driver must copy them.
    pub(crate) fn lend(&mut self, id: ExchangeId, least: u64) -> bool {
        let exchange = &self.exchanges[id];
        let (origin, bytes) = (exchange.origin, exchange.transfer_bytes());
        // Its host relies on a loan for the whole budget, so that cannot be cut short.
        let is_brief = origin.head.budget_ms <= self.config.max_hold_ms;
        if bytes < least || !is_brief {
            return false;
        }
        let pinned = exchange.pins.iter().zip(&exchange.items);
        let blocks = pinned.filter_map(|(&pin, item)| Some((pin?, item.depth)));
        let count = blocks.clone().count();
        let charge =
            blocks.clone().map(|(slot, _)| self.store.charge(self.store[slot].length)).sum();
        if !self.loans.can_list(count) || !self.has_room_to_lend(origin.tenant, charge) {
            return false;
        }
        self.loans.blocks.extend(blocks.inspect(|&(slot, _)| self.store.pin(slot)));
        self.counters[origin.tenant].bytes_lent += bytes;
        self.loans.open.push(Loan {
            session: origin.session,
            request: origin.head.id,
            lapses_at: self.now + u64::from(origin.head.budget_ms) + LOAN_GRACE_MS,
            tenant: origin.tenant,
            charge,
            blocks: count,
            chain: self.sessions[origin.session_position].chain,
        });
        true
    }

    fn has_room_to_lend(&self, tenant: TenantId, charge: u64) -> bool {
        let (mut own, mut all) = (charge, charge);
        for loan in &self.loans.open {
            own += if loan.tenant == tenant { loan.charge } else { 0 };
            all += loan.charge;
        }
        own <= self.store.account(tenant).cap / SHARE_DIVISOR
            && all <= self.store.not_guaranteed_to_others(tenant) / SHARE_DIVISOR
    }

    /// The host reads no more of the replies below `floor`.
    pub(crate) fn handle_receipt(&mut self, handle: SessionHandle, floor: u64) {
        if let Some(session) = self.session(handle).map(|(session, _)| session.id) {
            self.end_loans(|loan| loan.session == session && loan.request < floor);
        }
    }

    /// A host takes nothing from a reply that it reads so late.
    pub(super) fn end_lapsed_loans(&mut self) {
        let now = self.now;
        self.end_loans(|loan| loan.lapses_at < now);
    }

    fn end_loans(&mut self, is_over: impl Fn(&Loan) -> bool) {
        let Loans { open, blocks } = &mut self.loans;
        let mut first = 0;
        open.retain_mut(|loan| {
            if !is_over(loan) {
                first += loan.blocks;
                return true;
            }
            for (slot, depth) in blocks.drain(first..first + loan.blocks) {
                self.store.unpin_in_chain(slot, depth, self.now, &mut loan.chain);
            }
            false
        });
    }
}
