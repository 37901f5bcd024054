//! One node: a channel to each of its shards, and when to dial, to retry and to count it as out.

use std::collections::VecDeque;
use std::time::Duration;

use kvdock_proto::{RefusalCode, Resume, Welcome};

use super::call::{Call, CallId, Calls, Piece};
use super::connection::Connection;
use super::session::{Event, Part, Session};
use super::stream::Stream;
use super::table::Table;
use crate::Error;

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// Nodes take a new table at slightly different times, so one that is behind is asked again so long.
const TIME_TO_CATCH_UP: Duration = Duration::from_secs(1);
const DIAL_PAUSE: Duration = Duration::from_millis(20);

/// The way to one shard. Its session outlives its connections.
#[derive(Debug)]
struct Channel<S> {
    session: Session,
    connection: Option<Connection<S>>,
    /// The id and the deadline of a dial that is under way.
    dial: Option<(u64, Duration)>,
    /// Whether it replaces a connection that broke with work to do.
    is_retry: bool,
}

impl<S> Channel<S> {
    fn new() -> Self {
        Self { session: Session::default(), connection: None, dial: None, is_retry: false }
    }

    /// Until when it waits for its dial, or for the node's table.
    fn deadline(&self) -> Option<Duration> {
        let routes = self.connection.as_ref().and(self.session.routes_deadline());
        self.dial.map(|(_, deadline)| deadline).or(routes)
    }

    fn is_closed(&self) -> bool {
        self.connection.is_none() && self.dial.is_none()
    }
}

/// While a node is out, new calls do not wait for it. From `retry_at` on, a working connection to
/// `shard` ends that.
#[derive(Debug)]
struct Outage {
    error: Error,
    shard: usize,
    retry_at: Duration,
}

#[derive(Debug)]
pub(super) struct Node<S> {
    /// There is one until the node has said how many shards it has.
    channels: Vec<Channel<S>>,
    outage: Option<Outage>,
    /// Only answers reset it, since a slow node still shakes hands.
    backoff: Duration,
    /// Since when it has shown an earlier epoch than the table's.
    behind_since: Option<Duration>,
    /// Nothing is dialled before this.
    dials_from: Duration,
    /// Parts that it will not answer, each with the error if it has failed.
    pub returned: Vec<(Part, Option<Error>)>,
}

impl<S: Stream> Node<S> {
    pub fn new() -> Self {
        Self {
            channels: vec![Channel::new()],
            outage: None,
            backoff: FIRST_BACKOFF,
            behind_since: None,
            dials_from: Duration::ZERO,
            returned: Vec::new(),
        }
    }

    pub fn outage(&self) -> Option<&Error> {
        self.outage.as_ref().map(|outage| &outage.error)
    }

    pub fn is_connected(&self, shard: usize) -> bool {
        self.channels.get(shard).is_some_and(|channel| channel.connection.is_some())
    }

    pub fn is_dialing(&self, shard: usize, id: u64) -> bool {
        self.channels.get(shard).is_some_and(|channel| channel.dial.is_some_and(|own| own.0 == id))
    }

    #[inline]
    pub fn push_block<P>(&mut self, id: CallId, call: &mut Call<P>, block: usize) {
        let shards = u16::try_from(self.channels.len()).unwrap_or(u16::MAX);
        let shard = usize::from(call.items[block].key.shard(shards));
        self.channels[shard].session.push_block(id, call, block);
    }

    pub fn push_broadcast<P>(
        &mut self,
        id: CallId,
        call: &mut Call<P>,
        blocks: impl IntoIterator<Item = usize>,
    ) {
        for block in blocks {
            if call.ask.is_for_every_shard() {
                self.channels.iter_mut().for_each(|own| own.session.push_block(id, call, block));
            } else {
                self.push_block(id, call, block);
            }
        }
    }

    /// Queues all of a call's blocks. A call that has no operation goes to every shard.
    pub fn push_all<P>(&mut self, id: CallId, call: &mut Call<P>) {
        if call.ask.op().is_some() {
            return self.push_broadcast(id, call, 0..call.items.len());
        }
        for channel in &mut self.channels {
            channel.session.push(Part { call: id, blocks: VecDeque::new() });
            call.parts += 1;
        }
    }

