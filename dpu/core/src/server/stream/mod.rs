//! A shard behind byte streams such as TCP: framing, flow control and stall detection, with no I/O.
//!
//! For each connection the driver asks what it [wants](StreamServer::wants), moves bytes for its
//! [segments](StreamServer::segments), and reports how many moved. A read and a write can be in
//! flight at once. Until its progress is reported, each one's segments stay valid and untouched,
//! whatever else happens.
//!
//! A connection has many requests in flight, so that flash reads for later ones while earlier ones
//! are sent.
//!
//! On a [node-initiated](LinkMode::NodeInitiated) link the stream has only frames, and the node
//! copies each payload. Its driver only [steps](StreamServer::step_direct) it.

mod connection;
mod direct;
mod inbound;
mod outbound;
mod sg_list;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::{ControlFlow, Range};

use kvdock_proto::handshake::Authenticated;
use kvdock_proto::{FrameError, HEADER_LEN, Item, MAX_BODY, MAX_ITEMS, Op, Refusal, RefusalCode};
use slab::Slab;

use self::connection::{Connection, DEPTH, Payload, Request, Stage};
use self::direct::HostMemory;
pub use self::direct::{DirectEnd, DmaSegment};
use self::sg_list::SgQueue;
use crate::server::in_flight::InFlight;
use crate::{LinkId, LinkMode, Memory, Shard, ShardConfig, TenantId, TransferEnd};

/// Besides one request for each connection, a shard has so many more in flight.
const OVERLAPPING_REQUESTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// From the host.
    In,
    Out,
}

/// What a connection needs next. With none of these, it waits until
/// [`StreamServer::poll_woken`] names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wants {
    pub read: bool,
    pub write: bool,
    pub copy: bool,
    /// Stop any I/O on it, wait until that has stopped, and call [`StreamServer::close`].
    pub close: bool,
}

impl Wants {
    pub fn has(self, flow: Flow) -> bool {
        if flow == Flow::In { self.read } else { self.write }
    }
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

/// A request whose reply has gone out, or whose connection has ended.
#[derive(Clone, Copy, Debug)]
pub struct Finished {
    pub tenant: TenantId,
    pub op: Op,
    /// The [stamp](StreamServer::set_stamp) from when its frame was in.
    pub arrived: u64,
}

/// A shard and its connections.
#[derive(Debug)]
pub struct StreamServer {
    shard: Shard,
    connections: Slab<Connection>,
    max_connections: usize,
    /// Requests in flight that are not their connection's first.
    overlapping: usize,
    /// Requests of one connection overlap only while they move no more than this in all.
    most_pinned: u64,
    stall_ms: u64,
    next_stall_check: u64,
    /// Set while each connection is to close once its requests are answered.
    is_draining: bool,
    woken: VecDeque<LinkId>,
    held_back: Vec<LinkId>,
    /// [`Shard::changes`] when those were last offered.
    changes_seen: u64,
    /// Held back by their tenants' limits: until when, in which order, and the link.
    throttled: BinaryHeap<Reverse<(u64, u64, usize)>>,
    throttlings: u64,
    stamp: Option<u64>,
    finished: Vec<Finished>,
    items: Vec<Item>,
}

impl StreamServer {
    /// Takes up to `max_in_flight` connections. One that is in the middle of a
    /// message and moves nothing for `stall_ms` is closed.
    pub fn new(config: ShardConfig, stall_ms: u64) -> Self {
        let max_connections = config.max_in_flight;
        Self {
            max_connections,
            overlapping: 0,
            most_pinned: config.memory.arena_bytes() / 8,
            woken: VecDeque::with_capacity(max_connections),
            held_back: Vec::new(),
            changes_seen: 0,
            shard: Shard::new(ShardConfig {
                max_in_flight: max_connections + OVERLAPPING_REQUESTS,
                ..config
            }),
            connections: Slab::new(),
            stall_ms,
            next_stall_check: 0,
            is_draining: false,
            throttled: BinaryHeap::new(),
            throttlings: 0,
            stamp: None,
            finished: Vec::with_capacity(DEPTH),
            items: Vec::with_capacity(MAX_ITEMS.into()),
        }
    }

    /// The most memory that frames and requests in flight can take. Most of it is never touched.
    pub fn most_buffer_bytes(config: &ShardConfig) -> u64 {
        let frames = (2 * (HEADER_LEN + MAX_BODY) + SgQueue::BYTES) * config.max_in_flight;
        (frames + InFlight::BYTES * (config.max_in_flight + OVERLAPPING_REQUESTS)) as u64
    }

