//! Carries a session over one stream: its frames, its payloads and their checksums.

use std::io::IoSlice;
use std::time::Duration;

use kvdock_proto::{Checksummer, Item, Link, Message, Op, RefusalCode, ReplyHead, Status};

use super::call::{Calls, Piece};
use super::payload::Payload;
use super::session::{Event, Session};
use super::stream::{FrameReader, Stream, received, unexpected, written};
use crate::Error;

/// So much is read at a time, so that it is checksummed while it is in the CPU's cache.
const READ_BYTES: usize = 256 << 10;
/// So many bytes of frames are sent before more are made, so that each shard can start early.
const FRAME_BYTES: usize = 48 << 10;
/// After so many reads the other connections, and the clock, get a turn.
const READS_PER_TURN: usize = 8;

#[derive(Debug)]
pub(super) struct Connection<S> {
    pub stream: S,
    /// Whether the node has answered a request on it.
    pub has_answered: bool,
    /// Frames to write, and the payload that follows the last of them.
    outgoing: Vec<u8>,
    sending: Option<Payload>,
    frames: FrameReader,
    /// The last reply's items, and while its payload is read a checksum for each.
    items: Vec<Item>,
    receiving: Option<(ReplyHead, Payload, Vec<Checksummer>)>,
}

impl<S: Stream> Connection<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            has_answered: false,
            outgoing: Vec::new(),
            sending: None,
            frames: FrameReader::new(),
            items: Vec::new(),
            receiving: None,
        }
    }

    /// Whether a write is unfinished.
    pub fn has_output(&self) -> bool {
        !self.outgoing.is_empty() || self.sending.is_some()
    }

    pub fn wants_write(&self, session: &Session) -> bool {
        self.has_output() || (session.can_send() && self.stream.has_room())
    }

    /// Writes once. New requests are of this `epoch`.
    pub fn write<P: Piece>(
        &mut self,
        session: &mut Session,
        calls: &mut Calls<P>,
        epoch: u64,
        now: Duration,
    ) -> Result<(), Error> {
        let is_direct = self.stream.link() != Link::Tcp;
        session.routes_query(now).iter().for_each(|query| query.encode(&mut self.outgoing));
        // A put has just been checksummed, so it goes out before the next is.
        let mut has_put = self.sending.is_some();
        while !has_put
            && self.outgoing.len() < FRAME_BYTES
            && self.stream.has_room()
            && let Some(part) = session.next_part(calls, epoch, is_direct)
        {
            let call = &mut calls[part.call];
            has_put = call.ask.op() == Some(Op::Put);
            if is_direct && matches!(call.ask.op(), Some(Op::Put | Op::Get)) {
                let mapped = self.stream.map(call, &part.blocks, &mut self.outgoing);
                mapped.map_err(|error| Error::Lost(error.to_string()))?;
            } else if has_put {
                let blocks = part.blocks.iter().copied().enumerate();
                self.sending = Some(Payload::new(part.call, call, blocks));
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
        let count = written(self.stream.write(&slices))?;
        let of_frames = count.min(self.outgoing.len());
        self.outgoing.drain(..of_frames);
        if let Some(payload) = &mut self.sending {
            payload.advance(&calls[payload.call], count - of_frames, |_, _| {});
        }
        self.sending.take_if(|payload| payload.is_done());
        Ok(())
    }

    /// Reads what has arrived, up to a limit or to the first event.
    pub fn read<P: Piece>(
        &mut self,
        session: &mut Session,
        calls: &mut Calls<P>,
    ) -> Result<Option<Event>, Error> {
        for _ in 0..READS_PER_TURN {
            let (mut event, may_have_more) = match self.receiving {
                Some(_) => (None, self.read_payload(calls)?),
                None => self.read_frame(session, calls)?,
            };
            if let Some((head, _, sums)) = self.receiving.take_if(|(_, own, _)| own.is_done()) {
                let is_intact = |at: usize| sums[at].clone().finish() == self.items[at].checksum;
                event = session.settle(&head, &self.items, is_intact, calls);
                self.has_answered = true;
            }
            if event.is_some() || !may_have_more || session.awaited().is_none() {
                return Ok(event);
            }
        }
        Ok(None)
    }

    /// Says that the session will not be resumed, if that can be done at once.
    pub fn say_goodbye(mut self) {
        if !self.has_output() {
            Message::Goodbye.encode(&mut self.outgoing);
            let _ = self.stream.write(&[IoSlice::new(&self.outgoing)]);
        }
    }

    /// Acts on the next frame, and tells whether there was one.
    fn read_frame<P: Piece>(
        &mut self,
        session: &mut Session,
        calls: &mut Calls<P>,
    ) -> Result<(Option<Event>, bool), Error> {
        let awaited = session.awaited().filter(|part| calls[part.call].ask.op().is_some());
        let expected = awaited.map(|part| Message::reply_len(part.blocks.len()));
        let Some(frame) = self.frames.read(&mut self.stream, expected)? else {
            return Ok((None, false));
        };
        let link = self.stream.link();
        let event = match Message::decode(frame, &mut self.items).map_err(Error::from_frame)? {
            Message::Reply(head, items) => {
                let part = session.check_reply(&head, items, calls)?;
                let call = &mut calls[part.call];
                if link != Link::Tcp && matches!(head.op, Op::Put | Op::Get) {
                    let intact = self.stream.unmap(call, &part.blocks, items);
                    session.settle(&head, items, |at| intact[at], calls)
                } else if head.op == Op::Get {
                    let blocks = part.blocks.iter().copied().enumerate();
                    let hits = blocks.filter(|&(at, _)| items[at].status == Status::Ok);
                    let sums = items.iter().map(|item| Checksummer::new(&item.key, item.length));
                    self.receiving =
                        Some((head, Payload::new(part.call, call, hits), sums.collect()));
                    return Ok((None, true));
                } else if self.sending.is_some() && session.is_last_sent(head.id) {
                    return Err(Error::Protocol("it came before the request was sent".into()));
                } else {
                    session.settle(&head, items, |_| true, calls)
                }
            }
            Message::Stats { session: named, id, counters } => {
                Some(session.handle_stats((named, id), counters, link, calls)?)
            }
            Message::Routes { session: named, id, .. } => {
                session.handle_routes((named, id), calls)?;
                None
            }
            Message::Table { session: named, id, routes } => {
                session.handle_table((named, id))?;
                Some(Event::Routes(routes))
            }
            Message::Refusal(refusal) if refusal.code == RefusalCode::LinkFailed => {
                self.stream.handle_link_failure(&refusal.detail);
                return Err(refusal.into());
            }
            other => return Err(unexpected(other)),
        };
        self.has_answered = true;
        Ok((event, true))
    }

    /// Tells whether the stream may have more.
    fn read_payload<P: Piece>(&mut self, calls: &mut Calls<P>) -> Result<bool, Error> {
        let Some((_, payload, sums)) = &mut self.receiving else { return Ok(true) };
        let call = &mut calls[payload.call];
        let mut memory = payload.destinations(call, READ_BYTES);
        let room: usize = memory.iter().map(|slice| slice.len()).sum();
        let count = received(self.stream.read(&mut memory))?;
        let is_summed = !call.is_verified_later();
        payload.advance(call, count, |item, bytes| {
            if is_summed {
                sums[item].update(bytes);
            }
        });
        Ok(count == room)
    }
}
