//! Requests that wait for a slower tier: before they are taken in, or before they are answered.

use kvdock_proto::{Item, Op, Status};

use super::{Action, Shard};
use crate::exchange::{Origin, Phase, Recording};
use crate::flash::Name;
use crate::store::State;
use crate::{ExchangeId, TenantId};

impl Shard {
    /// Whether a request should come again later, when flash has freed memory for it. If flash is
    /// too slow for that, unwritten blocks make way.
    pub(super) fn holds_back(&mut self, origin: &Origin, items: &[Item]) -> bool {
        let (Origin { head, tenant, .. }, store) = (*origin, &self.store);
        if head.op == Op::Invalidate {
            return self.outbox.is_behind();
        }
        let is_write = matches!(head.op, Op::Put | Op::Reserve);
        let namespace = self.sessions[origin.session_position].namespace(head.namespace);
        let (Some(flash), Ok(namespace), true) =
            (&self.flash, namespace, is_write || head.op == Op::Get)
        else {
            return false;
        };
        // A write takes memory for a block that is nowhere, and a read for one on flash alone.
        let takes_memory = |item: &&Item| {
            store.find(namespace, &item.key).is_none()
                && flash.find(Name::of(store, namespace, &item.key)).is_none() == is_write
        };
        let bytes = items.iter().filter(takes_memory).map(|item| store.charge(item.length)).sum();
        bytes > 0 && self.wants_patience(tenant, bytes, is_write)
    }

    pub(super) fn wants_patience(&mut self, tenant: TenantId, bytes: u64, is_write: bool) -> bool {
        let Some(flash) = &mut self.flash else { return false };
        let is_short = self.store.has_room(tenant, bytes) == Some(false);
        if (is_short || (is_write && flash.is_behind())) && flash.is_keeping_up() {
            flash.hurry();
            return true;
        }
        while self.store.has_room(tenant, bytes) == Some(false) {
            let account = self.store.account(tenant);
            let only = (account.pinned() + bytes > account.cap).then_some(tenant);
            if !flash.shed(&mut self.store, only) {
                break;
            }
        }
        false
    }

    pub(super) fn wait_or_proceed(&mut self, id: ExchangeId) {
        if self.must_wait(id) {
            self.exchanges[id].phase = Phase::Waiting;
            self.waiting.push(id);
            self.actions.push_back((self.exchanges[id].origin.link.id, Action::Wait(id)));
        } else {
            self.proceed(id);
        }
    }

    /// Lets each exchange go on whose wait is over, or has been too long.
    pub(super) fn review_waits(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|&id| {
            let must_wait = self.must_wait(id);
            if must_wait && self.now <= self.exchanges[id].patience {
                return true;
            }
            self.end_wait(id, !must_wait);
            self.proceed(id);
            false
        });
        self.waiting = waiting;
    }

    /// Ends a waiting exchange whose link is gone. The driver has nothing of it.
    pub(super) fn drop_waiting(&mut self, id: ExchangeId) {
        self.waiting.retain(|&other| other != id);
        self.end_wait(id, false);
        self.abort_items(id);
        self.unpin_all(id, &mut None);
        self.count(id);
        let exchange = &self.exchanges[id];
        if exchange.recording == Recording::First {
            let replay = &mut self.sessions[exchange.origin.session_position].replay;
            replay.finish(exchange.origin.head.id, &exchange.items);
        }
        self.exchanges.close(id);
    }

    fn must_wait(&mut self, id: ExchangeId) -> bool {
        let exchange = &self.exchanges[id];
        if exchange.origin.head.op != Op::Invalidate {
            // Reads end roughly in order, so the last is the likeliest to be missing.
            let mut pins = exchange.pins.iter().rev().flatten();
            return self.flash.is_some() && pins.any(|&at| self.store[at].state == State::Fetching);
        }
        if exchange.recording != Recording::First {
            return false;
        }
        let (identity, forgotten) = &exchange.awaits;
        let mut is_durable = self.outbox.acknowledged() >= *forgotten;
        if let Some(flash) = &mut self.flash {
            for item in &exchange.items {
                is_durable &= flash.bury(Name::new(exchange.origin.tenant, identity, &item.key));
            }
        }
        !is_durable
    }

    /// What has not come, or has gone meanwhile, is a miss.
    fn end_wait(&mut self, id: ExchangeId, is_over: bool) {
        let exchange = &mut self.exchanges[id];
        let is_lost = exchange.origin.head.op == Op::Invalidate && !is_over;
        for (item, pin) in exchange.items.iter_mut().zip(&mut exchange.pins) {
            if is_lost && matches!(item.status, Status::Ok | Status::Absent) {
                item.status = Status::NotDurable;
            }
            if let Some(slot) = pin.take_if(|&mut slot| self.store[slot].state != State::Committed)
            {
                item.status = Status::Absent;
                self.store.unpin(slot);
            } else if let Some(slot) = *pin {
                item.checksum = self.store[slot].checksum;
            }
        }
    }
}
