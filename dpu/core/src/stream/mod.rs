//! A shard behind byte streams such as TCP: framing, flow control and stall detection, with no I/O.
//!
//! For each connection the driver asks what it [wants](StreamServer::want), moves bytes for its
//! [segments](StreamServer::segments), and reports how many moved. Between those two calls the
//! segments stay valid and untouched, whatever else happens.
//!
//! On a [node-initiated](LinkMode::NodeInitiated) link the stream has only frames, and the driver
//! copies each payload [stretch](StreamServer::next_stretch) by stretch.

mod connection;
mod direct;
mod handover;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::{ControlFlow, Range};

use kvdock_proto::handshake::Authenticated;
use kvdock_proto::{FrameError, Header, Item, MAX_ITEMS, Message, Op};
use kvdock_proto::{Refusal, RefusalCode};
use slab::Slab;

use self::connection::{Connection, Pause, Payload};
pub use self::direct::Stretch;
use self::direct::{Copying, Direct};
use crate::{
    Action, Cursor, LinkId, LinkMode, Memory, Rejected, Shard, ShardConfig, TenantId, TransferEnd,
};

/// What a connection needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    Read,
    Write,
    /// Copy each stretch, then call [`StreamServer::handle_copied`].
    Copy,
    /// Nothing, until [`StreamServer::poll_woken`] names it.
    Wait,
    /// Stop any I/O on it, wait until that has stopped, and call [`StreamServer::close`].
    Close,
}

/// Memory to read into or write from.
#[derive(Debug)]
pub enum Segment<'a> {
    Frame(&'a mut [u8]),
    Arena(Range<u64>),
    /// So many bytes to read and drop.
    Discard(usize),
}

/// How a connection ended.
#[derive(Debug)]
pub struct Closed {
    /// Why the node ended it, if the node did.
    pub refusal: Option<Refusal>,
    /// Whether the outgoing stream is between frames, so that the refusal can still be sent.
    pub can_tell_host: bool,
}

/// A shard and its connections.
#[derive(Debug)]
pub struct StreamServer {
    shard: Shard,
    connections: Slab<Connection>,
    max_connections: usize,
    stall_ms: u64,
    next_stall_check: u64,
    /// Set while each connection is to close once its request is answered.
    closing_for: Option<RefusalCode>,
    handover_ends: u64,
    woken: VecDeque<LinkId>,
    held_back: Vec<LinkId>,
    /// Held back by their tenants' limits: until when, in which order, and the link.
    throttled: BinaryHeap<Reverse<(u64, u64, usize)>>,
    throttlings: u64,
    items: Vec<Item>,
}

impl StreamServer {
    /// Takes as many connections as the shard has exchanges. One that is in the middle of a
    /// message and moves nothing for `stall_ms` is closed.
    pub fn new(config: ShardConfig, stall_ms: u64) -> Self {
        Self {
            max_connections: config.max_exchanges,
            woken: VecDeque::with_capacity(config.max_exchanges),
            held_back: Vec::new(),
            shard: Shard::new(config),
            connections: Slab::new(),
            stall_ms,
            next_stall_check: 0,
            closing_for: None,
            handover_ends: 0,
            throttled: BinaryHeap::new(),
            throttlings: 0,
            items: Vec::with_capacity(MAX_ITEMS.into()),
        }
    }

    /// Adds a connection whose host has proved its credential. Ids are small and are reused.
    pub fn admit(&mut self, host: Authenticated, mode: LinkMode) -> Result<LinkId, Refusal> {
        if let Some(cause) = self.closing_for {
            return Err(cause.into());
        }
        if self.connections.len() >= self.max_connections {
            let detail = "raise its max_connections".into();
            return Err(Refusal { code: RefusalCode::Overloaded, detail });
        }
        let link = LinkId(self.connections.vacant_key());
        let (session, welcome) = self.shard.handle_link_up(link, mode, host.hello())?;
        let mut connection = Connection::new(session, self.shard.now());
        connection.direct = (mode == LinkMode::NodeInitiated).then(Direct::default);
        host.welcome(welcome, &mut connection.frame);
        self.connections.insert(connection);
        self.note_actions();
        Ok(link)
    }

    pub fn want(&self, link: LinkId) -> Want {
        match &self.connections[link.0] {
            Connection { is_closing: true, .. } => Want::Close,
            Connection { pause: Some(_), .. } => Want::Wait,
            connection if connection.copying().is_some() => Want::Copy,
            Connection { is_writing: true, .. } => Want::Write,
            _ => Want::Read,
        }
    }