    /// Drops a call's parts, and tells whether there were any.
    pub fn withdraw(&mut self, id: CallId, error: &Error, now: Duration) -> bool {
        let mut had_parts = false;
        for shard in 0..self.channels.len() {
            let channel = &mut self.channels[shard];
            let Some(was_sent) = channel.session.withdraw(id) else { continue };
            had_parts = true;
            channel.connection.take_if(|_| was_sent);
            // A call that only waited behind others on a working connection shows no outage.
            if *error == Error::TimedOut && channel.connection.is_none() {
                self.begin_outage(shard, Error::TimedOut, now);
            }
        }
        had_parts
    }

    /// Takes out the parts that must be routed again. Requests on a connection that stays open are
    /// left in flight. `closes` is told whether a connection has any.
    pub fn handle_new_table(
        &mut self,
        closes: impl Fn(bool) -> bool,
        now: Duration,
        parts: &mut Vec<Part>,
    ) {
        for channel in &mut self.channels {
            channel.connection.take_if(|_| closes(channel.session.has_requests()));
            if channel.connection.is_none() {
                parts.extend(channel.session.take_requests());
            }
            parts.extend(channel.session.take_queued());
            channel.is_retry = false;
        }
        (self.behind_since, self.dials_from) = (None, now);
        // What was wrong with the node may be what the new table mends.
        self.outage.iter_mut().for_each(|outage| outage.retry_at = now);
    }

    pub fn handle_time(&mut self, now: Duration) {
        let is_back = |outage: &mut Outage| {
            outage.retry_at <= now && self.channels[outage.shard].connection.is_some()
        };
        self.outage.take_if(is_back);
        for shard in 0..self.channels.len() {
            if self.channels[shard].deadline().is_some_and(|deadline| deadline <= now) {
                self.give_up(shard, Error::no_answer(), now);
            }
        }
    }

    pub fn next_deadline(&self, now: Duration) -> Option<Duration> {
        let needs_dial = self.channels.iter().any(|own| own.is_closed() && own.session.has_work());
        let retry = self.outage.as_ref().filter(|own| self.channels[own.shard].dial.is_none());
        let waits = self.channels.iter().filter_map(Channel::deadline);
        waits
            .chain(needs_dial.then_some(now.max(self.dials_from)))
            .chain(retry.map(|outage| outage.retry_at.max(self.dials_from)))
            .min()
    }

    /// A shard that needs a connection, and the session to ask for.
    pub fn start_dial(
        &mut self,
        id: u64,
        deadline: Duration,
        now: Duration,
    ) -> Option<(u16, Option<Resume>)> {
        let probe = self.outage.as_ref().filter(|own| own.retry_at <= now).map(|own| own.shard);
        let (shard, channel) = (0..).zip(&mut self.channels).find(|(shard, channel)| {
            let is_wanted = channel.session.has_work() || probe == Some(usize::from(*shard));
            channel.is_closed() && is_wanted && now >= self.dials_from
        })?;
        channel.dial = Some((id, deadline));
        Some((shard, channel.session.resume()))
    }

    pub fn handle_dialed(
        &mut self,
        shard: usize,
        dialed: Result<(S, Welcome), Error>,
        table: &Table,
        now: Duration,
    ) {
        let (stream, welcome) = match dialed {
            Ok((_, welcome)) if table.is_stale(welcome.epoch) => {
                return self.handle_behind(shard, now);
            }
            Ok(opened) => opened,
            Err(error) => return self.handle_break(shard, error, now),
        };
        let channel = &mut self.channels[shard];
        (channel.connection, channel.dial) = (Some(Connection::new(stream)), None);
        let lost = Error::Lost("its session could not be resumed".into());
        let failed = channel.session.handle_welcome(welcome);
        self.returned.extend(failed.into_iter().map(|part| (part, Some(lost.clone()))));
        self.behind_since = None;
        if self.channels.len() != usize::from(welcome.shards) {
            self.reshape(welcome.shards.into(), Some(shard));
        }
        if table.is_news(welcome.epoch) {
            self.channels[shard].session.ask_for_routes();
            // The table that it is about to give may not list this address.
            self.dials_from = now + DIAL_PAUSE;
        }
    }

    pub fn streams(&mut self) -> impl Iterator<Item = (usize, &mut S, bool)> {
        self.channels.iter_mut().enumerate().filter_map(|(shard, channel)| {
            let connection = channel.connection.as_mut().filter(|_| channel.session.has_work())?;
            let wants_write = connection.wants_write(&channel.session);
            Some((shard, &mut connection.stream, wants_write))
        })
    }

