//! Drives one real shard: its connections, and a drive that answers at once.

use std::collections::BTreeMap;
use std::io::{ErrorKind, IoSlice, IoSliceMut};
use std::ops::ControlFlow;

use kvdock::router::Stream;
use kvdock_core::flash::IoKind;
use kvdock_core::stream::{Flow, Segment, StreamServer};
use kvdock_core::{Departure, LinkId, LinkMode, Memory, ShardConfig};
use kvdock_proto::handshake::Authenticated;
use kvdock_proto::{Header, Message, Move, Refusal, RefusalCode, Status};

use super::context::Context;
use super::network::End;
use crate::drive::Drive;
use crate::node::narrow;
use crate::packet::Packet;
use crate::recorder::Recorder;

const STALL_MS: u64 = 3000;

#[derive(Debug)]
pub struct ShardDriver {
    pub server: StreamServer,
    /// The node's number, and the shard's.
    place: (usize, u16),
    arena: Vec<u8>,
    ends: BTreeMap<usize, End>,
    /// By link, the last reply that the oracle has seen.
    shown: BTreeMap<usize, u64>,
    /// By link, what has come of the frame that is being read.
    frames: BTreeMap<usize, Vec<u8>>,
}

impl ShardDriver {
    pub fn new(node: usize, config: ShardConfig) -> Self {
        let (place, arena) = ((node, config.shard), vec![0; narrow(config.driver_bytes())]);
        let (ends, shown, frames) = Default::default();
        Self { server: StreamServer::new(config, STALL_MS), place, arena, ends, shown, frames }
    }

    pub fn admit(&mut self, end: End, host: Authenticated, context: &mut Context) {
        match self.server.admit(host, LinkMode::Streamed) {
            Ok(link) => {
                self.shown.remove(&link.0);
                self.frames.remove(&link.0);
                self.ends.insert(link.0, end);
            }
            Err(refusal) => refuse(end, refusal, context),
        }
    }

    pub fn turn(&mut self, context: &mut Context) {
        self.server.handle_time(context.now);
        self.server.with_shard(|shard| shard.work(&mut self.arena));
        while let Some(link) = self.server.poll_woken() {
            self.step(link, context, |server, arena| server.resume(link, arena));
        }
        for link in self.ends.keys().copied().map(LinkId).collect::<Vec<_>>() {
            while [Flow::Out, Flow::In].into_iter().any(|flow| self.move_bytes(link, flow, context))
            {
            }
            if self.server.wants(link).close
                && let Some(end) = self.ends.remove(&link.0)
                && let closed = self.server.close(link)
                && let Some(refusal) = closed.refusal.filter(|_| closed.can_tell_host)
            {
                refuse(end, refusal, context);
            }
        }
    }

    pub fn pump(&mut self, recorder: &mut Recorder) {
        let Self { server, arena, place, .. } = self;
        server.with_shard(|shard| recorder.pump(place.1, shard, arena));
    }

    pub fn poll_departures(&mut self) -> Vec<Departure> {
        self.server.with_shard(|shard| shard.poll_departures(&self.arena))
    }

    pub fn handle_move(&mut self, head: &Move, bytes: &[u8]) -> Status {
        self.server.with_shard(|shard| shard.handle_move(head, bytes, &mut self.arena))
    }

    pub fn run_flash(&mut self, drive: &mut Drive) {
        let memory = &mut self.arena;
        self.server.with_shard(|shard| {
            while let Some(io) = shard.poll_flash(memory) {
                let is_done = match io.kind {
                    IoKind::Read => drive.read(narrow(io.offset), &io.pieces, memory),
                    IoKind::Write => {
                        drive.write(narrow(io.offset), &Drive::gather(&io.pieces, memory))
                    }
                    IoKind::Flush => {
                        drive.end_flush(drive.begin_flush());
                        true
                    }
                };
                shard.handle_flash_end(io.id, is_done, memory);
            }
            shard.work(memory);
        });
    }

    /// Reads or writes the connection's next segment. False if nothing moved.
    fn move_bytes(&mut self, link: LinkId, flow: Flow, context: &mut Context) -> bool {
        let (wants, mut moved) = (self.server.wants(link), Ok(0));
        let Some(end) = self.ends.get_mut(&link.0) else { return false };
        if !wants.has(flow) || (flow == Flow::In && !end.is_readable()) {
            return false;
        }
        let _ = self.server.segments(link, flow, |segment| {
            let (mut dropped, is_frame) = (Vec::new(), matches!(segment, Segment::Frame(_)));
            let memory = match segment {
                Segment::Frame(frame) => frame,
                Segment::Arena(range) => self.arena.bytes_mut(range),
                Segment::Discard(count) => {
                    dropped.resize(count, 0);
                    &mut dropped
                }
            };
            moved = match flow {
                Flow::Out => end.write(&[IoSlice::new(memory)]),
                Flow::In => end.read(&mut [IoSliceMut::new(memory)]),
            };
            if let (Flow::In, true, Ok(count)) = (flow, is_frame, &moved) {
                self.frames.entry(link.0).or_default().extend(&memory[..*count]);
            }
            ControlFlow::Break(())
        });
        match moved {
            Ok(count @ 1..) => {
                self.show_request(link, context);
                self.step(link, context, |server, arena| {
                    server.handle_progress(link, flow, count, arena)
                })
            }
            Ok(0) if flow == Flow::In => {
                self.step(link, context, |server, arena| server.handle_input_end(link, arena))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            _ => self.server.handle_hang_up(link),
        }
        true
    }

    /// Shows the oracle a request as soon as it is whole, since others may be answered first.
    fn show_request(&mut self, link: LinkId, context: &mut Context) {
        let frame = self.frames.entry(link.0).or_default();
        if Header::bytes_wanted(frame) == Ok(frame.len()) {
            if let Ok(Message::Request(head, _)) = Message::decode(frame, &mut Vec::new()) {
                context.oracle.node_reads(self.place, link, head.id);
            }
            frame.clear();
        }
    }

    /// Shows the oracle a reply as soon as it is made, since it may never be sent.
    fn step(
        &mut self,
        link: LinkId,
        context: &mut Context,
        act: impl FnOnce(&mut StreamServer, &Vec<u8>),
    ) {
        act(&mut self.server, &self.arena);
        if self.server.is_paused(link) && self.server.nap_ms() < kvdock_core::Shard::TICK_MS {
            context.tally.mark("node.throttled");
        }
        let _ = self.server.segments(link, Flow::Out, |segment| {
            if let Segment::Frame(frame) = segment
                && let Ok(Message::Reply(head, items)) = Message::decode(frame, &mut Vec::new())
                && self.shown.insert(link.0, head.id) != Some(head.id)
            {
                let end = &self.ends[&link.0];
                context.oracle.node_replies((self.place, link), end, &head, items, context.now);
            }
            ControlFlow::Break(())
        });
    }
}

pub fn refuse(mut end: End, refusal: Refusal, context: &mut Context) {
    if refusal.code == RefusalCode::OverLimit {
        context.tally.mark("refusal.over_limit");
    }
    let _ = end.write(&[IoSlice::new(&Packet::of(&Message::Refusal(refusal)).bytes)]);
}