    /// Visits the memory for the connection's next read or write, in order. A read never goes
    /// past the end of a frame's body, so payloads land in the arena and nowhere else.
    pub fn segments<'a>(
        &'a mut self,
        link: LinkId,
        mut visit: impl FnMut(Segment<'a>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let connection = &mut self.connections[link.0];
        let frame = &mut connection.frame[connection.frame_done..];
        if !frame.is_empty() {
            visit(Segment::Frame(frame))?;
        }
        if let Some(Payload { exchange, mut cursor, .. }) = connection.payload {
            while let Some(span) = self.shard.next_span(exchange, &mut cursor, u32::MAX) {
                visit(match span.arena {
                    Some(start) => Segment::Arena(start..start + u64::from(span.length)),
                    None => Segment::Discard(span.length as usize),
                })?;
            }
        }
        ControlFlow::Continue(())
    }

    /// The first `bytes` of the connection's segments were read or written.
    pub fn handle_progress(&mut self, link: LinkId, mut bytes: usize, arena: &impl Memory) {
        let connection = &mut self.connections[link.0];
        // A frame is small, so a host that trickles one gets no more time for each byte.
        if connection.is_writing || connection.is_idle() || connection.payload.is_some() {
            connection.last_progress = self.shard.now();
        }
        let of_frame = bytes.min(connection.frame.len() - connection.frame_done);
        connection.frame_done += of_frame;
        bytes -= of_frame;
        if let Some(Payload { exchange, cursor, left }) = &mut connection.payload {
            *left -= bytes;
            let mut unplaced = u32::try_from(bytes).unwrap_or(u32::MAX);
            while unplaced > 0
                && let Some(span) = self.shard.next_span(*exchange, cursor, unplaced)
            {
                unplaced -= span.length;
            }
        }
        self.settle(link, arena);
    }

    /// Goes on with a connection that was woken and wants [`Want::Wait`].
    pub fn resume(&mut self, link: LinkId, arena: &impl Memory) {
        let connection = &mut self.connections[link.0];
        connection.last_progress = self.shard.now();
        match connection.pause.take_if(|pause| *pause != Pause::Waiting) {
            Some(Pause::Ready(action)) => {
                self.apply(link, action, arena);
                self.apply_all(arena);
                self.settle(link, arena);
            }
            Some(Pause::HeldBack(until)) if until < self.shard.now() => {
                self.refuse(link, RefusalCode::TimedOut.into());
            }
            Some(held_back) => {
                self.settle(link, arena);
                if self.is_held_back(link) {
                    self.connections[link.0].pause = Some(held_back);
                }
            }
            None => {}
        }
    }

    /// Whether the connection has a request that the shard has not taken in yet.
    pub fn is_held_back(&self, link: LinkId) -> bool {
        matches!(self.connections[link.0].pause, Some(Pause::HeldBack(_)))
    }

    /// Offers the requests that were held back again, since room may have come free.
    pub fn retry_held_back(&mut self) {
        self.woken.extend(self.held_back.drain(..));
    }

    /// The host closed its end, or the connection failed.
    pub fn handle_hang_up(&mut self, link: LinkId) {
        let connection = &mut self.connections[link.0];
        if connection.is_writing || connection.is_idle() {
            connection.is_closing = true;
        } else if connection.direct.is_some() && !connection.has_bytes_left() {
            // That is how a host cancels.
            connection.is_closing = true;
            let session = connection.session;
            self.with_shard(|shard| shard.handle_link_down(session, None));
        } else {
            self.refuse(link, FrameError::Truncated.into());
        }
    }

    /// Takes a reading of the driver's clock, at least every [`Shard::TICK_MS`].
    pub fn handle_time(&mut self, reading: u64) {
        self.with_shard(|shard| shard.handle_time(reading));
        let (now, stall_ms) = (self.shard.now(), self.stall_ms);
        while let Some(&Reverse((_, _, link))) =
            self.throttled.peek().filter(|next| next.0.0 <= now)
        {
            self.throttled.pop();
            self.woken.push_back(LinkId(link));
        }
        self.closing_for
            .take_if(|&mut cause| cause == RefusalCode::EpochEnded && self.handover_ends <= now);
        if now >= self.next_stall_check {
            self.next_stall_check = now + Shard::TICK_MS;
            self.refuse_where(RefusalCode::Stalled, |connection| {
                let is_hosts_turn = !connection.is_idle() && connection.pause.is_none();
                is_hosts_turn && now - connection.last_progress > stall_ms
            });
            self.retry_held_back();
        }
    }

    /// How soon [`Self::handle_time`] is next due.
    pub fn nap_ms(&self) -> u64 {
        let wait = self.throttled.peek().map(|next| next.0.0.saturating_sub(self.shard.now()));
        wait.unwrap_or(u64::MAX).min(Shard::TICK_MS)
    }

