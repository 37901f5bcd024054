//! The typed conversation with one shard: cuts calls into requests, and matches replies to them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kvdock_proto::fault_point;
use kvdock_proto::{Item, KeySpace, Limits, Link, Message, NAMESPACE_SLOTS, Op, ReplyHead};
use kvdock_proto::{MAX_ITEMS, RequestHead, Resume, Routes, Status, Welcome};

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
/// A node that freezes before it gives its table must leave calls time to try another.
const ROUTES_TIMEOUT: Duration = Duration::from_secs(2);

/// Some blocks of one call, in rising order.
#[derive(Debug)]
pub(super) struct Part {
    pub call: CallId,
    pub blocks: VecDeque<usize>,
}

/// What a session has learned that is not a block's outcome.
#[derive(Debug)]
pub(super) enum Event {
    /// Blocks that must be routed again. If the node has refused them for their epoch, it has shown
    /// its own.
    Returned {
        part: Part,
        node_epoch: Option<u64>,
    },
    Routes(Routes),
    /// The answer to a part of this call.
    Stats(CallId, Stats),
}

#[derive(Debug)]
struct Request {
    id: u64,
    /// That of the table that routed it.
    epoch: u64,
    part: Part,
    is_mutation: bool,
    bytes: u64,
}

/// No request is cut while the node's table is being fetched, since the node would refuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RoutesQuery {
    Due,
    Sent { id: u64, deadline: Duration },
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
    routes_query: Option<RoutesQuery>,
    /// What the present connection's namespace slots are bound to.
    slots: Vec<Arc<KeySpace>>,
    registrations: u16,
}

impl Session {
    /// The call must count the part.
    pub fn push(&mut self, part: Part) {
        self.queue.push_back(part);
    }

    #[inline]
    pub fn push_block<P>(&mut self, id: CallId, call: &mut Call<P>, block: usize) {
        let is_lookup = call.ask.op() == Some(Op::Lookup);
        let queue = if is_lookup { &mut self.lookups } else { &mut self.queue };
        match queue.back_mut() {
            Some(last) if last.call == id && last.blocks.back() < Some(&block) => {
                last.blocks.push_back(block);
            }
            _ => {
                let mut blocks = VecDeque::with_capacity(call.items.len().min(MAX_ITEMS.into()));
                blocks.push_back(block);
                queue.push_back(Part { call: id, blocks });
                call.parts += 1;
            }
        }
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty() || self.routes_query.is_some()
    }

    pub fn has_work(&self) -> bool {
        self.has_requests() || !self.lookups.is_empty() || !self.queue.is_empty()
    }

    pub fn resume(&self) -> Option<Resume> {
        self.terms.map(|terms| Resume { incarnation: terms.incarnation, session: terms.session })
    }

    /// A new connection is ready. Unanswered requests are sent again where that is safe, and the
    /// parts of the others are given back.
    pub fn handle_welcome(&mut self, welcome: Welcome) -> Vec<Part> {
        let (old, mut failed) = (self.terms.replace(welcome), Vec::new());
        (self.sent, self.registrations, self.routes_query) = (0, 0, None);
        self.slots.clear();
        if welcome.resumed && old.is_some_and(|old| old.limits == welcome.limits) {
            return failed;
        }
        // Without the node's records, a mutation that this very process has seen could run twice.
        let is_same_process = old.is_some_and(|old| old.incarnation == welcome.incarnation);
        while let Some(request) = self.requests.pop_back() {
            if request.is_mutation && is_same_process {
                failed.push(request.part);
            } else {
                self.queue.push_front(request.part);
            }
        }
        failed
    }

    /// A node answers a write as it commits it, so none that is still unanswered has happened.
    pub fn handle_retirement(&mut self) {
        self.requests.iter_mut().for_each(|request| request.is_mutation = false);
    }

    /// Drops a call's parts. `None` if it has none. True if the node has been sent one, since the
    /// connection then cannot go on.
    pub fn withdraw(&mut self, call: CallId) -> Option<bool> {
        let count = |own: &Self| own.requests.len() + own.lookups.len() + own.queue.len();
        let was_sent = self.requests.iter().take(self.sent).any(|own| own.part.call == call);
        let before = count(self);
        self.lookups.retain(|part| part.call != call);
        self.queue.retain(|part| part.call != call);
        self.requests.retain(|request| request.part.call != call);
        (count(self) < before).then_some(was_sent)
    }

