//! Requests that have been taken in, and wait for a slower tier before they are answered.

use kvdock_proto::fault_point;
use kvdock_proto::{Op, Status};

use super::{Action, Shard};
use crate::cache::dram::BlockState;
use crate::server::in_flight::{Phase, Recording};
use crate::{Address, InFlightId};

impl Shard {
    pub(super) fn wait_or_proceed(&mut self, id: InFlightId) {
        if self.must_wait(id) {
            self.requests[id].phase = Phase::Waiting;
            self.waiting.push(id);
            self.actions.push_back((self.requests[id].origin.link.id, Action::Wait(id)));
        } else {
            self.proceed(id);
        }
    }

    /// Lets each request go on whose wait is over, or has been too long.
    pub(super) fn review_waits(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|&id| {
            let must_wait = self.must_wait(id);
            if must_wait && self.now <= self.requests[id].soft_deadline {
                return true;
            }
            self.end_wait(id, !must_wait);
            self.proceed(id);
            false
        });
        self.waiting = waiting;
    }

    /// Ends a waiting request whose link is gone. The driver has nothing of it.
    pub(super) fn drop_waiting(&mut self, id: InFlightId) {
        self.waiting.retain(|&other| other != id);
        self.end_wait(id, false);
        self.abort_items(id);
        self.unpin_all(id);
        self.count(id);
        let in_flight = &self.requests[id];
        if in_flight.recording == Recording::First {
            let dedup = &mut self.sessions[in_flight.origin.session_position].dedup;
            dedup.finish(in_flight.origin.head.id, &in_flight.items);
        }
        self.requests.close(id);
    }

    fn must_wait(&mut self, id: InFlightId) -> bool {
        let in_flight = &self.requests[id];
        if !in_flight.origin.head.op.is_removal() {
            // Reads end roughly in order, so the last is the likeliest to be missing.
            let mut pins = in_flight.pins.iter().rev().flatten();
            return self.cache.flash().is_some()
                && pins.any(|&at| self.cache.dram[at].state == BlockState::Fetching);
        }
        if in_flight.recording != Recording::First {
            return false;
        }
        let ((identity, invalidations), tenant) = (in_flight.awaits, in_flight.origin.tenant);
        let mut is_durable = self.cache.cold.acknowledged() >= invalidations;
        if in_flight.origin.head.op == Op::Erase {
            return !(is_durable && self.cache.has_recorded_erasure(in_flight.erasure));
        }
        for item in &in_flight.items {
            is_durable &= self.cache.write_tombstone(&Address { tenant, identity, key: item.key });
        }
        !is_durable && !fault_point!(SkipTombstoneWait)
    }

    /// What has not come, or has gone meanwhile, is a miss.
    fn end_wait(&mut self, id: InFlightId, is_over: bool) {
        let in_flight = &mut self.requests[id];
        let is_lost = in_flight.origin.head.op.is_removal() && !is_over;
        for (item, pin) in in_flight.items.iter_mut().zip(&mut in_flight.pins) {
            if is_lost && matches!(item.status, Status::Ok | Status::Absent) {
                item.status = Status::NotDurable;
            }
            if let Some(slot) =
                pin.take_if(|&mut slot| self.cache.dram[slot].state != BlockState::Committed)
            {
                item.status = Status::Absent;
                self.cache.dram.unpin(slot);
            } else if let Some(slot) = *pin {
                item.checksum = self.cache.dram[slot].checksum;
            }
        }
    }
}