    /// Whose request the connection is serving, and of which kind.
    pub fn request_at_hand(&self, link: LinkId) -> Option<(TenantId, Op)> {
        let connection = &self.connections[link.0];
        connection.op.and_then(|op| Some((self.shard.tenant_of(connection.session)?, op)))
    }

    /// A connection that can [resume](Self::resume), or that came to want [`Want::Close`],
    /// perhaps with I/O in flight. One may be named twice.
    pub fn poll_woken(&mut self) -> Option<LinkId> {
        self.woken.pop_front()
    }

    /// Removes a connection. No I/O on its segments or stretches may still be in flight.
    pub fn close(&mut self, link: LinkId) -> Closed {
        let connection = self.connections.remove(link.0);
        self.woken.retain(|&other| other != link);
        self.held_back.retain(|&other| other != link);
        self.throttled.retain(|other| other.0.2 != link.0);
        self.shard.handle_link_down(connection.session, None);
        let copied = connection.copying().map(|copying| copying.exchange);
        if let Some(exchange) = connection.payload.map(|payload| payload.exchange).or(copied) {
            self.shard.handle_transfer_end(exchange, TransferEnd::Failed);
        }
        match connection.pause {
            Some(Pause::Ready(Action::Reply(exchange))) => self.shard.handle_replied(exchange),
            Some(Pause::Ready(Action::Send(exchange) | Action::Recheck(exchange))) => {
                self.shard.handle_transfer_end(exchange, TransferEnd::Failed);
            }
            _ => {}
        }
        Closed { can_tell_host: !connection.is_writing, refusal: connection.refusal }
    }

    /// Takes no new work, and closes each connection once its present request is answered.
    pub fn drain(&mut self) {
        self.closing_for = Some(RefusalCode::ShuttingDown);
        self.refuse_where(RefusalCode::ShuttingDown, Connection::is_idle);
    }