    /// The connection must be closed, or new.
    pub fn take_requests(&mut self) -> Vec<Part> {
        (self.sent, self.routes_query) = (0, None);
        self.requests.drain(..).map(|request| request.part).collect()
    }

    /// The connection must be closed, or new.
    pub fn take_all(&mut self) -> impl Iterator<Item = Part> + use<> {
        self.take_requests().into_iter().chain(self.take_queued())
    }

    pub fn take_queued(&mut self) -> Vec<Part> {
        self.routes_query.take_if(|query| *query == RoutesQuery::Due);
        self.lookups.drain(..).chain(self.queue.drain(..)).collect()
    }

    pub fn ask_for_routes(&mut self) {
        self.routes_query.get_or_insert(RoutesQuery::Due);
    }

    /// The query to send now, if one is due and every request has been answered.
    pub fn routes_query(&mut self, now: Duration) -> Option<Message<'static>> {
        (self.routes_query == Some(RoutesQuery::Due) && self.requests.is_empty()).then(|| {
            let id = self.take_id();
            self.routes_query = Some(RoutesQuery::Sent { id, deadline: now + ROUTES_TIMEOUT });
            Message::TableQuery { id }
        })
    }

    pub fn routes_deadline(&self) -> Option<Duration> {
        let Some(RoutesQuery::Sent { deadline, .. }) = self.routes_query else { return None };
        Some(deadline)
    }

    pub fn can_send(&self) -> bool {
        let is_query_next = self.routes_query == Some(RoutesQuery::Due) && self.requests.is_empty();
        self.sent < self.requests.len() || is_query_next || self.can_cut()
    }

    fn can_cut(&self) -> bool {
        let unanswered = self.requests.front().map_or(0, |oldest| self.next_id - oldest.id);
        let has_room = self.terms.is_some_and(|terms| {
            unanswered < terms.limits.window.into() || fault_point!(IgnoreWindow)
        });
        let in_flight = || self.requests.iter().map(|request| request.bytes).sum::<u64>();
        let takes_more = || self.requests.len() < 2 || in_flight() < BYTES_IN_FLIGHT;
        let has_next = !self.lookups.is_empty() || (!self.queue.is_empty() && takes_more());
        has_room && has_next && self.routes_query.is_none()
    }

    /// The part of the request that is next to be sent, if one can be.
    pub fn next_part<P: Piece>(
        &mut self,
        calls: &mut Calls<P>,
        epoch: u64,
        is_direct: bool,
    ) -> Option<&Part> {
        let get_bytes = if is_direct { DIRECT_GET_BYTES } else { GET_BYTES };
        while self.sent == self.requests.len() && self.can_cut() {
            self.cut_request(self.terms?.limits, get_bytes, epoch, calls);
        }
        self.requests.get(self.sent).map(|request| &request.part)
    }

    /// Emits the request of [`Self::next_part`], after any registration that it needs.
    pub fn send<P>(&mut self, calls: &Calls<P>, now: Duration, mut emit: impl FnMut(&Message<'_>)) {
        let Request { id, epoch, .. } = self.requests[self.sent];
        let ack_watermark = self.requests[0].id;
        let call = &calls[self.requests[self.sent].part.call];
        if let &Ask::Blocks { op, ref keys, reserve_ms, flag } = &call.ask {
            let namespace = self.slot_for(keys, &mut emit);
            let budget = call.deadline.saturating_sub(now).as_millis() + 1;
            let budget_ms = budget.try_into().unwrap_or(u32::MAX);
            let head = RequestHead {
                id,
                ack_watermark,
                epoch,
                budget_ms,
                reserve_ms,
                namespace,
                op,
                flag,
            };
            let request = &mut self.requests[self.sent];
            request.is_mutation = head.is_mutation();
            let items: Vec<Item> = request.part.blocks.iter().map(|&b| call.items[b]).collect();
            emit(&Message::Request(head, &items));
        } else {
            emit(&Message::StatsQuery { id });
        }
        self.sent += 1;
    }

    /// Takes as much off the front of the queue as suits one request.
    fn cut_request<P: Piece>(
        &mut self,
        limits: Limits,
        get_bytes: u64,
        epoch: u64,
        calls: &mut Calls<P>,
    ) {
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
        let (part, id) = (Part { call: id, blocks }, self.take_id());
        self.requests.push_back(Request { id, epoch, part, is_mutation: false, bytes });
    }

    fn take_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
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
        let is_of_its_epoch = head.epoch == self.requests[0].epoch
            || items.iter().all(|got| got.status == Status::WrongEpoch);
        let wrong = if head.incarnation != terms.incarnation || !is_of_its_epoch {
            "incarnation or epoch"
        } else if Some(head.op) != call.ask.op() {
            "operation"
        } else if items.len() != part.blocks.len() {
            "item count"
        } else if pairs().any(|(asked, got)| asked.key != got.key && !fault_point!(IgnoreKey)) {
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
            (Some(terms), _) if terms.session != session && !fault_point!(IgnoreSession) => {
                Err(mismatch("session"))
            }
            (Some(terms), Some(part))
                if self.requests[0].id == id || fault_point!(IgnoreRequestId) =>
            {
                Ok((terms, part))
            }
            _ => Err(mismatch("request id")),
        }
    }

    /// Gives the oldest request's blocks their outcomes, from a reply that has been checked.
    /// `is_intact` says whether the item at a position passed its checksum.
    pub fn settle<P>(
        &mut self,
        head: &ReplyHead,
        items: &[Item],
        is_intact: impl Fn(usize) -> bool,
        calls: &mut Calls<P>,
    ) -> Option<Event> {
        let Request { part, epoch, .. } = self.pop_request()?;
        if head.epoch != epoch {
            return Some(Event::Returned { part, node_epoch: Some(head.epoch) });
        }
        let (call, mut again) = (&mut calls[part.call], VecDeque::new());
        for (position, (&block, item)) in part.blocks.iter().zip(items).enumerate() {
            let outcome = match item.status {
                Status::Ok if call.is_verified_later() => Outcome::Unverified,
                Status::Ok if is_intact(position) || fault_point!(SkipChecksum) => Outcome::Done,
                Status::Ok => Outcome::Corrupt,
                Status::Absent => Outcome::Absent,
                Status::Exists => Outcome::Exists,
                // A change of table has stopped this write.
                Status::Aborted if head.op == Op::Put => {
                    again.push_back(block);
                    continue;
                }
                status => Outcome::Refused(status),
            };
            call.settle(block, item, outcome);
        }
        if !again.is_empty() {
            return Some(Event::Returned {
                part: Part { blocks: again, ..part },
                node_epoch: None,
            });
        }
        calls.end_part(part.call);
        None
    }

    /// Accepts a table only if it was asked for.
    pub fn handle_table(&mut self, (session, id): (u64, u64)) -> Result<(), Error> {
        let is_own = self.terms.is_some_and(|terms| terms.session == session);
        let is_asked =
            |query: &mut _| matches!(*query, RoutesQuery::Sent { id: own, .. } if own == id);
        let query = self.routes_query.take_if(|query| is_own && is_asked(query));
        query.map(drop).ok_or_else(|| mismatch("request id"))
    }

    /// A node lists its nodes in place of stats that an older table has routed. That is not all of
    /// its table, so the table is asked for.
    pub fn handle_routes<P>(&mut self, ids: (u64, u64), calls: &Calls<P>) -> Result<(), Error> {
        let (_, part) = self.take_stats_query(ids, calls)?;
        self.queue.push_front(part);
        self.ask_for_routes();
        Ok(())
    }

    pub fn handle_stats<P>(
        &mut self,
        ids: (u64, u64),
        counters: Vec<(String, u64)>,
        link: Link,
        calls: &Calls<P>,
    ) -> Result<Event, Error> {
        let (terms, part) = self.take_stats_query(ids, calls)?;
        let stats = Stats {
            shards: 1,
            largest_block: terms.limits.max_block as usize,
            links: vec![link],
            counters: counters.into_iter().collect(),
            ..Stats::default()
        };
        Ok(Event::Stats(part.call, stats))
    }

    fn take_stats_query<P>(
        &mut self,
        (session, id): (u64, u64),
        calls: &Calls<P>,
    ) -> Result<(Welcome, Part), Error> {
        let (terms, part) = self.check_ids(session, id)?;
        let request = calls[part.call].ask.op().is_none().then(|| self.pop_request()).flatten();
        Ok((terms, request.ok_or_else(|| mismatch("operation"))?.part))
    }

    fn pop_request(&mut self) -> Option<Request> {
        self.sent = self.sent.checked_sub(1)?;
        self.requests.pop_front()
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
