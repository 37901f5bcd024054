//! Requests that have been taken in, and wait for a slower tier before they are answered.

use kvdock_proto::{Op, Status};

use super::{Action, Shard};
use crate::cache::dram::State;
use crate::server::in_flight::{Phase, Recording};
use crate::{Address, ExchangeId};

impl Shard {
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
        self.unpin_all(id);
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
            return self.cache.flash().is_some()
                && pins.any(|&at| self.cache.dram[at].state == State::Fetching);
        }
        if exchange.recording != Recording::First {
            return false;
        }
        let ((identity, forgotten), tenant) = (exchange.awaits, exchange.origin.tenant);
        let mut is_durable = self.cache.cold.acknowledged() >= forgotten;
        for item in &exchange.items {
            is_durable &= self.cache.bury(&Address { tenant, identity, key: item.key });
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
            if let Some(slot) =
                pin.take_if(|&mut slot| self.cache.dram[slot].state != State::Committed)
            {
                item.status = Status::Absent;
                self.cache.dram.unpin(slot);
            } else if let Some(slot) = *pin {
                item.checksum = self.cache.dram[slot].checksum;
            }
        }
    }
}
