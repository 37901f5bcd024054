//! One shard and its links, behind the same server as in `kvdockd`.
//!
//! A stream's operation keeps its memory until it completes, and may do so after the core has given
//! up on it. That asks more of the core than a socket does, and as much as a device's copy.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::ops::{ControlFlow, Range};

use kvdock_core::stream::{Flow, Segment, StreamServer};
use kvdock_core::{LinkId, LinkMode, Memory, Shard, ShardConfig};
use kvdock_proto::handshake::Authenticated;
use kvdock_proto::{Message, Refusal};

use super::direct::{End, Engine};
use super::{narrow, refuse};
use crate::oracle::{Asked, Claim, Peer};
use crate::packet::Packet;
use crate::record::Mark;
use crate::wire::Wire;
use crate::world::Context;

#[derive(Debug)]
pub(super) struct Socket {
    pub wire: Wire,
    pub peer: Peer,
    /// By flow, the hold on the arena of the operation in flight.
    operations: [Option<Claim>; 2],
    /// A frame that the node has read and not yet acted on.
    pub unheard: Option<Packet>,
    /// The requests in flight.
    pub asked: VecDeque<Asked>,
    pub written: Vec<u8>,
}

impl Socket {
    pub fn send(&mut self, packet: Packet, context: &mut Context) {
        let is_reply = matches!(packet.message(&mut Vec::new()), Some(Message::Reply(..)));
        let asked = is_reply.then(|| self.asked.pop_front()).flatten();
        context.oracle.node_sends(&mut self.peer, asked, &packet, &mut context.record);
        self.wire.send(packet, context);
    }
}

#[derive(Debug)]
pub(super) struct ShardDriver {
    number: u16,
    mode: LinkMode,
    server: StreamServer,
    arena: Vec<u8>,
    links: BTreeMap<usize, (Socket, Engine)>,
}

impl ShardDriver {
    pub fn new(config: ShardConfig, mode: LinkMode, stall_ms: u64) -> Self {
        let (number, arena) = (config.shard, vec![0; narrow(config.driver_bytes())]);
        Self {
            number,
            mode,
            server: StreamServer::new(config, stall_ms),
            arena,
            links: BTreeMap::new(),
        }
    }

    /// Takes a connection over, or gives it back with the reason.
    pub fn admit(
        &mut self,
        wire: Wire,
        host: Authenticated,
        context: &mut Context,
    ) -> Result<(), Box<(Wire, Refusal)>> {
        let hello = *host.hello();
        let id = match self.server.admit(host, self.mode) {
            Ok(id) => id,
            Err(refusal) => return Err(Box::new((wire, refusal))),
        };
        let link = Socket {
            wire,
            peer: context.oracle.node_admits(&hello),
            operations: [None, None],
            unheard: None,
            asked: VecDeque::new(),
            written: Vec::new(),
        };
        self.links.insert(id.0, (link, Engine::default()));
        Ok(())
    }

    /// Moves the links on, and hands back those that it has closed.
    pub fn turn(&mut self, clock: u64, closed: &mut Vec<Wire>, context: &mut Context) {
        self.server.handle_time(clock);
        let mut links = std::mem::take(&mut self.links);
        while let Some(id) = self.server.poll_woken() {
            if let Some((link, _)) = links.get_mut(&id.0) {
                self.step(id, link, context, |server, arena, _, _| server.resume(id, arena));
            }
        }
        for (id, (mut link, mut engine)) in links {
            link.wire.collect(context);
            let is_open = match self.mode {
                LinkMode::Streamed => self.serve_stream(LinkId(id), &mut link, context),
                LinkMode::NodeInitiated => {
                    self.serve_direct(LinkId(id), &mut link, &mut engine, context)
                }
            };
            if is_open {
                link.wire.deliver(context);
                self.links.insert(id, (link, engine));
                continue;
            }
            let end = self.server.close(LinkId(id));
            match end.refusal.filter(|_| end.can_tell_host) {
                Some(refusal) => refuse(link.wire, refusal, closed, context),
                None => closed.push(link.wire),
            }
        }
    }

    pub fn with_shard(&mut self, act: impl FnOnce(&mut Shard, &mut Vec<u8>)) {
        self.server.with_shard(|shard| act(shard, &mut self.arena));
    }

    pub fn wires(&mut self) -> impl Iterator<Item = &mut Wire> {
        self.links.values_mut().map(|(link, _)| &mut link.wire)
    }

    pub fn drain(&mut self) {
        self.server.drain();
    }

    /// False once the link can be closed.
    fn serve_direct(
        &mut self,
        id: LinkId,
        link: &mut Socket,
        engine: &mut Engine,
        context: &mut Context,
    ) -> bool {
        engine.run(&mut self.arena, self.server.wants(id).close, context);
        while !self.server.wants(id).close {
            let shard = self.number;
            let step = self.step(id, link, context, |server, arena, link, context| {
                server.step_direct(id, &mut End { engine, link, shard, context }, arena)
            });
            match step {
                Ok(_) => {}
                Err(_) if link.wire.has_host_left() => self.server.handle_hang_up(id),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                Err(error) => self.server.handle_link_failure(id, error.to_string()),
            }
        }
        !engine.is_idle()
    }