    /// Adds a connection whose host has proved its credential. Ids are small and are reused.
    pub fn admit(&mut self, host: Authenticated, mode: LinkMode) -> Result<LinkId, Refusal> {
        if self.is_draining {
            return Err(RefusalCode::ShuttingDown.into());
        }
        if self.connections.len() >= self.max_connections {
            let detail = "raise its max_connections".into();
            return Err(Refusal { code: RefusalCode::Overloaded, detail });
        }
        let link = LinkId(self.connections.vacant_key());
        let (session, welcome) = self.shard.handle_link_up(link, mode, host.hello())?;
        let tenant = self.shard.tenant_of(session).ok_or(RefusalCode::Superseded)?;
        let mut connection = Connection::new(session, tenant, self.shard.now());
        connection.direct = (mode == LinkMode::NodeInitiated).then(HostMemory::default);
        host.welcome(welcome, &mut connection.outbound.frame);
        self.connections.insert(connection);
        self.note_actions(None);
        Ok(link)
    }

    pub fn wants(&self, link: LinkId) -> Wants {
        let connection = &self.connections[link.0];
        if connection.is_closing {
            return Wants { close: true, ..Wants::default() };
        }
        Wants {
            read: connection.pause.is_none() && !connection.has_input_ended,
            write: connection.is_writing(),
            copy: connection.is_copying(),
            close: false,
        }
    }

    /// Whether it has blocks' bytes to move, and not only frames.
    pub fn has_payload(&self, link: LinkId) -> bool {
        let connection = &self.connections[link.0];
        connection.inbound.payload.is_some()
            || connection.outbound.payload.is_some()
            || connection.is_copying()
    }

    pub fn tenant(&self, link: LinkId) -> TenantId {
        self.connections[link.0].tenant
    }

    /// Visits the memory for the connection's next read or write, in order. A read never goes
    /// past the end of a frame's body, so payloads land in the arena and nowhere else.
    pub fn segments<'a>(
        &'a mut self,
        link: LinkId,
        flow: Flow,
        mut visit: impl FnMut(Segment<'a>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let half = self.connections[link.0].half(flow);
        let frame = &mut half.frame[half.done..];
        if !frame.is_empty() {
            visit(Segment::Frame(frame))?;
        }
        if let Some(Payload { in_flight, mut cursor, .. }) = half.payload {
            while let Some(range) = self.shard.next_range(in_flight, &mut cursor, u32::MAX) {
                visit(match range.arena {
                    Some(start) => Segment::Arena(start..start + u64::from(range.length)),
                    None => Segment::Discard(range.length as usize),
                })?;
            }
        }
        ControlFlow::Continue(())
    }

    /// The first `bytes` of the connection's segments were read or written.
    pub fn handle_progress(
        &mut self,
        link: LinkId,
        flow: Flow,
        mut bytes: usize,
        arena: &impl Memory,
    ) {
        let half = self.connections[link.0].half(flow);
        // A frame is small, so a host that trickles one gets no more time for each byte.
        if flow == Flow::Out || half.done == 0 || half.payload.is_some() {
            half.last_progress = self.shard.now();
        }
        let of_frame = bytes.min(half.frame.len() - half.done);
        half.done += of_frame;
        bytes -= of_frame;
        if let Some(Payload { in_flight, cursor, left }) = &mut half.payload {
            *left -= bytes;
            let mut unplaced = u32::try_from(bytes).unwrap_or(u32::MAX);
            while unplaced > 0
                && let Some(range) = self.shard.next_range(*in_flight, cursor, unplaced)
            {
                unplaced -= range.length;
            }
        }
        if !half.has_bytes_left() {
            self.resume(link, arena);
        }
    }

    /// Goes on with a connection that was woken, as far as it can without I/O.
    pub fn resume(&mut self, link: LinkId, arena: &impl Memory) {
        while !self.connections[link.0].is_closing {
            let has_moved = self.advance_output(link, arena);
            match self.advance_input(link) {
                Ok(true) => {}
                Ok(false) if has_moved => {}
                Ok(false) => break,
                Err(refusal) => self.refuse(link, refusal),
            }
        }
        self.retry_held_back();
    }

    /// Whether the connection has read a frame that it has not acted on yet.
    pub fn is_paused(&self, link: LinkId) -> bool {
        self.connections[link.0].pause.is_some()
    }

    /// The host has closed its end of a stream. It may still read the replies.
    pub fn handle_input_end(&mut self, link: LinkId, arena: &impl Memory) {
        self.connections[link.0].has_input_ended = true;
        self.resume(link, arena);
    }

