//! Sessions, their windows and their dedup records.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use kvdock_proto::{Hello, Item, RequestHead, Status, Welcome};

use super::{Asked, Peer, promise};
use crate::record::{Mark, Record};
use crate::{Map, Set};

/// The most that one reading of the node's clock may count for.
const LONGEST_STEP_MS: u64 = 1000;
/// These refuse a request as a whole, before it can have a record.
const UNRECORDED: [Status; 9] = [
    Status::Denied,
    Status::WrongEpoch,
    Status::UnknownNamespace,
    Status::WrongTenant,
    Status::TableFull,
    Status::OutsideWindow,
    Status::Conflict,
    Status::InProgress,
    Status::Exhausted,
];

#[derive(Debug)]
struct Outcome {
    arguments: u64,
    /// The order of the request that ran.
    order: u64,
    answers: Vec<(Status, u64)>,
}

#[derive(Debug)]
struct Session {
    hello: Hello,
    last_active: u64,
    /// The node's ack watermark is at least that of any request that ran, and at most the highest sent.
    least_ack_watermark: u64,
    highest_ack_watermark: u64,
    first_orders: Map<u64, u64>,
    outcomes: Map<u64, Outcome>,
    last_recorded: Option<u64>,
    has_ended: bool,
    era: u64,
}

#[derive(Debug)]
pub struct Sessions {
    sessions: Map<u64, Session>,
    ids: Set<u64>,
    /// Counts restarts, each of which ends every session.
    era: u64,
    resume_ms: u64,
    now: u64,
    reading: Option<u64>,
}

impl Sessions {
    pub fn new(resume_ms: u32) -> Self {
        let (sessions, ids) = Default::default();
        Self { sessions, ids, era: 0, resume_ms: resume_ms.into(), now: 0, reading: None }
    }

    pub fn read_clock(&mut self, reading: u64) {
        let previous = self.reading.replace(reading).unwrap_or(reading);
        self.now += reading.saturating_sub(previous).min(LONGEST_STEP_MS);
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn all_end(&mut self) {
        self.era += 1;
    }

    pub fn end(&mut self, session: u64) {
        self.sessions.entry(session).and_modify(|session| session.has_ended = true);
    }

    pub fn end_where(&mut self, is_meant: impl Fn(&Hello) -> bool) {
        self.sessions
            .values_mut()
            .for_each(|session| session.has_ended |= is_meant(&session.hello));
    }

    pub fn node_welcomes(
        &mut self,
        peer: &mut Peer,
        welcome: &Welcome,
        is_current: bool,
        record: &mut Record,
    ) {
        (peer.session, peer.limits) = (welcome.session, welcome.limits);
        let (hello, at) = (peer.hello, peer.admitted);
        let asked_for = hello.resume.and_then(|resume| self.sessions.get(&resume.session));
        let own = asked_for.filter(|old| {
            (old.hello.credential, old.hello.shard) == (hello.credential, hello.shard)
        });
        if welcome.resumed {
            record.mark(Mark::Resumed);
            let is_asked_for = hello.resume.is_some_and(|resume| resume.session == welcome.session);
            promise!(
                "tenant_scope",
                is_asked_for && own.is_some(),
                "another's session was resumed"
            );
            let is_of_this_era = !is_current || own.is_some_and(|old| old.era == self.era);
            return promise!(
                "monotonic_ids",
                is_of_this_era,
                "an earlier run's session was resumed"
            );
        }
        let must_live = own.is_some_and(|old| {
            let has_live_record =
                old.last_recorded.is_some_and(|id| id >= old.highest_ack_watermark);
            let is_recent = at.saturating_sub(old.last_active) < self.resume_ms;
            has_live_record && is_recent && is_current && old.era == self.era && !old.has_ended
        });
        promise!("replay_records_live", !must_live, "session {:?} lost its records", hello.resume);
        promise!(
            "monotonic_ids",
            self.ids.insert(welcome.session),
            "session id {} came again",
            welcome.session
        );
        let (first_orders, outcomes) = Default::default();
        let session = Session {
            hello,
            last_active: at,
            least_ack_watermark: 0,
            highest_ack_watermark: 0,
            first_orders,
            outcomes,
            last_recorded: None,
            has_ended: false,
            era: self.era,
        };
        self.sessions.insert(welcome.session, session);
    }

    /// The order of the first request with this id, and whether the id can be in the window.
    pub fn request_arrives(&mut self, peer: &Peer, head: &RequestHead, order: u64) -> (u64, bool) {
        let Some(session) = self.sessions.get_mut(&peer.session) else { return (order, true) };
        session.last_active = self.now;
        session.highest_ack_watermark = session.highest_ack_watermark.max(head.ack_watermark);
        let window = session.least_ack_watermark.max(head.ack_watermark)
            ..session.highest_ack_watermark + u64::from(peer.limits.window);
        (*session.first_orders.entry(head.id).or_insert(order), window.contains(&head.id))
    }

    /// Whether the reply repeats an earlier one.
    pub fn node_replies(
        &mut self,
        peer: &Peer,
        asked: &Asked,
        items: &[Item],
        record: &mut Record,
    ) -> bool {
        let Some(session) = self.sessions.get_mut(&peer.session) else { return false };
        let head = &asked.head;
        if items.iter().all(|item| UNRECORDED.contains(&item.status)) {
            return false;
        }
        promise!("replay_records_live", asked.is_in_window, "{head:?} ran outside the window");
        session.least_ack_watermark = session.least_ack_watermark.max(head.ack_watermark);
        let describe =
            |item: &Item| (item.key, item.generation, item.length, item.depth, item.checksum);
        let described: Vec<_> = asked.items.iter().map(describe).collect();
        let arguments = (asked.scope, head.op, head.reserve_ms, head.flag, described);
        let arguments = FixedState::default().hash_one(arguments);
        let answers: Vec<_> = items.iter().map(|item| (item.status, item.generation)).collect();
        match session.outcomes.get(&head.id) {
            // A read that came before the mutation with its id may be answered after it.
            Some(first) if head.is_mutation() || first.order < asked.order => {
                promise!(
                    "replay_records_live",
                    first.arguments == arguments,
                    "{head:?} is a conflict"
                );
                let is_same = |(first, again): (&(Status, u64), &(Status, u64))| {
                    first.0 == again.0 && (first.0 != Status::Ok || first.1 == again.1)
                };
                let has_first_outcome = first.answers.iter().zip(&answers).all(is_same);
                promise!("replay_records_live", has_first_outcome, "{first:?} became {answers:?}");
                record.mark(Mark::Replayed);
                true
            }
            _ => {
                if head.is_mutation() {
                    session
                        .outcomes
                        .insert(head.id, Outcome { arguments, order: asked.order, answers });
                    session.last_recorded = session.last_recorded.max(Some(head.id));
                }
                false
            }
        }
    }
}
