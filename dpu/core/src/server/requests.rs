//! A request's way through the checks that apply to it as a whole, and on to its reply.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;
use kvdock_proto::counters::Counter;
use kvdock_proto::fault_point;
use kvdock_proto::{FrameError, Item, Message, Op, ReplyHead, RequestHead, Status};

use super::operations::Operation;
use super::{Action, Shard};
use crate::cache::dram::BlockState;
use crate::server::in_flight::{InFlight, Origin, Phase, Recording};
use crate::{InFlightId, ModelTag, SessionHandle, TenantId};

/// Why a request was not taken in. It changed nothing and gets no reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("the session has left this link")]
    Detached,
    #[error("there is no room for it yet; offer it again once a request or other I/O has ended")]
    Backpressure,
    #[error("its tenant is at a limit; offer it again in {0} ms")]
    Throttled(u64),
    #[error(transparent)]
    OverLimit(#[from] FrameError),
}

impl Shard {
    /// Takes in a request. Exactly one action follows at once.
    pub fn handle_request(
        &mut self,
        handle: SessionHandle,
        head: RequestHead,
        items: &[Item],
    ) -> Result<InFlightId, Rejected> {
        let (session, link) = self.session(handle).ok_or(Rejected::Detached)?;
        let limits = session.limits;
        FrameError::check_limit("the item count", items.len() as u64, limits.max_items.into())?;
        let payload = Message::Request(head, items).payload_len();
        FrameError::check_limit("the payload's length", payload, limits.max_payload.into())?;

        let (session, tenant, session_position) = (session.id, session.tenant, handle.position);
        let origin = Origin { head, link, session, session_position, tenant };
        let moves_bytes = matches!(head.op, Op::Put | Op::Get | Op::Recheck);
        let lengths = items.iter().take_while(|_| moves_bytes).map(|item| u64::from(item.length));
        let (meter, limits) = (&self.requests.meters[tenant], &self.config.tenants[tenant]);
        if let Some(ready_at) = meter.wait(limits, lengths.sum(), self.now) {
            return Err(Rejected::Throttled(ready_at - self.now));
        }
        if (self.is_handing_over() && !fault_point!(WriteDuringHandover))
            || self.holds_back(&origin, items)
        {
            return Err(Rejected::Backpressure);
        }
        let id = self.requests.open(origin, items).ok_or(Rejected::Backpressure)?;
        self.cache.note_request(tenant);
        if !head.reorders() {
            self.counters[tenant][Counter::ItemsReceived] += items.len() as u64;
        }
        if let Err(status) = self.run(id, items) {
            self.requests[id].items.iter_mut().for_each(|item| item.status = status);
            if status == Status::Denied {
                self.note_denial(session_position, head.op);
            }
        }
        if moves_bytes {
            self.requests[id].metered = self.requests[id].transfer_bytes();
        }
        let bytes = self.requests[id].metered;
        self.requests.meters[tenant].charge(
            &self.config.tenants[tenant],
            items.len(),
            bytes,
            self.now,
        );

        let times = [head.budget_ms, head.budget_ms / 2].map(|ms| self.deadline_after(ms));
        let in_flight = &mut self.requests[id];
        [in_flight.deadline, in_flight.soft_deadline] = times;
        self.wait_or_proceed(id);
        Ok(id)
    }

    /// A request of this session has had to wait for its tenant's limits.
    pub(crate) fn count_throttled(&mut self, handle: SessionHandle) {
        if let Some(tenant) = self.tenant_of(handle) {
            self.counters[tenant][Counter::ThrottledRequests] += 1;
        }
    }

    /// Whether some put in progress is for one of the request's blocks.
    pub(crate) fn is_writing_any(
        &self,
        handle: SessionHandle,
        head: &RequestHead,
        items: &[Item],
    ) -> bool {
        let (dram, session) = (&self.cache.dram, self.session(handle));
        let Some(Ok(namespace)) = session.map(|(own, _)| own.namespace(head.namespace)) else {
            return false;
        };
        let mut slots = items.iter().filter_map(|item| dram.find(namespace, &item.key));
        slots.any(|slot| dram[slot].state == BlockState::Writing)
    }

