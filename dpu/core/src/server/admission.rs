//! Requests that wait their turn for memory before they are taken in.

use kvdock_proto::{Item, Op};

use super::Shard;
use crate::TenantId;
use crate::server::in_flight::{Origin, Phase};

/// A request that has been turned back, and will be offered again.
#[derive(Clone, Copy, Debug)]
pub(super) struct HeldBack {
    pub session_position: usize,
    request: u64,
    /// It waits behind the earlier ones of the same tenant that also write, or also read.
    line: (TenantId, bool),
    /// After this it makes do with the memory that there is.
    soft_deadline: u64,
}

impl Shard {
    /// Whether a request should come again later, when it is its turn and there is memory for it.
    pub(super) fn holds_back(&mut self, origin: &Origin, items: &[Item]) -> bool {
        let Origin { head, tenant, session_position, .. } = *origin;
        if head.op.is_removal() {
            return self.cache.cold.is_behind();
        }
        let is_write = matches!(head.op, Op::Put | Op::Reserve);
        let is_own = |held: &HeldBack| held.session_position == session_position;
        self.held_back.retain(|held| !is_own(held) || held.request == head.id);
        if !(is_write || (head.op == Op::Get && self.cache.flash().is_some())) {
            return false;
        }
        let own = self.held_back.iter().position(is_own);
        let soft_deadline = self.deadline_after(head.budget_ms / 2);
        let new = HeldBack {
            session_position,
            request: head.id,
            line: (tenant, is_write),
            soft_deadline,
        };
        let mut earlier = self.held_back.iter().take_while(|held| !is_own(held));
        let is_overtaking =
            earlier.any(|held| held.line == new.line && self.now <= held.soft_deadline);
        let must_wait = |bytes| {
            bytes > 0 && (is_overtaking || self.cache.lacks_memory(tenant, bytes, is_write))
        };

        // Most requests would fit even if all their blocks were new, and are spared the search.
        let is_held = must_wait(items.iter().map(|item| self.cache.dram.charge(item.length)).sum())
            && must_wait(self.memory_needed(origin, items, is_write))
            && self.now <= own.map_or(soft_deadline, |own| self.held_back[own].soft_deadline)
            && self.is_memory_coming();
        match (is_held, own) {
            (true, None) => self.held_back.push(new),
            (false, Some(own)) => drop(self.held_back.remove(own)),
            _ => {}
        }
        if is_held {
            self.cache.hurry();
        }
        is_held
    }

    /// Whether flash or a transfer is about to unpin some blocks.
    pub(super) fn is_memory_coming(&self) -> bool {
        self.cache.will_unpin_soon()
            || self.requests.ids().map(|id| &self.requests[id]).any(|in_flight| {
                in_flight.phase == Phase::Transferring && self.now <= in_flight.soft_deadline
            })
    }

    /// A write takes memory for a block that is nowhere, and a read for one on flash alone.
    fn memory_needed(&self, origin: &Origin, items: &[Item], is_write: bool) -> u64 {
        let session = &self.sessions[origin.session_position];
        let Ok(namespace) = session.namespace(origin.head.namespace) else { return 0 };
        let takes_memory = |item: &&Item| {
            self.cache.dram.find(namespace, &item.key).is_none()
                && self.cache.find(namespace, &item.key).is_none() == is_write
        };
        items.iter().filter(takes_memory).map(|item| self.cache.dram.charge(item.length)).sum()
    }
}
