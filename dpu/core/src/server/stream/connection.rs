//! One connection: the frame that is coming in, the requests in flight, and the reply going out.

use std::collections::VecDeque;
use std::ops::Range;

use kvdock_proto::{HEADER_LEN, MAX_BODY, Message, Op, Refusal};

use super::Flow;
use super::direct::{Copying, HostMemory};
use crate::{Cursor, InFlightId, SessionHandle, TenantId};

/// The most requests in flight on one connection.
pub(super) const DEPTH: usize = 32;

/// A payload on the move.
#[derive(Clone, Copy, Debug)]
pub(super) struct Payload {
    pub in_flight: InFlightId,
    pub cursor: Cursor,
    pub left: usize,
}

/// A frame and what follows it, in one direction.
#[derive(Debug)]
pub(super) struct Half {
    pub frame: Vec<u8>,
    /// How much of the frame has moved.
    pub done: usize,
    pub payload: Option<Payload>,
    pub last_progress: u64,
}

impl Half {
    fn new(now: u64) -> Self {
        let frame = Vec::with_capacity(HEADER_LEN + MAX_BODY);
        Self { frame, done: 0, payload: None, last_progress: now }
    }

    pub fn has_bytes_left(&self) -> bool {
        self.done < self.frame.len() || self.payload.is_some_and(|payload| payload.left > 0)
    }
}

/// Why a frame that has been read is not acted on yet, though the host is not at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    /// It cannot overlap the requests in flight.
    Behind,
    /// The shard has no room for it. It is void after this time.
    HeldBack(u64),
}

/// What a request in flight needs next.
#[derive(Debug)]
pub(super) enum Stage {
    /// For a slower tier.
    Waiting,
    /// Its payload is coming in on the stream.
    Receiving,
    Copying(Copying),
    ToRecheck,
    /// Its reply and payload wait for the stream.
    ToSend,
    ToReply,
    /// They are going out.
    Sending,
    Replying,
}

#[derive(Debug)]
pub(super) struct Request {
    pub in_flight: InFlightId,
    pub op: Op,
    /// The most that it can pin.
    pub bytes: u64,
    /// The driver's stamp from when its frame was in.
    pub arrived: Option<u64>,
    /// Where the node copies, the numbers of its scatter-gather entries among all of the connection's.
    pub sg_list: Range<usize>,
    pub stage: Stage,
}

/// Requests are taken in, and answered, in the order that they came. Only one frame is read beyond
/// those in flight, so a host that does not read its replies is soon not read from either.
#[derive(Debug)]
pub(super) struct Connection {
    pub session: SessionHandle,
    pub tenant: TenantId,
    pub inbound: Half,
    pub pause: Option<Pause>,
    /// The operation of a request that is paused, and the stamp from when its frame was in.
    pub paused_request: Option<(Op, Option<u64>)>,
    /// The host has closed its end. What it has asked for is still answered.
    pub has_input_ended: bool,
    pub requests: VecDeque<Request>,
    /// Its frame is empty while there is nothing to write.
    pub outbound: Half,
    /// Set if payloads do not follow their frames.
    pub direct: Option<HostMemory>,
    pub is_closing: bool,
    /// The reason to give the host, if the node ends the connection.
    pub refusal: Option<Refusal>,
}

impl Connection {
    pub fn new(session: SessionHandle, tenant: TenantId, now: u64) -> Self {
        let mut connection = Self {
            session,
            tenant,
            inbound: Half::new(now),
            pause: None,
            paused_request: None,
            has_input_ended: false,
            requests: VecDeque::with_capacity(DEPTH),
            outbound: Half::new(now),
            direct: None,
            is_closing: false,
            refusal: None,
        };
        connection.start_reading();
        connection
    }

    pub fn half(&mut self, flow: Flow) -> &mut Half {
        match flow {
            Flow::In => &mut self.inbound,
            Flow::Out => &mut self.outbound,
        }
    }

    pub fn is_writing(&self) -> bool {
        !self.outbound.frame.is_empty()
    }

    /// Whether everything that it has taken in has been answered.
    pub fn is_answered(&self) -> bool {
        self.requests.is_empty() && !self.is_writing()
    }

    /// Whether it waits for a request that has not begun to arrive.
    pub fn is_idle(&self) -> bool {
        self.is_answered() && self.inbound.done == 0
    }

    /// Whether it has some of a message, and waits for the rest.
    pub fn is_mid_message(&self) -> bool {
        self.inbound.done > 0 && self.inbound.has_bytes_left()
    }

    pub fn is_copying(&self) -> bool {
        self.requests.iter().any(|request| matches!(request.stage, Stage::Copying(_)))
    }

    /// Whether the host, or its link, has moved nothing since before `time` when it should have.
    pub fn has_stalled(&self, time: u64) -> bool {
        let has_copied = self.direct.as_ref().is_some_and(|direct| direct.last_progress >= time);
        (self.is_mid_message() && self.inbound.last_progress < time)
            || (self.is_writing() && self.outbound.last_progress < time)
            || (self.is_copying() && !has_copied)
    }

    pub fn start_reading(&mut self) {
        self.inbound.frame.resize(HEADER_LEN, 0);
        (self.inbound.done, self.pause, self.paused_request) = (0, None, None);
    }

    pub fn start_writing(&mut self, message: &Message<'_>, now: u64) {
        message.encode(&mut self.outbound.frame);
        self.outbound.last_progress = now;
    }
}
