//! The shim's logic, with no sockets, clock or threads, so that a simulator can drive it.
//!
//! This is not part of the crate's stable interface. After any event a driver calls
//! [`Engine::flush`], then polls for dials and for finished calls.

#![allow(missing_docs)]

mod call;
mod connection;
mod payload;
mod router;
mod session;
mod split;

use std::collections::VecDeque;
use std::time::Duration;

use kvdock_proto::{Op, RefusalCode, Resume, Token, Welcome};

use self::call::Calls;
pub use self::call::{Ask, Call, CallId, Piece};
use self::connection::Connection;
pub use self::connection::Stream;
pub use self::router::{NodeId, Router};
use self::session::{Part, Session};
use crate::{Error, Outcome, Stats};

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// Nodes take a new table at slightly different times, so one that is behind is asked again so long.
const TIME_TO_CATCH_UP: Duration = Duration::from_secs(1);
const RECHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// The way to one shard.
#[derive(Debug)]
struct Link<S> {
    session: Session,
    connection: Option<Connection<S>>,
    /// Set from the dial to the welcome.
    connect_by: Option<Duration>,
    /// Whether it replaces a connection that broke with work to do.
    is_retry: bool,
}

impl<S> Default for Link<S> {
    fn default() -> Self {
        Self { session: Session::default(), connection: None, connect_by: None, is_retry: false }
    }
}

impl<S> Link<S> {
    fn is_closed(&self) -> bool {
        self.connection.is_none() && self.connect_by.is_none()
    }

    fn is_ready(&self) -> bool {
        self.connection.is_some() && self.connect_by.is_none()
    }

    fn close(&mut self) {
        (self.connection, self.connect_by) = (None, None);
    }
}

/// While the node is out, new calls fail at once. From `retry_at` on, a working connection to
/// `shard` ends that.
#[derive(Debug)]
struct Outage {
    error: Error,
    shard: usize,
    retry_at: Duration,
}

/// Calls on one node, over one stream `S` to each shard. `P` is a piece of a block's memory.
#[derive(Debug)]
pub struct Engine<S, P> {
    token: Token,
    connect_timeout: Duration,
    /// One until the node has said how many shards it has.
    links: Vec<Link<S>>,
    calls: Calls<P>,
    outage: Option<Outage>,
    /// Only a call that succeeds resets it, since a slow node still shakes hands.
    backoff: Duration,
    now: Duration,
    /// No call's deadline is before this.
    earliest: Duration,
    /// That of the table that its calls are routed by. With none, any will do.
    epoch: Option<u64>,
    /// While its router has no table, a node below this is still behind.
    least_epoch: u64,
    /// A shard that has shown a later one.
    ahead: Option<usize>,
    /// Since when the node has shown an earlier one.
    behind_since: Option<Duration>,
    /// Nothing is dialled before this.
    dials_from: Duration,
}

impl<S: Stream, P: Piece> Engine<S, P> {
    pub fn new(token: Token, connect_timeout: Duration) -> Self {
        let (links, calls, now) = (vec![Link::default()], Calls::new(), Duration::ZERO);
        let (outage, backoff, earliest) = (None, FIRST_BACKOFF, Duration::MAX);
        Self {
            token,
            connect_timeout,
            links,
            calls,
            outage,
            backoff,
            now,
            earliest,
            epoch: None,
            least_epoch: 0,
            ahead: None,
            behind_since: None,
            dials_from: now,
        }
    }

    /// From now on it sends requests only under this epoch. Calls that were routed by another
    /// table finish, with their unanswered blocks unsettled, as do those that meet a later epoch.
    pub fn set_epoch(&mut self, epoch: u64) {
        (self.epoch, self.ahead, self.behind_since) = (Some(epoch), None, None);
        self.hand_back(|_| true);
        for link in &mut self.links {
            link.is_retry = false;
            if link.is_ready() && link.session.epoch() != Some(epoch) {
                link.close();
            }
        }
        // What was wrong with the node may be what the new table mends.
        self.outage.iter_mut().for_each(|outage| outage.retry_at = self.now);
    }

    pub fn submit(&mut self, call: Call<P>) -> CallId {
        self.earliest = self.earliest.min(call.deadline);
        let id = self.calls.insert(call);
        match &self.outage {
            Some(outage) => self.abort(id, outage.error.clone()),
            None if self.calls[id].deadline <= self.now => self.abort(id, Error::TimedOut),
            None if self.ahead.is_some() && !matches!(self.calls[id].ask, Ask::Routes) => {
                self.abort(id, Error::Refused(RefusalCode::EpochEnded.into()));
            }
            None => self.route(id),
        }
        id
    }

