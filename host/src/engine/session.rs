//! The typed conversation with one shard: cuts calls into requests, and matches replies to them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kvdock_proto::{Item, KeySpace, Limits, Link, Message, NAMESPACE_SLOTS, Op, ReplyHead};
use kvdock_proto::{RequestHead, Resume, Routes, Status, Welcome};

use super::call::{Ask, Call, CallId, Calls, Piece};
use crate::{Error, Outcome, Stats};

/// A put is checksummed just before it is sent, so it should still be in the CPU's cache then.
const PUT_BYTES: u64 = 512 << 10;
/// A get pins its blocks and holds up later replies until all of it is sent.
const GET_BYTES: u64 = 4 << 20;
/// Where the node copies, a reply is verified while it copies the next.
const DIRECT_GET_BYTES: u64 = 512 << 10;
/// No third request is cut while so many blocks' bytes are unanswered. That is enough for the node
/// to read ahead, and little for a lookup to wait behind.
const BYTES_IN_FLIGHT: u64 = 16 << 20;

/// Some blocks of one call, in rising order.
#[derive(Debug)]
pub(super) struct Part {
    pub call: CallId,
    pub blocks: VecDeque<usize>,
}

#[derive(Debug)]
struct Request {
    id: u64,
    part: Part,
    is_mutation: bool,
    bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct Session {
    /// The latest terms. They outlive their connection, for the resume.
    terms: Option<Welcome>,
    /// Lookups go first, since a scheduler waits for them.
    lookups: VecDeque<Part>,
    queue: VecDeque<Part>,
    /// Unanswered, oldest first.
    requests: VecDeque<Request>,
    /// How many of those the present connection has been given.
    sent: usize,
    next_id: u64,
    /// What the present connection's namespace slots are bound to.
    slots: Vec<Arc<KeySpace>>,
    registrations: u16,
}

impl Session {
    pub fn push(&mut self, part: Part, op: Option<Op>) {
        if op == Some(Op::Lookup) { &mut self.lookups } else { &mut self.queue }.push_back(part);
    }

    pub fn has_work(&self) -> bool {
        self.parts().next().is_some()
    }

    pub fn epoch(&self) -> Option<u64> {
        self.terms.map(|terms| terms.epoch)
    }

    pub fn resume(&self) -> Option<Resume> {
        self.terms.map(|terms| Resume { incarnation: terms.incarnation, session: terms.session })
    }

    /// A new connection is ready. Unanswered requests are sent again where that is safe.
    pub fn handle_welcome<P>(&mut self, welcome: Welcome, calls: &mut Calls<P>) {
        let old = self.terms.replace(welcome);
        (self.sent, self.registrations) = (0, 0);
        self.slots.clear();
        if welcome.resumed && old.is_some_and(|old| old.limits == welcome.limits) {
            return;
        }
        // Without the replay records, a mutation that this very process has seen could run twice.
        let is_same_process = old.is_some_and(|old| old.incarnation == welcome.incarnation);
        while let Some(Request { part, is_mutation, .. }) = self.requests.pop_back() {
            if is_mutation && is_same_process {
                let error = Error::Lost("its session could not be resumed".into());
                calls.fail_part(part.call, &part.blocks, &error);
            } else {
                self.queue.push_front(part);
            }
        }
    }

    /// A node answers a write as it commits it, so none that is still unanswered has happened.
    pub fn handle_retirement(&mut self) {
        self.requests.iter_mut().for_each(|request| request.is_mutation = false);
    }

    /// Drops a call's parts. True if one was on the connection, which then cannot go on.
    pub fn withdraw(&mut self, call: CallId) -> bool {
        let was_sent = self.requests.iter().take(self.sent).any(|r| r.part.call == call);
        self.lookups.retain(|part| part.call != call);
        self.queue.retain(|part| part.call != call);
        self.requests.retain(|request| request.part.call != call);
        was_sent
    }

    pub fn has_part_of(&self, call: CallId) -> bool {
        self.parts().any(|part| part.call == call)
    }

    pub fn fail_all<P>(&mut self, error: &Error, calls: &mut Calls<P>) {
        self.parts().for_each(|part| calls.fail_part(part.call, &part.blocks, error));
        self.forget_parts();
    }

    pub fn forget_parts(&mut self) {
        self.lookups.clear();
        self.queue.clear();
        self.requests.clear();
        self.sent = 0;
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.requests.iter().map(|request| &request.part).chain(&self.lookups).chain(&self.queue)
    }

    pub fn can_send(&self) -> bool {
        let unanswered = self.requests.front().map_or(0, |oldest| self.next_id - oldest.id);
        let has_room = self.terms.is_some_and(|terms| unanswered < terms.limits.window.into());
        let in_flight = || self.requests.iter().map(|request| request.bytes).sum::<u64>();
        let takes_more = || self.requests.len() < 2 || in_flight() < BYTES_IN_FLIGHT;
        let has_next = !self.lookups.is_empty() || (!self.queue.is_empty() && takes_more());
        self.sent < self.requests.len() || (has_room && has_next)
    }