    /// The first shard from this one on that has a request to start.
    pub fn next_to_flush(&self, from: usize) -> Option<usize> {
        (from..self.channels.len()).find(|&shard| {
            let Channel { session, connection, .. } = &self.channels[shard];
            connection.as_ref().is_some_and(|own| !own.has_output() && own.wants_write(session))
        })
    }

    pub fn write<P: Piece>(
        &mut self,
        shard: usize,
        calls: &mut Calls<P>,
        epoch: u64,
        now: Duration,
    ) -> Result<(), Error> {
        match self.channels.get_mut(shard) {
            Some(Channel { session, connection: Some(own), .. }) => {
                own.write(session, calls, epoch, now)
            }
            _ => Ok(()),
        }
    }

    /// Gives what has come for the router to act on.
    pub fn read<P: Piece>(
        &mut self,
        shard: usize,
        calls: &mut Calls<P>,
        table: &Table,
        now: Duration,
    ) -> Option<Event> {
        let Channel { session, connection, .. } = self.channels.get_mut(shard)?;
        let (finished, had_work) = (calls.finished.len(), session.has_work());
        let event = connection.as_mut()?.read(session, calls);
        if calls.finished.len() > finished || (had_work && !session.has_work()) {
            self.backoff = FIRST_BACKOFF;
        }
        match event {
            Ok(Some(Event::Returned { part, node_epoch })) => {
                self.returned.push((part, None));
                match node_epoch {
                    Some(epoch) if table.is_news(epoch) => session.ask_for_routes(),
                    Some(epoch) if table.is_stale(epoch) => self.handle_behind(shard, now),
                    _ => {}
                }
            }
            Ok(event) => return event,
            Err(error) => self.handle_break(shard, error, now),
        }
        None
    }

    /// A connection that had been working gets a second try, as after a restart of the node.
    pub fn handle_break(&mut self, shard: usize, error: Error, now: Duration) {
        let channel = &mut self.channels[shard];
        let (connection, _) = (channel.connection.take(), channel.dial.take());
        let may_retry =
            connection.as_ref().is_some_and(|own| own.has_answered || !channel.is_retry);
        if error.is_refusal(RefusalCode::CredentialRetired) {
            channel.session.handle_retirement();
        }
        match error {
            _ if error.is_refusal(RefusalCode::NoSuchShard) && shard > 0 => self.reshape(1, None),
            Error::Lost(_) | Error::Tls(_) | Error::Refused(_) if may_retry => {
                channel.is_retry = channel.session.has_work();
            }
            _ => self.give_up(shard, error, now),
        }
    }

    pub fn say_goodbye(self) {
        let connections = self.channels.into_iter().filter_map(|channel| channel.connection);
        connections.for_each(Connection::say_goodbye);
    }

    /// A node with an older table than the host's is not used until it has caught up.
    fn handle_behind(&mut self, shard: usize, now: Duration) {
        if now < *self.behind_since.get_or_insert(now) + TIME_TO_CATCH_UP {
            (self.channels[shard].connection, self.channels[shard].dial) = (None, None);
            self.dials_from = now + DIAL_PAUSE;
        } else {
            self.give_up(shard, Error::Behind, now);
        }
    }

    /// Fails everything that waits for a shard, and counts the node as out.
    fn give_up(&mut self, shard: usize, error: Error, now: Duration) {
        let Channel { session, connection, dial, is_retry } = &mut self.channels[shard];
        (*connection, *dial, *is_retry) = (None, None, false);
        self.returned.extend(session.take_all().map(|part| (part, Some(error.clone()))));
        self.begin_outage(shard, error, now);
    }

    fn begin_outage(&mut self, shard: usize, error: Error, now: Duration) {
        // Failures that come together, as on every shard of a dead node, count once.
        if self.outage.as_ref().is_none_or(|outage| outage.retry_at <= now) {
            self.outage = Some(Outage { error, shard, retry_at: now + self.backoff });
            self.backoff = (self.backoff * 4).min(LONGEST_BACKOFF);
        }
    }

    /// The node has another number of shards than was thought, so it is new to every channel but
    /// the one that has just been welcomed.
    fn reshape(&mut self, shards: usize, welcomed: Option<usize>) {
        let new = std::iter::repeat_with(Channel::new).take(shards).collect();
        for (shard, mut channel) in
            std::mem::replace(&mut self.channels, new).into_iter().enumerate()
        {
            self.returned.extend(channel.session.take_all().map(|part| (part, None)));
            if welcomed == Some(shard) {
                self.channels[shard] = channel;
            }
        }
        self.outage.iter_mut().for_each(|outage| outage.shard = 0);
    }
}
