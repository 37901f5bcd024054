//! Carries a session over one byte stream: handshake, frames, payloads and their checksums.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::time::Duration;

use kvdock_proto::handshake::HostHandshake;
use kvdock_proto::{Checksummer, HEADER_LEN, Header, Item, Limits, MAX_BODY, Message, Op};
use kvdock_proto::{Link, RefusalCode, Status, Token, Welcome};

use super::call::{Calls, Piece};
use super::payload::Payload;
use super::session::Session;
use crate::Error;
use crate::direct::Direct;

/// So much is read at a time, so that it is checksummed while it is in the CPU's cache.
const READ_BYTES: usize = 256 << 10;
/// After so many reads the other connections, and the clock, get a turn.
const READS_PER_TURN: usize = 8;

/// A byte stream that says `WouldBlock` and never waits. It keeps no hold on the memory.
pub trait Stream {
    /// Zero bytes is the end of the stream.
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize>;
    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Set if the node moves the payloads, so that the stream has only frames.
    fn direct(&mut self) -> Option<&mut Direct> {
        None
    }

    /// Whether it can take another request before one is answered.
    fn has_room(&self) -> bool {
        true
    }
}

#[derive(Debug)]
pub(super) struct Connection<S> {
    pub stream: S,
    handshake: Option<HostHandshake>,
    /// Whether the node has answered a request on it.
    pub has_answered: bool,
    /// Frames to write, and the payload that follows the last of them.
    outgoing: Vec<u8>,
    sending: Option<Payload>,
    /// The frame being read.
    frame: Box<[u8]>,
    frame_len: usize,
    /// The last reply's items, and while its payload is read a checksum for each.
    items: Vec<Item>,
    receiving: Option<(Payload, Vec<Checksummer>)>,
}

impl<S: Stream> Connection<S> {
    pub fn new(stream: S, token: Token, shard: u16, session: &Session, nonce: [u8; 32]) -> Self {
        let (mut outgoing, resume) = (Vec::new(), session.resume());
        let handshake =
            HostHandshake::start(token, shard, Limits::WIDEST, resume, nonce, &mut outgoing);
        Self { handshake: Some(handshake), outgoing, ..Self::open(stream) }
    }