    /// The connection has failed, or its host has gone.
    pub fn handle_hang_up(&mut self, link: LinkId) {
        let connection = &mut self.connections[link.0];
        if connection.is_mid_message() && !connection.is_writing() {
            self.refuse(link, FrameError::Truncated.into());
        } else {
            connection.is_closing = true;
            let session = connection.session;
            self.with_shard(|shard| shard.handle_link_down(session, None));
        }
    }

    /// Takes a reading of the driver's clock, at least every [`Shard::TICK_MS`].
    pub fn handle_time(&mut self, reading: u64) {
        self.with_shard(|shard| shard.handle_time(reading));
        let now = self.shard.now();
        while let Some(&Reverse((_, _, link))) =
            self.throttled.peek().filter(|next| next.0.0 <= now)
        {
            self.throttled.pop();
            self.woken.push_back(LinkId(link));
        }
        if now >= self.next_stall_check {
            self.next_stall_check = now + Shard::TICK_MS;
            let time = now.saturating_sub(self.stall_ms);
            self.refuse_where(RefusalCode::Stalled, |connection| connection.has_stalled(time));
            self.woken.extend(self.held_back.drain(..));
        }
    }

    /// How soon [`Self::handle_time`] is next due.
    pub fn nap_ms(&self) -> u64 {
        let wait = self.throttled.peek().map(|next| next.0.0.saturating_sub(self.shard.now()));
        wait.unwrap_or(u64::MAX).min(Shard::TICK_MS)
    }

    /// Requests that come in from now on carry this to [`Self::poll_finished`].
    pub fn set_stamp(&mut self, stamp: u64) {
        self.stamp = Some(stamp);
    }

    pub fn poll_finished(&mut self) -> Option<Finished> {
        self.finished.pop()
    }

    /// A connection to [resume](Self::resume), and then to ask what it wants. It may have I/O in
    /// flight, and may be named twice.
    pub fn poll_woken(&mut self) -> Option<LinkId> {
        self.woken.pop_front()
    }

    /// Removes a connection. No I/O on its segments or DMA segments may still be in flight.
    pub fn close(&mut self, link: LinkId) -> Closed {
        let session = self.connections[link.0].session;
        self.connections[link.0].is_closing = true;
        self.with_shard(|shard| shard.handle_link_down(session, None));
        let mut can_tell_host = !self.connections[link.0].is_writing();
        while let Some(Request { in_flight, stage, .. }) = self.finish_request(link) {
            // A host takes a refusal to mean that what is unanswered has not happened.
            can_tell_host &= !matches!(stage, Stage::ToReply);
            match stage {
                Stage::Waiting | Stage::Replying => {}
                Stage::ToReply => self.shard.handle_replied(in_flight),
                _ => self.shard.handle_transfer_end(in_flight, TransferEnd::Failed),
            }
        }
        let Connection { tenant, paused_request, refusal, .. } = self.connections.remove(link.0);
        if let Some((op, Some(arrived))) = paused_request {
            self.finished.push(Finished { tenant, op, arrived });
        }
        self.woken.retain(|&other| other != link);
        self.held_back.retain(|&other| other != link);
        self.throttled.retain(|other| other.0.2 != link.0);
        self.retry_held_back();
        Closed { can_tell_host, refusal }
    }

    /// Takes no new work, and closes each connection once its requests are answered.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.refuse_where(RefusalCode::ShuttingDown, Connection::is_idle);
    }

    /// Closes every connection, whatever it is in the middle of.
    pub fn abort(&mut self) {
        self.is_draining = true;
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
        self.note_actions(None);
        self.retry_held_back();
        result
    }

    /// Offers the requests that were held back again, if room may have come free.
    fn retry_held_back(&mut self) {
        if std::mem::replace(&mut self.changes_seen, self.shard.changes()) != self.changes_seen {
            self.woken.extend(self.held_back.drain(..));
        }
    }

    /// Takes the connection's oldest request out of flight.
    fn finish_request(&mut self, link: LinkId) -> Option<Request> {
        let Connection { requests, tenant, direct, .. } = &mut self.connections[link.0];
        let request = requests.pop_front()?;
        direct.iter_mut().for_each(|direct| direct.sg_list.release(request.sg_list.len()));
        self.overlapping -= usize::from(!requests.is_empty());
        let finished = |arrived| Finished { tenant: *tenant, op: request.op, arrived };
        self.finished.extend(request.arrived.map(finished));
        Some(request)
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
