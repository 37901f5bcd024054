//! Where one connection is in its byte stream.

use kvdock_proto::{HEADER_LEN, MAX_BODY, Message, Op, Refusal};

use super::direct::{Copying, Direct};
use crate::{Action, Cursor, ExchangeId, SessionHandle};

/// A payload on the move.
#[derive(Clone, Copy, Debug)]
pub(super) struct Payload {
    pub exchange: ExchangeId,
    pub cursor: Cursor,
    pub left: usize,
}

/// Why a connection moves no bytes, though the host is not at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    /// The shard has no room for the request in its frame, which is void after this time.
    HeldBack(u64),
    Waiting,
    /// The wait is over, and this comes next.
    Ready(Action),
}

/// A connection does one thing at a time: it reads a frame, reads that frame's payload, or writes
/// the reply. So a host that does not read its replies is not read from either.
#[derive(Debug)]
pub(super) struct Connection {
    pub session: SessionHandle,
    pub is_writing: bool,
    /// The frame being read or written, and how much of it has moved.
    pub frame: Vec<u8>,
    pub frame_done: usize,
    /// What follows the frame.
    pub payload: Option<Payload>,
    /// Set if payloads do not follow their frames.
    pub direct: Option<Direct>,
    /// That of the request at hand, from when its frame is in until its reply is out.
    pub op: Option<Op>,
    pub pause: Option<Pause>,
    pub last_progress: u64,
    pub is_closing: bool,
    /// The reason to give the host, if the node ends the connection.
    pub refusal: Option<Refusal>,
}

impl Connection {
    pub fn new(session: SessionHandle, now: u64) -> Self {
        Self {
            session,
            is_writing: true,
            frame: Vec::with_capacity(HEADER_LEN + MAX_BODY),
            frame_done: 0,
            payload: None,
            direct: None,
            op: None,
            pause: None,
            last_progress: now,
            is_closing: false,
            refusal: None,
        }
    }

    /// Whether it waits for a request that has not begun to arrive.
    pub fn is_idle(&self) -> bool {
        !self.is_writing && self.frame_done == 0
    }

    pub fn copying(&self) -> Option<Copying> {
        self.direct.as_ref()?.copying
    }

    pub fn has_bytes_left(&self) -> bool {
        self.frame_done < self.frame.len() || self.payload.is_some_and(|payload| payload.left > 0)
    }

    pub fn start_reading(&mut self) {
        self.frame.resize(HEADER_LEN, 0);
        (self.is_writing, self.frame_done, self.op) = (false, 0, None);
    }

    pub fn start_writing(&mut self, message: &Message<'_>) {
        self.frame.clear();
        message.encode(&mut self.frame);
        (self.is_writing, self.frame_done) = (true, 0);
    }
}