    /// Finishes a call now. Other calls' requests on a connection that it was using are resent.
    pub fn cancel(&mut self, id: CallId) {
        if self.calls.live.contains_key(&id) {
            self.abort(id, Error::Cancelled);
        }
    }

    /// A finished call. Nothing will touch its pieces again.
    pub fn poll_finished(&mut self) -> Option<(CallId, Call<P>)> {
        let (id, call) = self.calls.finished.pop_front()?;
        if call.error.is_none() {
            self.backoff = FIRST_BACKOFF;
        }
        self.report_corrupt_blocks(&call);
        Some((id, call))
    }

    /// Whether new calls fail at once.
    pub fn is_out(&self) -> bool {
        self.outage.is_some()
    }

    /// Whether the node has no room for this engine's connections, though it may serve others.
    pub fn is_shut_out(&self) -> bool {
        let error = self.outage.as_ref().map(|outage| &outage.error);
        error.is_some_and(|error| {
            error.is_refusal(RefusalCode::Overloaded) || error.is_refusal(RefusalCode::OverLimit)
        })
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.live.is_empty()
    }

    /// When [`Self::handle_time`] is next due. `None` if nothing is going on.
    pub fn next_deadline(&self) -> Option<Duration> {
        let needs_dial = self.links.iter().any(|link| link.is_closed() && link.session.has_work());
        let retry = self.outage.as_ref().filter(|o| self.links[o.shard].connect_by.is_none());
        let connecting = self.links.iter().filter_map(|link| link.connect_by);
        connecting
            .chain(needs_dial.then_some(self.now.max(self.dials_from)))
            .chain(retry.map(|outage| outage.retry_at.max(self.dials_from)))
            .chain(self.has_calls().then_some(self.earliest))
            .min()
    }

    pub fn handle_time(&mut self, now: Duration) {
        self.now = now;
        self.outage.take_if(|outage| outage.retry_at <= now && self.links[outage.shard].is_ready());
        for shard in 0..self.links.len() {
            if self.links[shard].connect_by.is_some_and(|deadline| deadline <= now) {
                self.give_up(
                    shard,
                    Error::Unreachable("the node did not answer a connection".into()),
                );
            }
        }
        if self.earliest <= now {
            let deadlines = || self.calls.live.iter().map(|(&id, call)| (id, call.deadline));
            let late: Vec<_> = deadlines().filter(|&(_, deadline)| deadline <= now).collect();
            let later =
                deadlines().map(|(_, deadline)| deadline).filter(|&deadline| deadline > now);
            self.earliest = later.min().unwrap_or(Duration::MAX);
            late.into_iter().for_each(|(id, _)| self.time_out(id));
        }
    }

    /// A shard that needs a stream. Answer with [`Self::handle_dialed`].
    pub fn poll_dial(&mut self) -> Option<u16> {
        if self.now < self.dials_from {
            return None;
        }
        let probe = self.outage.as_ref().filter(|o| o.retry_at <= self.now).map(|o| o.shard);
        let (shard, link) = (0..).zip(&mut self.links).find(|(shard, link)| {
            link.is_closed() && (link.session.has_work() || probe == Some(usize::from(*shard)))
        })?;
        link.connect_by = Some(self.now.saturating_add(self.connect_timeout));
        Some(shard)
    }

    /// The session that a new connection to the shard should ask for.
    pub fn resume(&self, shard: u16) -> Option<Resume> {
        self.links.get(usize::from(shard))?.session.resume()
    }

    /// For the handshakes that follow.
    pub fn set_token(&mut self, token: Token) {
        self.token = token;
    }

    /// Takes a new stream with a random nonce for its handshake, or the reason that there is none.
    pub fn handle_dialed(&mut self, shard: u16, dialed: Result<(S, [u8; 32]), Error>) {
        let token = self.token.clone();
        let Some(link) = self.dialing(shard) else { return };
        match dialed {
            Ok((stream, nonce)) => {
                link.connection = Some(Connection::new(stream, token, shard, &link.session, nonce));
            }
            Err(error) => self.handle_break(shard.into(), error),
        }
    }

    /// Takes a new stream whose handshake, in which `resume` was asked for, is over.
    pub fn handle_opened(
        &mut self,
        shard: u16,
        resume: Option<Resume>,
        stream: S,
        welcome: Welcome,
    ) {
        // A dial that was given up on may answer for a session that is no longer this one.
        if let Some(link) = self.dialing(shard).filter(|link| link.session.resume() == resume) {
            link.connection = Some(Connection::open(stream));
            self.handle_welcome(shard.into(), welcome);
        }
    }

