//! The move from one route table to the next. Sessions and their connections outlast it.

use std::sync::Arc;

use kvdock_proto::fault_point;
use kvdock_proto::{Message, Op, Routes, Status};

use super::Shard;
use crate::cache::dram::BlockState;
use crate::server::in_flight::{InFlight, Phase};
use crate::{Membership, SessionHandle};

impl Shard {
    /// Stops the writes in progress, and holds new requests back until [`Self::adopt`], or for
    /// `longest_ms` if no table comes. Reads in progress go on.
    pub fn begin_handover(&mut self, longest_ms: u64) {
        self.handover_ends.get_or_insert(self.now + longest_ms);
        self.stop_writes();
    }

    pub fn is_handing_over(&self) -> bool {
        self.handover_ends.is_some()
    }

    /// Whether no read is in progress.
    pub fn has_finished_reads(&self) -> bool {
        self.requests.ids().map(|id| &self.requests[id]).all(|request| {
            request.origin.head.op == Op::Put
                || !matches!(request.phase, Phase::Waiting | Phase::Transferring)
        })
    }

    /// Moves to the table's epoch, and tells whether that is higher than the present one. If not,
    /// nothing changes. A node that is not in the table only hands it out.
    pub fn adopt(&mut self, routes: Arc<Routes>, membership: Option<Membership>) -> bool {
        let is_higher = routes.epoch > self.config.epoch;
        if is_higher {
            self.stop_writes();
            self.plan_moves(&routes, membership);
            (self.config.epoch, self.is_member) = (routes.epoch, membership.is_some());
            (self.routes, self.handover_ends) = (Some(routes), None);
        }
        is_higher
    }

    /// `None` if there is no table, or the session has left that link.
    pub fn routes_reply(
        &mut self,
        handle: SessionHandle,
        id: u64,
        is_whole: bool,
    ) -> Option<Message<'static>> {
        let (session, mut routes) =
            (self.session(handle)?.0.id, Routes::clone(self.routes.as_ref()?));
        self.sessions[handle.position].known_epoch = routes.epoch;
        let age_s = u32::try_from((self.now - self.moves.adopted_at) / 1000).unwrap_or(u32::MAX);
        routes.past.retain_mut(|layout| {
            layout.lasts_s = layout.lasts_s.saturating_sub(age_s);
            layout.lasts_s > 0
        });
        Some(match is_whole {
            true => Message::Table { session, id, routes },
            false => Message::Routes { session, id, routes },
        })
    }

    /// Whether the session's host has been shown the present epoch.
    pub(crate) fn knows_epoch(&self, handle: SessionHandle) -> bool {
        self.session(handle).is_none_or(|(session, _)| session.known_epoch == self.config.epoch)
    }

    /// Their bytes still arrive, but are never committed. The host hears that they were aborted, and
    /// sends them again, unless an invalidation had already stopped them.
    fn stop_writes(&mut self) {
        for id in self.requests.ids().filter(|_| !fault_point!(CommitAcrossEpochs)) {
            let InFlight { origin, phase, items, pins, .. } = &mut self.requests[id];
            if origin.head.op != Op::Put || *phase != Phase::Transferring {
                continue;
            }
            for (item, pin) in items.iter_mut().zip(pins) {
                if let Some(slot) =
                    pin.filter(|&at| self.cache.dram[at].state == BlockState::Writing)
                {
                    item.status = Status::Aborted;
                    self.cache.dram.discard(slot);
                }
            }
        }
    }
}