    /// One whose handshake is over.
    pub fn open(stream: S) -> Self {
        Self {
            stream,
            handshake: None,
            has_answered: false,
            outgoing: Vec::new(),
            sending: None,
            frame: vec![0; HEADER_LEN + MAX_BODY].into(),
            frame_len: 0,
            items: Vec::new(),
            receiving: None,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.handshake.is_none()
    }

    /// Whether a write is unfinished.
    pub fn has_output(&self) -> bool {
        !self.outgoing.is_empty() || self.sending.is_some()
    }

    pub fn wants_write(&self, session: &Session) -> bool {
        self.has_output() || (self.is_ready() && session.can_send() && self.stream.has_room())
    }

    /// Writes once.
    pub fn write<P: Piece>(
        &mut self,
        session: &mut Session,
        calls: &mut Calls<P>,
        now: Duration,
    ) -> Result<(), Error> {
        // A put has just been checksummed, so it goes out before the next is.
        let mut has_put = self.sending.is_some();
        while self.is_ready()
            && !has_put
            && self.stream.has_room()
            && let Some(part) = session.next_part(calls, self.stream.direct().is_some())
        {
            let call = &mut calls[part.call];
            has_put = call.ask.op() == Some(Op::Put);
            match (self.stream.direct(), call.ask.op()) {
                (Some(direct), Some(Op::Put | Op::Get)) => {
                    let lent = direct.lend(call, &part.blocks, &mut self.outgoing);
                    lent.map_err(|error| Error::Lost(error.to_string()))?;
                }
                (None, Some(Op::Put)) => {
                    let blocks = part.blocks.iter().copied().enumerate();
                    self.sending = Some(Payload::new(part.call, call, blocks));
                }
                _ => {}
            }
            session.send(calls, now, |message| message.encode(&mut self.outgoing));
        }
        if !self.has_output() {
            return Ok(());
        }
        let mut slices = vec![IoSlice::new(&self.outgoing)];
        if let Some(payload) = &self.sending {
            slices.extend(payload.sources(&calls[payload.call]));
        }
        let written = moved(self.stream.write(&slices))?.unwrap_or(0);
        let of_frames = written.min(self.outgoing.len());
        self.outgoing.drain(..of_frames);
        if let Some(payload) = &mut self.sending {
            payload.advance(&calls[payload.call], written - of_frames, |_, _| {});
        }
        self.sending.take_if(|payload| payload.is_done());
        Ok(())
    }

    /// Reads what has arrived, up to a limit. Stops at the welcome, and returns it.
    pub fn read<P: Piece>(
        &mut self,
        session: &mut Session,
        calls: &mut Calls<P>,
    ) -> Result<Option<Welcome>, Error> {
        for _ in 0..READS_PER_TURN {
            let may_have_more = match self.receiving {
                Some(_) => self.read_payload(calls)?,
                None => self.read_frame(session, calls)?,
            };
            if let Some(welcome) = self.handle_frame(session, calls)? {
                return Ok(Some(welcome));
            }
            if let Some((_, sums)) = self.receiving.take_if(|(payload, _)| payload.is_done()) {
                let is_intact =
                    |item: usize| sums[item].clone().finish() == self.items[item].checksum;
                session.settle(&self.items, is_intact, calls);
                self.has_answered = true;
            }
            if !may_have_more || (self.is_ready() && session.awaited().is_none()) {
                break;
            }
        }
        Ok(None)
    }

    /// Says that the session will not be resumed, if that can be done at once.
    pub fn say_goodbye(mut self) {
        if self.is_ready() && !self.has_output() {
            Message::Goodbye.encode(&mut self.outgoing);
            let _ = self.stream.write(&[IoSlice::new(&self.outgoing)]);
        }
    }

    /// Never reads past the awaited frame, so that its payload stays in the stream.
    fn read_frame<P>(&mut self, session: &Session, calls: &Calls<P>) -> Result<bool, Error> {
        let awaited = session.awaited().filter(|part| calls[part.call].ask.op().is_some());
        let wanted = match awaited {
            Some(part) if self.is_ready() && self.frame_len < HEADER_LEN => {
                Message::reply_len(part.blocks.len())
            }
            _ => self.frame_wanted()?,
        };
        let room = &mut self.frame[self.frame_len..wanted];
        self.frame_len += received(self.stream.read(&mut [IoSliceMut::new(room)]))?;
        Ok(self.frame_len == wanted)
    }

    fn frame_wanted(&self) -> Result<usize, Error> {
        Header::bytes_wanted(&self.frame[..self.frame_len]).map_err(Error::from_frame)
    }

    /// Acts on the frame, if all of it is there.
    fn handle_frame<P: Piece>(
        &mut self,
        session: &mut Session,
        calls: &mut Calls<P>,
    ) -> Result<Option<Welcome>, Error> {
        if self.frame_len < self.frame_wanted()? {
            return Ok(None);
        }
        let frame = &self.frame[..std::mem::take(&mut self.frame_len)];
        if let Some(handshake) = &mut self.handshake {
            let welcome = handshake.handle_frame(frame, &mut self.outgoing);
            let welcome = welcome.map_err(Error::from_handshake)?;
            self.handshake.take_if(|_| welcome.is_some());
            return Ok(welcome);
        }
        match Message::decode(frame, &mut self.items).map_err(Error::from_frame)? {
            Message::Reply(head, items) => {
                let part = session.check_reply(&head, items, calls)?;
                if let (Some(direct), Op::Put | Op::Get) = (self.stream.direct(), head.op) {
                    let intact = direct.take_back(&mut calls[part.call], &part.blocks, items);
                    session.settle(items, |item| intact[item], calls);
                    self.has_answered = true;
                    return Ok(None);
                }
                if head.op == Op::Get {
                    let blocks = part.blocks.iter().copied().enumerate();
                    let hits = blocks.filter(|&(item, _)| items[item].status == Status::Ok);
                    let sums = items.iter().map(|item| Checksummer::new(&item.key, item.length));
                    let payload = Payload::new(part.call, &calls[part.call], hits);
                    self.receiving = Some((payload, sums.collect()));
                    return Ok(None);
                }
                if self.sending.is_some() && session.is_last_sent(head.id) {
                    return Err(Error::Protocol("it came before the request was sent".into()));
                }
                session.settle(items, |_| true, calls);
            }
            Message::Stats { session: named, id, counters } => {
                let link = self.stream.direct().map_or(Link::Tcp, |direct| direct.offer.link);
                session.handle_stats((named, id), counters, link, calls)?;
            }
            Message::Routes { session: named, id, routes } => {
                session.handle_routes((named, id), routes, calls)?
            }
            Message::Refusal(refusal) => {
                if let (Some(direct), RefusalCode::LinkFailed) =
                    (self.stream.direct(), refusal.code)
                {
                    direct.shun(&refusal.detail);
                }
                return Err(refusal.into());
            }
            _ => return Err(Error::Protocol("a node does not send this message now".into())),
        }
        self.has_answered = true;
        Ok(None)
    }

    fn read_payload<P: Piece>(&mut self, calls: &mut Calls<P>) -> Result<bool, Error> {
        let Some((payload, sums)) = &mut self.receiving else { return Ok(true) };
        let call = &mut calls[payload.call];
        let mut memory = payload.destinations(call, READ_BYTES);
        let room: usize = memory.iter().map(|slice| slice.len()).sum();
        let count = received(self.stream.read(&mut memory))?;
        payload.advance(call, count, |item, bytes| sums[item].update(bytes));
        Ok(count == room)
    }
}

/// How many bytes moved, or `None` if the stream is not ready.
fn moved(result: io::Result<usize>) -> Result<Option<usize>, Error> {
    match result {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        Err(error) => Err(Error::Lost(error.to_string())),
    }
}

fn received(result: io::Result<usize>) -> Result<usize, Error> {
    match moved(result)? {
        Some(0) => Err(Error::Lost("the node closed it".into())),
        bytes => Ok(bytes.unwrap_or(0)),
    }
}