    /// Each stream to watch for reading, with its shard and whether to watch for writing too.
    pub fn streams(&self) -> impl Iterator<Item = (u16, &S, bool)> {
        (0..).zip(&self.links).filter_map(|(shard, link)| {
            let connection = link.connection.as_ref()?;
            Some((shard, &connection.stream, connection.wants_write(&link.session)))
        })
    }

    pub fn streams_mut(&mut self) -> impl Iterator<Item = (u16, &mut S, bool)> {
        (0..).zip(&mut self.links).filter_map(|(shard, link)| {
            let connection = link.connection.as_mut()?;
            let wants_write = connection.wants_write(&link.session);
            Some((shard, &mut connection.stream, wants_write))
        })
    }

    /// Starts new requests on each stream that is not known to be full.
    pub fn flush(&mut self) {
        for shard in 0..self.links.len() {
            let connection = self.links.get(shard).and_then(|link| link.connection.as_ref());
            if connection.is_some_and(|connection| !connection.has_output()) {
                self.write(shard);
            }
        }
    }

    pub fn handle_writable(&mut self, shard: u16) {
        self.write(shard.into());
    }

    pub fn handle_readable(&mut self, shard: u16) {
        if let Err(error) = self.read(shard.into()) {
            self.handle_break(shard.into(), error);
        }
    }

    /// Ends the sessions, so that the node need not keep them for a resume.
    pub fn close(self) {
        self.links.into_iter().filter_map(|link| link.connection).for_each(Connection::say_goodbye);
    }

    fn dialing(&mut self, shard: u16) -> Option<&mut Link<S>> {
        let link = self.links.get_mut(usize::from(shard));
        link.filter(|link| link.connection.is_none() && link.connect_by.is_some())
    }

    fn write(&mut self, shard: usize) {
        let Some(Link { session, connection: Some(connection), .. }) = self.links.get_mut(shard)
        else {
            return;
        };
        if let Err(error) = connection.write(session, &mut self.calls, self.now) {
            // The node may have said why before it closed.
            let error = connection.read(session, &mut self.calls).err().unwrap_or(error);
            self.handle_break(shard, error);
        }
    }

    fn read(&mut self, shard: usize) -> Result<(), Error> {
        if let Some(Link { session, connection: Some(connection), .. }) = self.links.get_mut(shard)
            && let Some(welcome) = connection.read(session, &mut self.calls)?
        {
            self.handle_welcome(shard, welcome);
        }
        Ok(())
    }

    fn handle_welcome(&mut self, shard: usize, welcome: Welcome) {
        match self.epoch {
            Some(epoch) if welcome.epoch < epoch.max(self.least_epoch) => {
                return self.handle_behind(shard);
            }
            Some(epoch) if welcome.epoch > epoch => {
                self.ahead = Some(shard);
                self.hand_back(|ask| !matches!(ask, Ask::Routes));
            }
            _ => _ = self.ahead.take_if(|ahead| *ahead == shard),
        }
        (self.links[shard].connect_by, self.behind_since) = (None, None);
        self.links[shard].session.handle_welcome(welcome, &mut self.calls);
        if self.links.len() != usize::from(welcome.shards) {
            self.reshape(welcome.shards.into(), Some(shard));
        }
    }

    /// Such a node is not used, since it may have missed its own removal, or a purge.
    fn handle_behind(&mut self, shard: usize) {
        if self.now < *self.behind_since.get_or_insert(self.now) + TIME_TO_CATCH_UP {
            self.links[shard].close();
            self.dials_from = self.now + 2 * FIRST_BACKOFF;
        } else {
            self.give_up(shard, Error::Behind);
        }
    }