    /// False once the link can be closed.
    fn serve_stream(&mut self, id: LinkId, link: &mut Socket, context: &mut Context) -> bool {
        // Reads mostly come first, so that requests overlap.
        let flows = if context.one_in(4) { [Flow::Out, Flow::In] } else { [Flow::In, Flow::Out] };
        while flows.into_iter().any(|flow| self.operate(id, flow, link, context)) {}
        !self.server.wants(id).close || link.operations.iter().any(Option::is_some)
    }

    /// Starts an operation if one is wanted. True if one has ended.
    fn operate(
        &mut self,
        id: LinkId,
        flow: Flow,
        link: &mut Socket,
        context: &mut Context,
    ) -> bool {
        let (wants, operation) = (self.server.wants(id), &mut link.operations[flow as usize]);
        if operation.is_none() && wants.has(flow) {
            *operation =
                Some(context.oracle.claim(self.number, self.ranges(id, flow), flow == Flow::In));
        }
        // Being cancelled takes time, and the operation can still move bytes meanwhile.
        if operation.is_none() || (wants.close && context.one_in(2)) {
            return false;
        }
        let moved = match flow {
            Flow::In => self.read(id, link, context),
            Flow::Out => self.write(id, link, context),
        };
        if moved == 0 && !wants.close && !link.wire.has_host_left() {
            return false;
        }
        if let Some(claim) = link.operations[flow as usize].take() {
            context.oracle.release(claim, &self.ranges(id, flow));
        }
        if moved > 0 && wants.close && flow == Flow::In {
            context.record.mark(Mark::LandedAfterClose);
        }
        self.step(id, link, context, |server, arena, _, _| match (moved, flow) {
            (0, Flow::In) => server.handle_input_end(id, arena),
            (0, Flow::Out) => server.handle_hang_up(id),
            _ => server.handle_progress(id, flow, moved, arena),
        });
        true
    }

    /// Acts for one link, and tells the oracle if the node has taken its frame in.
    fn step<T>(
        &mut self,
        id: LinkId,
        link: &mut Socket,
        context: &mut Context,
        act: impl FnOnce(&mut StreamServer, &Vec<u8>, &mut Socket, &mut Context) -> T,
    ) -> T {
        let before = context.oracle.usage(self.server.shard());
        let result = act(&mut self.server, &self.arena, link, context);
        context.check_usage(&before, self.server.shard(), link.peer.tenant);
        if self.server.is_paused(id) {
            context.record.mark(Mark::HeldBack);
        } else if let Some(packet) = link.unheard.take()
            && let Some(asked) = context.oracle.node_receives(&mut link.peer, &packet)
        {
            if packet.payload().is_empty() {
                context.oracle.payload_lands(&link.peer, &asked, &[]);
            }
            if !link.asked.is_empty() {
                context.record.mark(Mark::Overlapped);
            }
            link.asked.push_back(asked);
        }
        result
    }

    fn ranges(&mut self, id: LinkId, flow: Flow) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        let _ = self.server.segments(id, flow, |segment| {
            if let Segment::Arena(range) = segment {
                ranges.push(range);
            }
            ControlFlow::Continue(())
        });
        ranges
    }

    fn read(&mut self, id: LinkId, link: &mut Socket, context: &mut Context) -> usize {
        let arrived = link.wire.arrived(context);
        let (lane, is_live) = (&mut link.wire.up, !self.server.wants(id).close);
        let Some(packet) = lane.packets.front().filter(|_| arrived > 0) else { return 0 };
        let mut bytes = &packet.bytes[lane.offset..][..arrived];
        let _ = self.server.segments(id, Flow::In, |segment| {
            let mut take =
                |count: usize| bytes.split_off(..count.min(bytes.len())).unwrap_or_default();
            let memory = match segment {
                Segment::Frame(frame) => frame,
                Segment::Arena(range) => self.arena.bytes_mut(range),
                Segment::Discard(count) => {
                    take(count);
                    return ControlFlow::Continue(());
                }
            };
            let taken = take(memory.len());
            memory[..taken.len()].copy_from_slice(taken);
            ControlFlow::Continue(())
        });
        let moved = arrived - bytes.len();
        if is_live && lane.offset + moved == packet.frame_len {
            link.unheard = Some(packet.clone());
        }
        if let Some(packet) = lane.advance(moved)
            && let Some(asked) =
                link.asked.back().filter(|_| is_live && !packet.payload().is_empty())
        {
            context.oracle.payload_lands(&link.peer, asked, packet.payload());
        }
        moved
    }

    fn write(&mut self, id: LinkId, link: &mut Socket, context: &mut Context) -> usize {
        if !link.wire.has_room() || link.wire.has_host_left() {
            return 0;
        }
        let (before, mut room) = (link.written.len(), context.chunk());
        let _ = self.server.segments(id, Flow::Out, |segment| {
            let memory = match segment {
                Segment::Frame(frame) => frame,
                Segment::Arena(range) => self.arena.bytes_mut(range),
                Segment::Discard(_) => panic!("a write has nothing to discard"),
            };
            let count = memory.len().min(room);
            link.written.extend_from_slice(&memory[..count]);
            room -= count;
            ControlFlow::Continue(())
        });
        let moved = link.written.len() - before;
        if let Some(packet) = Packet::cut(&mut link.written) {
            link.send(packet, context);
        }
        moved
    }
}