    pub(crate) fn tenant_of(&self, handle: SessionHandle) -> Option<TenantId> {
        Some(self.session(handle)?.0.tenant)
    }

    /// Asks for the request's transfer if it has one, and else for its reply.
    pub(super) fn proceed(&mut self, id: InFlightId) {
        let in_flight = &mut self.requests[id];
        if in_flight.needs_transfer() {
            in_flight.phase = Phase::Transferring;
            let action = match in_flight.origin.head.op {
                Op::Put => Action::Receive(id),
                Op::Get => Action::Send(id),
                _ => Action::Recheck(id),
            };
            self.actions.push_back((in_flight.origin.link.id, action));
        } else {
            self.answer(id);
        }
    }

    /// The request's reply.
    pub fn reply(&self, id: InFlightId) -> Message<'_> {
        let in_flight = &self.requests[id];
        let Origin { head: RequestHead { id, op, epoch, .. }, session, .. } = in_flight.origin;
        let head = ReplyHead { incarnation: self.config.incarnation, epoch, session, id, op };
        Message::Reply(head, &in_flight.items)
    }

    /// The reply was copied out or dropped, which ends the request.
    pub fn handle_replied(&mut self, id: InFlightId) {
        if self.requests[id].phase == Phase::Answered {
            self.requests.close(id);
        }
    }

    /// Runs the request, or repeats its first outcome. An error is the status of every item.
    fn run(&mut self, id: InFlightId, items: &[Item]) -> Result<(), Status> {
        let Origin { head, session_position, .. } = self.requests[id].origin;
        let lapses_at = self.deadline_after(head.reserve_ms);
        let (in_flight, session) = (&mut self.requests[id], &mut self.sessions[session_position]);
        // The reply shows the node's epoch, so that a host learns of a new table.
        (in_flight.origin.head.epoch, session.known_epoch) = (self.config.epoch, self.config.epoch);
        if (head.epoch != self.config.epoch || !self.is_member) && !fault_point!(IgnoreEpoch) {
            return Err(Status::WrongEpoch);
        }
        if !session.rights.allow(head.op) && !fault_point!(IgnoreRights) {
            return Err(Status::Denied);
        }
        let namespace = session.namespace(head.namespace)?;
        // An erase is for every model, so it needs the identity that only such a token can register.
        let model = self.cache.dram.namespaces.model_tag(namespace);
        if (head.op == Op::Erase) != (model == ModelTag::OF_ERASE) {
            return Err(Status::Denied);
        }
        let tokens = self.cache.dram.namespaces.tokens(namespace);
        in_flight.model = (model, if head.flag { 0 } else { tokens });
        let makes_blocks = matches!(head.op, Op::Put | Op::Reserve);
        let identity = *self.cache.dram.namespaces.digest(namespace);
        let arguments = || hash_arguments(self.config.hash_seed, &identity, &head, items);

        if let Some(record) = session.dedup.check(&head, arguments)? {
            in_flight.recording = Recording::Repeat;
            for ((item, &status), n) in in_flight.items.iter_mut().zip(&record.statuses).zip(0..) {
                item.status = status;
                if status == Status::Ok && makes_blocks {
                    item.generation = record.first_generation + n;
                }
            }
            return Ok(());
        }

        let first_generation = self.config.generations.start;
        if makes_blocks && !items.is_empty() {
            let last = self.config.generations.clone().nth(items.len() - 1);
            self.config.generations.start = last
                .or(fault_point!(ReuseGenerations).then(|| first_generation - 6))
                .ok_or(Status::Exhausted)?
                + 1;
        }
        if head.is_mutation() {
            in_flight.recording = Recording::First;
            session.dedup.begin(head.id, arguments(), first_generation);
        }
        if items.len() > 1 {
            self.cache.dram.warm(namespace, items);
        }
        let budget = self.cache.memory_budget(makes_blocks);
        let mut operation = Operation {
            write_budget: budget,
            cache: &mut self.cache,
            chain: &mut session.chain,
            reservations: &mut self.reservations,
            moves: &mut self.moves,
            may_write: session.rights.write,
            origin: in_flight.origin,
            namespace,
            lapses_at,
            next_generation: self.config.generations.start,
            max_block: session.limits.max_block,
            reply_budget: if fault_point!(UnboundedReply) {
                u32::MAX
            } else {
                session.limits.max_payload
            },
            is_on_flash: false,
        };
        for ((item, pin), n) in in_flight.items.iter_mut().zip(&mut in_flight.pins).zip(0u16..) {
            let outcome = if item.key.shard(self.config.shards) == self.config.shard
                || head.op.is_for_every_shard(head.flag)
            {
                operation.apply(item, first_generation.saturating_add(n.into()))
            } else {
                Err(Status::WrongShard)
            };
            (item.status, *pin) = match outcome {
                Ok(pinned) => (Status::Ok, pinned),
                Err(status) => (status, None),
            };
            if std::mem::take(&mut operation.is_on_flash) {
                in_flight.on_flash.push(n);
            }
        }
        if head.op == Op::Prefetch {
            in_flight.metered = budget - operation.write_budget;
        }
        in_flight.awaits = (identity, self.cache.cold.invalidations());
        in_flight.erasure = self.cache.erasures_begun();
        if head.op == Op::Erase {
            let position = in_flight.origin.session_position;
            self.note_erase(position, items.len());
        }
        Ok(())
    }

    /// Makes the items' statuses final, and asks for the reply to be sent.
    pub(super) fn answer(&mut self, id: InFlightId) {
        self.count(id);
        let in_flight = &mut self.requests[id];
        let Origin { head, link, session_position, .. } = in_flight.origin;
        if in_flight.recording == Recording::First {
            self.sessions[session_position].dedup.finish(head.id, &in_flight.items);
        }
        in_flight.phase = Phase::Answered;
        self.actions.push_back((link.id, Action::Reply(id)));
    }

    pub(super) fn count(&mut self, id: InFlightId) {
        let in_flight = &self.requests[id];
        let counters = &mut self.counters[in_flight.origin.tenant];
        if in_flight.recording == Recording::Repeat {
            counters[Counter::ItemsRepeated] += in_flight.items.len() as u64;
        } else if !in_flight.origin.head.reorders() {
            counters.count_outcomes(in_flight.origin.head.op, &in_flight.items);
            counters.count_flash_hits(
                in_flight.origin.head.op,
                &in_flight.items,
                &in_flight.on_flash,
            );
            counters.models.count(in_flight.model, in_flight.origin.head.op, &in_flight.items);
            self.sample(id);
        }
    }

    /// A request uses each of its blocks once: it loads it, stores it, or has it already.
    fn sample(&mut self, id: InFlightId) {
        let InFlight { origin: Origin { head, session_position, .. }, items, .. } =
            &self.requests[id];
        let counts = head.op == Op::Put || (head.op == Op::Get && !head.flag);
        if let Some(sampler) = self.config.sampler.as_ref().filter(|_| counts || head.refreshes())
            && let Some(session) = self.sessions.get_mut(*session_position)
        {
            let used =
                items.iter().filter(|item| matches!(item.status, Status::Ok | Status::Exists));
            sampler.observe(used, counts, &mut session.trail);
        }
    }
}

/// Leaves out what rightly differs on a repeat: the ack watermark, the budget and the namespace's slot.
fn hash_arguments(seed: u64, identity: &[u8; 32], head: &RequestHead, items: &[Item]) -> u64 {
    let mut hasher = FixedState::with_seed(seed).build_hasher();
    (identity, head.op, head.reserve_ms, head.flag, items.len()).hash(&mut hasher);
    for item in items {
        (item.key, item.generation, item.length, item.depth, item.checksum).hash(&mut hasher);
    }
    hasher.finish()
}