    fn hand_back(&mut self, is_meant: impl Fn(&Ask) -> bool) {
        let meant = self.calls.live.iter().filter(|(_, call)| is_meant(&call.ask));
        for id in meant.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.abort(id, Error::Refused(RefusalCode::EpochEnded.into()));
        }
    }

    /// A connection that had been working gets a second try, as after a restart of the node.
    fn handle_break(&mut self, shard: usize, error: Error) {
        let link = &mut self.links[shard];
        let has_answered = link.connection.as_ref().is_some_and(|c| c.has_answered);
        let was_ready = link.connect_by.is_none();
        link.close();
        if error.is_refusal(RefusalCode::CredentialRetired) {
            link.session.handle_retirement();
        }
        match error {
            Error::Refused(refusal) if refusal.code == RefusalCode::NoSuchShard && shard > 0 => {
                self.reshape(1, None);
            }
            // Never an outage's error, since a router answers that by sending the call again.
            Error::Refused(refusal) if refusal.code == RefusalCode::EpochEnded => {
                // A probe must still back off.
                if self.outage.is_some() && !was_ready && !link.session.has_work() {
                    self.give_up(shard, Error::Unreachable("the node is changing routes".into()));
                }
            }
            Error::Lost(_) | Error::Refused(_) if was_ready && (has_answered || !link.is_retry) => {
                link.is_retry = link.session.has_work();
            }
            _ => self.give_up(shard, error),
        }
    }

    /// Fails everything that waits for a shard, and counts the node as out.
    fn give_up(&mut self, shard: usize, error: Error) {
        let link = &mut self.links[shard];
        link.close();
        link.is_retry = false;
        link.session.fail_all(&error, &mut self.calls);
        self.begin_outage(shard, error);
    }

    fn begin_outage(&mut self, shard: usize, error: Error) {
        // Failures that come together, as on every shard of a dead node, count once.
        if self.outage.as_ref().is_none_or(|outage| outage.retry_at <= self.now) {
            self.outage = Some(Outage { error, shard, retry_at: self.now + self.backoff });
            self.backoff = (self.backoff * 4).min(LONGEST_BACKOFF);
        }
    }

    /// The node is out unless the call only waited behind others on working connections.
    fn time_out(&mut self, id: CallId) {
        let waited_for = |&shard: &usize| self.links[shard].session.has_part_of(id);
        let waited_for: Vec<usize> = (0..self.links.len()).filter(waited_for).collect();
        self.abort(id, Error::TimedOut);
        if let Some(shard) = waited_for.into_iter().find(|&shard| !self.links[shard].is_ready()) {
            self.begin_outage(shard, Error::TimedOut);
        }
    }

    /// Finishes a call at once. Closing its connections is what stops its bytes from moving.
    fn abort(&mut self, id: CallId, error: Error) {
        for link in &mut self.links {
            if link.session.withdraw(id) && link.connect_by.is_none() {
                link.close();
            }
        }
        self.calls[id].error.get_or_insert(error);
        self.calls.finish(id);
    }

    /// Queues the call's unsettled blocks on their shards.
    fn route(&mut self, id: CallId) {
        let (call, count) = (&mut self.calls[id], self.links.len());
        let shards = u16::try_from(count).unwrap_or(u16::MAX);
        let room = (2 * call.items.len() / count).min(call.items.len());
        let mut by_shard: Vec<_> = (0..count).map(|_| VecDeque::with_capacity(room)).collect();
        for (block, item) in call.items.iter().enumerate() {
            if call.outcomes[block].is_none() {
                by_shard[usize::from(item.key.shard(shards))].push_back(block);
            }
        }
        (call.parts, call.stats) = (0, Stats::default());
        let asked_for_routes = self.ahead.filter(|&shard| shard < count).unwrap_or(0);
        for (shard, (link, blocks)) in self.links.iter_mut().zip(by_shard).enumerate() {
            let is_asked = match call.ask {
                Ask::Blocks { .. } => !blocks.is_empty(),
                Ask::Stats => true,
                Ask::Routes => shard == asked_for_routes,
            };
            if is_asked {
                link.session.push(Part { call: id, blocks }, call.ask.op());
                call.parts += 1;
            }
        }
        if call.parts == 0 {
            self.calls.finish(id);
        }
    }

    /// The node has another number of shards than was thought, so it is new to every link but
    /// the one that has just been welcomed.
    fn reshape(&mut self, shards: usize, welcomed: Option<usize>) {
        let kept = welcomed.map(|shard| (shard, std::mem::take(&mut self.links[shard])));
        self.links = std::iter::repeat_with(Link::default).take(shards).collect();
        if let Some((shard, mut link)) = kept {
            link.session.forget_parts();
            self.links[shard] = link;
        }
        if let Some(outage) = &mut self.outage {
            outage.shard = 0;
        }
        let ids: Vec<CallId> = self.calls.live.keys().copied().collect();
        ids.into_iter().for_each(|id| self.route(id));
    }

    /// Has the node verify its own copies of blocks that failed their checksum here.
    fn report_corrupt_blocks(&mut self, call: &Call<P>) {
        let is_corrupt = |outcome: &Option<Outcome>| *outcome == Some(Outcome::Corrupt);
        if let (Ask::Blocks { keys, .. }, true) = (&call.ask, call.outcomes.iter().any(is_corrupt))
        {
            let ask = Ask::blocks(Op::Recheck, keys.clone());
            let mut recheck = Call::new(ask, self.now + RECHECK_TIMEOUT);
            for (item, _) in call.items.iter().zip(&call.outcomes).filter(|(_, o)| is_corrupt(o)) {
                recheck.push_item(*item);
            }
            self.submit(recheck);
        }
    }
}