    /// Closes every connection, whatever it is in the middle of.
    pub fn abort(&mut self) {
        self.closing_for = Some(RefusalCode::ShuttingDown);
        self.refuse_where(RefusalCode::ShuttingDown, |_| true);
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    pub fn shard(&self) -> &Shard {
        &self.shard
    }

    /// Acts on the shard itself, as when a credential is retired.
    pub fn with_shard<T>(&mut self, act: impl FnOnce(&mut Shard) -> T) -> T {
        let result = act(&mut self.shard);
        self.note_actions();
        result
    }

    /// A step can leave nothing to move, as after a put of empty blocks.
    fn settle(&mut self, link: LinkId, arena: &impl Memory) {
        while matches!(self.want(link), Want::Read | Want::Write)
            && !self.connections[link.0].has_bytes_left()
        {
            if let Err(refusal) = self.step(link, arena) {
                self.refuse(link, refusal);
            }
        }
    }

    /// Moves a connection on once everything that it asked for has been read or written.
    fn step(&mut self, link: LinkId, arena: &impl Memory) -> Result<(), Refusal> {
        let connection = &mut self.connections[link.0];
        let payload = connection.payload.take();
        if let Some(payload) = payload {
            self.shard.handle_transfer_end(payload.exchange, TransferEnd::Complete);
        }
        if connection.is_writing {
            connection.start_reading();
            if let Some(cause) = self.closing_for {
                return Err(cause.into());
            }
        } else if payload.is_none() {
            self.read_frame(link)?;
        }
        self.apply_all(arena);
        Ok(())
    }

    fn apply_all(&mut self, arena: &impl Memory) {
        while let Some((link, action)) = self.shard.poll_action() {
            match self.connections[link.0].pause {
                Some(_) => self.note(link, action),
                None => self.apply(link, action, arena),
            }
        }
    }

    fn read_frame(&mut self, link: LinkId) -> Result<(), Refusal> {
        let connection = &mut self.connections[link.0];
        let wanted = Header::bytes_wanted(&connection.frame)?;
        if connection.frame.len() < wanted {
            connection.frame.resize(wanted, 0);
            return Ok(());
        }
        let session = connection.session;
        match (Message::decode(&connection.frame, &mut self.items)?, &mut connection.direct) {
            (Message::Request(head, items), direct) => {
                if let (Some(direct), Op::Put | Op::Get) = (direct, head.op) {
                    direct.check_places(items)?;
                }
                let is_new = connection.op.replace(head.op).is_none();
                connection.last_progress = self.shard.now();
                match self.shard.handle_request(session, head, items) {
                    Err(Rejected::Throttled(wait_ms)) => {
                        if is_new {
                            self.shard.count_throttled(session);
                        }
                        let until = self.shard.deadline_after(head.budget_ms);
                        connection.pause = Some(Pause::HeldBack(until));
                        self.throttlings += 1;
                        // Never for long, since the limit may be raised meanwhile.
                        let at = self.shard.now() + wait_ms.min(Shard::TICK_MS);
                        self.throttled.push(Reverse((at, self.throttlings, link.0)));
                    }
                    Ok(()) => {}
                    Err(Rejected::OverLimit(error)) => return Err(error.into()),
                    Err(Rejected::Backpressure) => {
                        let until = self.shard.deadline_after(head.budget_ms);
                        connection.pause = Some(Pause::HeldBack(until));
                        self.held_back.push(link);
                    }
                    Err(Rejected::Detached) => return Err(RefusalCode::Superseded.into()),
                }
            }
            (Message::Receipt { .. }, None) => connection.start_reading(),
            (Message::Region(registration), Some(direct)) => {
                direct.bind(registration);
                connection.start_reading();
            }
            (Message::Places(places), Some(direct)) => {
                direct.places.clear();
                direct.places.extend(places.iter());
                connection.start_reading();
            }
            (Message::Register(slot, identity), _) => {
                self.shard.handle_register(session, slot, &identity);
                connection.start_reading();
            }
            (Message::ModelName(slot, name), _) => {
                self.shard.handle_model_name(session, slot, &name);
                connection.start_reading();
            }
            (Message::StatsQuery { id }, _) => {
                let reply = self.shard.stats_reply(session, id).ok_or(RefusalCode::Superseded)?;
                connection.start_writing(&reply);
            }
            (Message::RoutesQuery { id }, _) => {
                let reply = self.shard.routes_reply(session, id);
                connection.start_writing(
                    &reply.ok_or(FrameError::Invalid("the node has no route table"))?,
                );
            }
            (Message::Goodbye, _) => {
                self.shard.handle_goodbye(session);
                connection.is_closing = true;
            }
            _ => return Err(FrameError::Invalid("a host does not send this message now").into()),
        }
        Ok(())
    }

    fn apply(&mut self, link: LinkId, action: Action, arena: &impl Memory) {
        let connection = &mut self.connections[link.0];
        match action {
            Action::Receive(exchange) | Action::Send(exchange) => {
                let is_to_host = matches!(action, Action::Send(_));
                if let Some(direct) = &mut connection.direct {
                    direct.copying = Some(Copying::new(exchange, is_to_host));
                    return;
                }
                if is_to_host {
                    connection.start_writing(&self.shard.reply(exchange));
                }
                // Either way the frame at hand is the one that announces the payload.
                let left =
                    Header::decode(&connection.frame).map_or(0, |h| h.payload_len() as usize);
                connection.payload = Some(Payload { exchange, cursor: Cursor::default(), left });
            }
            Action::Wait(_) => connection.pause = Some(Pause::Waiting),
            Action::Recheck(exchange) => self.shard.handle_recheck(exchange, arena),
            Action::Reply(exchange) => {
                connection.start_writing(&self.shard.reply(exchange));
                self.shard.handle_replied(exchange);
            }
            Action::Close(cause) => self.interrupt(link, cause.into()),
        }
    }

    /// Outside [`Self::step`], the shard only closes links and ends waits.
    fn note_actions(&mut self) {
        while let Some((link, action)) = self.shard.poll_action() {
            self.note(link, action);
        }
    }

    fn note(&mut self, link: LinkId, action: Action) {
        if let Action::Close(cause) = action {
            return self.interrupt(link, cause.into());
        }
        debug_assert!(self.connections[link.0].pause == Some(Pause::Waiting));
        self.connections[link.0].pause = Some(Pause::Ready(action));
        self.woken.push_back(link);
    }

    fn refuse(&mut self, link: LinkId, refusal: Refusal) {
        let (session, cause) = (self.connections[link.0].session, refusal.code);
        self.interrupt(link, refusal);
        self.with_shard(|shard| shard.handle_link_down(session, Some(cause)));
    }

    fn refuse_where(&mut self, cause: RefusalCode, picks: impl Fn(&Connection) -> bool) {
        for position in 0..self.connections.capacity() {
            if self.connections.get(position).is_some_and(|c| !c.is_closing && picks(c)) {
                self.refuse(LinkId(position), cause.into());
            }
        }
    }

    fn interrupt(&mut self, link: LinkId, refusal: Refusal) {
        let connection = &mut self.connections[link.0];
        if !std::mem::replace(&mut connection.is_closing, true) {
            connection.refusal = Some(refusal);
            self.woken.push_back(link);
        }
    }
}