    /// The part of the request that is next to be sent, if one can be.
    pub fn next_part<P: Piece>(&mut self, calls: &mut Calls<P>, is_direct: bool) -> Option<&Part> {
        let get_bytes = if is_direct { DIRECT_GET_BYTES } else { GET_BYTES };
        while self.sent == self.requests.len() && self.can_send() {
            self.cut_request(self.terms?.limits, get_bytes, calls);
        }
        self.requests.get(self.sent).map(|request| &request.part)
    }

    /// Emits the request of [`Self::next_part`], after any registration that it needs.
    pub fn send<P>(&mut self, calls: &Calls<P>, now: Duration, mut emit: impl FnMut(&Message<'_>)) {
        let Some(terms) = self.terms else { return };
        let (ack_watermark, id) = (self.requests[0].id, self.requests[self.sent].id);
        let call = &calls[self.requests[self.sent].part.call];
        if let &Ask::Blocks { op, ref keys, lease_ms, flag } = &call.ask {
            let (epoch, namespace) = (terms.epoch, self.slot_for(keys, &mut emit));
            let budget = call.deadline.saturating_sub(now).as_millis() + 1;
            let budget_ms = budget.try_into().unwrap_or(u32::MAX);
            let head =
                RequestHead { id, ack_watermark, epoch, budget_ms, lease_ms, namespace, op, flag };
            let request = &mut self.requests[self.sent];
            request.is_mutation = head.is_mutation();
            let items: Vec<Item> = request.part.blocks.iter().map(|&b| call.items[b]).collect();
            emit(&Message::Request(head, &items));
        } else if matches!(call.ask, Ask::Routes) {
            emit(&Message::RoutesQuery { id });
        } else {
            emit(&Message::StatsQuery { id });
        }
        self.sent += 1;
    }

    /// Takes as much off the front of the queue as suits one request.
    fn cut_request<P: Piece>(&mut self, limits: Limits, get_bytes: u64, calls: &mut Calls<P>) {
        let queue = if self.lookups.is_empty() { &mut self.queue } else { &mut self.lookups };
        let Some(mut rest) = queue.pop_front() else { return };
        let (id, call) = (rest.call, &mut calls[rest.call]);
        let blocks = take_blocks(&mut rest.blocks, call, limits, get_bytes);
        if blocks.is_empty() && call.ask.op().is_some() {
            return calls.end_part(id);
        }
        if !rest.blocks.is_empty() {
            call.parts += 1;
            queue.push_front(rest);
        }
        let bytes = blocks.iter().map(|&block| u64::from(call.items[block].length)).sum();
        let part = Part { call: id, blocks };
        self.requests.push_back(Request { id: self.next_id, part, is_mutation: false, bytes });
        self.next_id += 1;
    }

    /// Messages stay in order, so a slot can be bound anew while requests that use it are out.
    fn slot_for(&mut self, keys: &Arc<KeySpace>, emit: &mut impl FnMut(&Message<'_>)) -> u16 {
        if let Some((slot, _)) = (0..).zip(&self.slots).find(|(_, bound)| Arc::ptr_eq(bound, keys))
        {
            return slot;
        }
        let slot = self.registrations % NAMESPACE_SLOTS;
        self.registrations = self.registrations.wrapping_add(1);
        match self.slots.get_mut(usize::from(slot)) {
            Some(bound) => *bound = keys.clone(),
            None => self.slots.push(keys.clone()),
        }
        emit(&Message::Register(slot, Box::new(keys.identity().clone())));
        keys.model_name().iter().for_each(|&name| emit(&Message::ModelName(slot, name.into())));
        slot
    }

    /// The part that the next reply must be for.
    pub fn awaited(&self) -> Option<&Part> {
        self.requests.front().filter(|_| self.sent > 0).map(|request| &request.part)
    }

    pub fn is_last_sent(&self, id: u64) -> bool {
        self.sent.checked_sub(1).is_some_and(|last| self.requests[last].id == id)
    }

    /// Accepts a reply only if it answers the oldest request in every respect.
    pub fn check_reply<P>(
        &self,
        head: &ReplyHead,
        items: &[Item],
        calls: &Calls<P>,
    ) -> Result<&Part, Error> {
        let (terms, part) = self.check_ids(head.session, head.id)?;
        let call = &calls[part.call];
        let pairs = || part.blocks.iter().map(|&block| &call.items[block]).zip(items);
        let is_other_generation = |(asked, got): (&Item, &Item)| {
            asked.generation != 0 && asked.generation != got.generation
        };
        let wrong = if (head.incarnation, head.epoch) != (terms.incarnation, terms.epoch) {
            "incarnation or epoch"
        } else if Some(head.op) != call.ask.op() {
            "operation"
        } else if items.len() != part.blocks.len() {
            "item count"
        } else if pairs().any(|(asked, got)| asked.key != got.key) {
            "key"
        } else if head.op != Op::Lookup && pairs().any(|(asked, got)| asked.length != got.length) {
            "length"
        } else if head.op == Op::Get && pairs().any(is_other_generation) {
            "generation"
        } else if head.op == Op::Get && items.iter().any(|got| got.status == Status::Exists) {
            "status"
        } else {
            return Ok(part);
        };
        Err(mismatch(wrong))
    }

    fn check_ids(&self, session: u64, id: u64) -> Result<(Welcome, &Part), Error> {
        match (self.terms, self.awaited()) {
            (Some(terms), _) if terms.session != session => Err(mismatch("session")),
            (Some(terms), Some(part)) if self.requests[0].id == id => Ok((terms, part)),
            _ => Err(mismatch("request id")),
        }
    }

    /// Gives the oldest request's blocks their outcomes, from a reply that has been checked.
    /// `is_intact` says whether the item at a position passed its checksum.
    pub fn settle<P>(
        &mut self,
        items: &[Item],
        is_intact: impl Fn(usize) -> bool,
        calls: &mut Calls<P>,
    ) {
        let Some(Request { part, .. }) = self.requests.pop_front() else { return };
        self.sent -= 1;
        let call = &mut calls[part.call];
        for (position, (&block, item)) in part.blocks.iter().zip(items).enumerate() {
            call.items[block] = *item;
            call.outcomes[block] = Some(match item.status {
                Status::Ok if is_intact(position) => Outcome::Done,
                Status::Ok => Outcome::Corrupt,
                Status::Absent => Outcome::Absent,
                Status::Exists => Outcome::Exists,
                status => Outcome::Refused(status),
            });
        }
        calls.end_part(part.call);
    }

    pub fn handle_routes<P>(
        &mut self,
        (session, id): (u64, u64),
        routes: Routes,
        calls: &mut Calls<P>,
    ) -> Result<(), Error> {
        let (terms, part) = self.check_ids(session, id)?;
        match &mut calls[part.call] {
            Call { ask: Ask::Routes, .. } if routes.epoch != terms.epoch => {
                return Err(mismatch("epoch"));
            }
            Call { ask: Ask::Routes, routes: found, .. } => *found = Some(routes),
            _ => return Err(mismatch("operation")),
        }
        self.settle(&[], |_| true, calls);
        Ok(())
    }

    pub fn handle_stats<P>(
        &mut self,
        (session, id): (u64, u64),
        counters: Vec<(String, u64)>,
        link: Link,
        calls: &mut Calls<P>,
    ) -> Result<(), Error> {
        let (terms, part) = self.check_ids(session, id)?;
        let Call { ask: Ask::Stats, stats, .. } = &mut calls[part.call] else {
            return Err(mismatch("operation"));
        };
        let (largest_block, counters) =
            (terms.limits.max_block as usize, counters.into_iter().collect());
        stats.add(Stats {
            shards: 1,
            largest_block,
            links: vec![link],
            counters,
            ..Stats::default()
        });
        self.settle(&[], |_| true, calls);
        Ok(())
    }
}

/// Takes one request's worth of `queued`. Blocks that no request can carry are refused here.
fn take_blocks<P: Piece>(
    queued: &mut VecDeque<usize>,
    call: &mut Call<P>,
    limits: Limits,
    get_bytes: u64,
) -> VecDeque<usize> {
    let op = call.ask.op();
    let most_bytes = match op {
        Some(Op::Put) => PUT_BYTES.min(limits.max_payload.into()),
        Some(Op::Get | Op::Recheck) => get_bytes.min(limits.max_payload.into()),
        _ => u64::MAX,
    };
    let most_items = queued.len().min(limits.max_items.into());
    let (mut taken, mut bytes) = (VecDeque::with_capacity(most_items), 0);
    while let Some(&block) = queued.front() {
        let length = call.items[block].length;
        if length > limits.max_block {
            call.outcomes[block] = Some(Outcome::Refused(Status::TooLarge));
        } else {
            bytes += u64::from(length);
            if taken.len() == most_items || (bytes > most_bytes && !taken.is_empty()) {
                break;
            }
            if op == Some(Op::Put) {
                call.items[block].checksum = call.checksum(block);
            }
            taken.push_back(block);
        }
        queued.pop_front();
    }
    taken
}

fn mismatch(what: &str) -> Error {
    Error::Protocol(format!("its {what} does not match the request"))
}
