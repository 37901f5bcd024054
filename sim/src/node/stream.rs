//! A stream link, driven as io_uring drives one: an operation keeps its memory until it completes,
//! and may do so after the core has given up on it.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use kvdock_core::stream::{Segment, StreamServer, Want};
use kvdock_core::{LinkId, Memory, ShardConfig};
use kvdock_proto::Refusal;
use kvdock_proto::handshake::Authenticated;

use super::{Act, Driver, memory, refuse};
use crate::oracle::{Asked, Claim, Peer};
use crate::packet::Packet;
use crate::record::Mark;
use crate::wire::Wire;
use crate::world::Context;

#[derive(Debug)]
struct Link {
    wire: Wire,
    peer: Peer,
    /// The operation in flight: whether it writes to the host, and its hold on the arena.
    operation: Option<(bool, Claim)>,
    /// A frame that the node has read and not yet acted on.
    unheard: Option<Packet>,
    asked: Option<Asked>,
    written: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct StreamDriver {
    number: u16,
    server: StreamServer,
    arena: Vec<u8>,
    links: BTreeMap<usize, Link>,
    woken: Vec<LinkId>,
}

impl StreamDriver {
    pub fn new(config: ShardConfig, stall_ms: u64) -> Self {
        let (number, arena, links) = (config.shard, memory(&config), BTreeMap::new());
        Self {
            number,
            server: StreamServer::new(config, stall_ms),
            arena,
            links,
            woken: Vec::new(),
        }
    }

    /// False once the link can be closed.
    fn serve(&mut self, id: LinkId, link: &mut Link, context: &mut Context) -> bool {
        loop {
            let want = self.server.want(id);
            if want == Want::Wait {
                let Some(woken) = self.woken.iter().position(|&other| other == id) else {
                    return true;
                };
                self.woken.swap_remove(woken);
                self.step(id, link, context, |server, arena| server.resume(id, arena));
                continue;
            }
            if link.operation.is_none() {
                if want == Want::Close {
                    return false;
                }
                let is_write = want == Want::Write;
                let claim = context.oracle.claim(self.number, self.ranges(id), !is_write);
                link.operation = Some((is_write, claim));
            }
            // Being cancelled takes time, and the operation can still move bytes meanwhile.
            if want == Want::Close && context.one_in(2) {
                return true;
            }
            let is_write = matches!(link.operation, Some((true, _)));
            let moved =
                if is_write { self.write(id, link, context) } else { self.read(id, link, context) };
            if moved == 0 && want != Want::Close && !link.wire.has_host_left() {
                return true;
            }
            if let Some((_, claim)) = link.operation.take() {
                context.oracle.release(claim, &self.ranges(id));
            }
            if moved == 0 {
                self.server.handle_hang_up(id);
                continue;
            }
            if want == Want::Close && !is_write {
                context.record.mark(Mark::LandedAfterClose);
            }
            self.step(id, link, context, |server, arena| server.handle_progress(id, moved, arena));
        }
    }

    fn step(
        &mut self,
        id: LinkId,
        link: &mut Link,
        context: &mut Context,
        act: impl FnOnce(&mut StreamServer, &Vec<u8>),
    ) {
        let (before, was_held_back) =
            (context.oracle.usage(self.server.shard()), self.server.is_held_back(id));
        let received = self.server.shard().usage(link.peer.tenant).received;
        act(&mut self.server, &self.arena);
        context.check_usage(&before, self.server.shard(), link.peer.tenant);
        if self.server.is_held_back(id) {
            return context.record.mark(Mark::HeldBack);
        }
        let has_lapsed =
            was_held_back && self.server.shard().usage(link.peer.tenant).received == received;
        if let Some(packet) = link.unheard.take().filter(|_| !has_lapsed) {
            link.asked = context.oracle.node_receives(&mut link.peer, &packet);
            if let Some(asked) = link.asked.as_ref().filter(|_| packet.payload().is_empty()) {
                context.oracle.payload_lands(&link.peer, asked, &[]);
            }
        }
    }

    fn ranges(&mut self, id: LinkId) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        let _ = self.server.segments(id, |segment| {
            if let Segment::Arena(range) = segment {
                ranges.push(range);
            }
            ControlFlow::Continue(())
        });
        ranges
    }

    fn read(&mut self, id: LinkId, link: &mut Link, context: &mut Context) -> usize {
        let arrived = link.wire.arrived(context);
        let (lane, is_live) = (&mut link.wire.up, self.server.want(id) != Want::Close);
        let Some(packet) = lane.packets.front().filter(|_| arrived > 0) else { return 0 };
        let mut bytes = &packet.bytes[lane.offset..][..arrived];
        let _ = self.server.segments(id, |segment| {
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
                link.asked.as_ref().filter(|_| is_live && !packet.payload().is_empty())
        {
            context.oracle.payload_lands(&link.peer, asked, packet.payload());
        }
        moved
    }

    fn write(&mut self, id: LinkId, link: &mut Link, context: &mut Context) -> usize {
        if !link.wire.has_room() || link.wire.has_host_left() {
            return 0;
        }
        let (before, mut room) = (link.written.len(), context.chunk());
        let _ = self.server.segments(id, |segment| {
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
            context.oracle.node_sends(
                &mut link.peer,
                link.asked.take(),
                &packet,
                &mut context.record,
            );
            link.wire.send(packet, context);
        }
        moved
    }
}

impl Driver for StreamDriver {
    fn admit(
        &mut self,
        wire: Wire,
        host: Authenticated,
        context: &mut Context,
    ) -> Result<(), Box<(Wire, Refusal)>> {
        let hello = *host.hello();
        match self.server.admit(host, kvdock_core::LinkMode::Streamed) {
            Ok(id) => {
                let peer = context.oracle.node_admits(&hello);
                self.links.insert(
                    id.0,
                    Link {
                        wire,
                        peer,
                        operation: None,
                        unheard: None,
                        asked: None,
                        written: Vec::new(),
                    },
                );
                Ok(())
            }
            Err(refusal) => Err(Box::new((wire, refusal))),
        }
    }

    fn turn(&mut self, clock: u64, closed: &mut Vec<Wire>, context: &mut Context) {
        self.server.handle_time(clock);
        self.server.retry_held_back();
        self.woken = std::iter::from_fn(|| self.server.poll_woken()).collect();
        let (mut links, mut ended) = (std::mem::take(&mut self.links), Vec::new());
        for (&id, link) in &mut links {
            link.wire.collect(context);
            if self.serve(LinkId(id), link, context) {
                link.wire.deliver(context);
            } else {
                ended.push((id, self.server.close(LinkId(id))));
            }
        }
        for (id, end) in ended {
            let Some(Link { wire, .. }) = links.remove(&id) else { continue };
            match end.refusal {
                Some(refusal) if end.can_tell_host => refuse(wire, refusal, closed, context),
                _ => closed.push(wire),
            }
        }
        self.links = links;
    }

    fn with_shard(&mut self, act: Act<'_>, context: &mut Context) {
        self.server.with_shard(|shard| act(shard, &mut self.arena, context));
    }

    fn wires(&mut self) -> Vec<&mut Wire> {
        self.links.values_mut().map(|link| &mut link.wire).collect()
    }

    fn drain(&mut self, _: &mut Context) {
        self.server.drain();
    }
}
