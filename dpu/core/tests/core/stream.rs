//! A shard behind a byte stream that delivers in pieces of any size.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use kvdock_core::LinkId;
use kvdock_core::stream::{Segment, StreamServer, Want};
use kvdock_proto::handshake::{HostHandshake, NodeHandshake};
use kvdock_proto::{CacheIdentity, Header, Item, Limits, Message, Op};
use kvdock_proto::{RefusalCode, RequestHead, Status};

use crate::rig::{Block, PAGE, as_usize, block, block_version, config, token};

const STALL_MS: u64 = 500;

struct Wire {
    server: StreamServer,
    arena: Vec<u8>,
    link: LinkId,
    to_node: VecDeque<u8>,
    to_host: Vec<u8>,
    rng: fastrand::Rng,
    next_id: u64,
}

impl Wire {
    fn new(seed: u64) -> Self {
        let mut server = StreamServer::new(config(16), STALL_MS);
        server.handle_time(0);
        let [mut hello, mut challenge, mut proof] = [const { Vec::new() }; 3];
        let mut host = HostHandshake::start(token(0), 0, Limits::WIDEST, None, [1; 32], &mut hello);
        let node = NodeHandshake::start(&hello, [2; 32], &mut challenge).unwrap();
        host.handle_frame(&challenge, &mut proof).unwrap();
        let link = server.admit(node.finish(&proof, |_| Some(token(0))).unwrap()).unwrap();
        let (arena, rng) = (vec![0; 16 * PAGE as usize], fastrand::Rng::with_seed(seed));
        let (to_node, to_host) = (VecDeque::new(), Vec::new());
        let mut wire = Self { server, arena, link, to_node, to_host, rng, next_id: 0 };
        wire.queue(&Message::Register(0, Box::new(CacheIdentity::opaque("a", "model"))));
        wire.pump();
        host.handle_frame(&std::mem::take(&mut wire.to_host), &mut Vec::new()).unwrap().unwrap();
        wire
    }

    fn queue(&mut self, message: &Message<'_>) {
        let mut frame = Vec::new();
        message.encode(&mut frame);
        self.to_node.extend(frame);
    }

    fn request(&mut self, op: Op, blocks: &[Block]) {
        self.next_id += 1;
        let (id, floor, epoch, budget_ms) = (self.next_id, 1, 1, 5000);
        let (lease_ms, namespace, defer_commit) = (0, 0, false);
        let head =
            RequestHead { id, floor, epoch, budget_ms, lease_ms, namespace, op, defer_commit };
        let items: Vec<Item> = blocks.iter().map(|block| block.item).collect();
        self.queue(&Message::Request(head, &items));
        if op == Op::Put {
            self.to_node.extend(blocks.iter().flat_map(|block| &block.bytes));
        }
    }

    /// Moves a random number of bytes the way that the server wants. False if it cannot.
    fn trickle(&mut self) -> bool {
        let is_write = match self.server.want(self.link) {
            Want::Write => true,
            Want::Read if !self.to_node.is_empty() => false,
            _ => return false,
        };
        let mut allowed = self.rng.usize(1..3000);
        if !is_write {
            allowed = allowed.min(self.to_node.len());
        }
        let mut moved = 0;
        let _ = self.server.segments(self.link, |segment| {
            let mut dropped = Vec::new();
            let memory = match segment {
                Segment::Frame(frame) => frame,
                Segment::Arena(range) => &mut self.arena[as_usize(range)],
                Segment::Discard(length) => {
                    dropped.resize(length, 0);
                    &mut dropped
                }
            };
            for byte in memory.iter_mut().take(allowed - moved) {
                match is_write {
                    true => self.to_host.push(*byte),
                    false => *byte = self.to_node.pop_front().unwrap(),
                }
                moved += 1;
            }
            ControlFlow::Continue(())
        });
        self.server.handle_progress(self.link, moved, &self.arena);
        true
    }

    fn pump(&mut self) {
        while self.trickle() {}
    }

    /// The next reply's statuses and payload.
    fn reply(&mut self) -> (Vec<Status>, Vec<u8>) {
        let frame: Vec<u8> =
            self.to_host.drain(..Header::bytes_wanted(&self.to_host).unwrap()).collect();
        let mut items = Vec::new();
        Message::decode(&frame, &mut items).unwrap();
        let payload = self.to_host.drain(..Header::decode(&frame).unwrap().payload_len() as usize);
        (items.iter().map(|item| item.status).collect(), payload.collect())
    }

    fn close(&mut self) -> Option<RefusalCode> {
        assert_eq!(self.server.want(self.link), Want::Close);
        let refusal = self.server.close(self.link).refusal;
        let stats = self.server.with_shard(|shard| shard.stats(0));
        assert!(stats.contains(&("pinned_bytes".into(), 0)), "{stats:?}");
        refusal.map(|refusal| refusal.code)
    }
}

#[test]
fn pipelined_requests_survive_any_cutting_of_the_stream() {
    for seed in 0..50 {
        let mut wire = Wire::new(seed);
        let (odd, empty) = (block_version(2, 5001, 0), block_version(3, 0, 0));
        wire.request(Op::Put, &[block(1), empty.clone()]);
        wire.request(Op::Put, &[block_version(1, PAGE, 9), odd.clone()]);
        wire.request(Op::Get, &[odd.clone(), block(4), empty, block(1)]);
        wire.pump();
        assert_eq!(wire.reply().0, [Status::Ok, Status::Ok]);
        assert_eq!(wire.reply().0, [Status::Exists, Status::Ok]);
        let (statuses, payload) = wire.reply();
        assert_eq!(statuses, [Status::Ok, Status::Absent, Status::Ok, Status::Ok]);
        assert!(payload == [odd.bytes, block(1).bytes].concat());
    }
}

#[test]
fn a_stream_that_ends_inside_a_request_stores_nothing() {
    for seed in 0..50 {
        let mut wire = Wire::new(seed);
        wire.request(Op::Put, &[block(1), block(2)]);
        let length = wire.to_node.len();
        wire.to_node.truncate(wire.rng.usize(1..if seed % 2 == 0 { length } else { 200 }));
        wire.pump();
        wire.server.handle_hang_up(wire.link);
        assert_eq!(wire.close(), Some(RefusalCode::BadFrame));
        assert!(wire.server.with_shard(|shard| shard.stats(0)).contains(&("used_bytes".into(), 0)));
    }
}

#[test]
fn a_host_may_idle_but_not_stall() {
    let mut wire = Wire::new(0);
    (1..=20).for_each(|tick| wire.server.handle_time(tick * 100));
    assert_eq!(wire.server.poll_woken(), None);
    wire.request(Op::Put, &[block(1)]);
    wire.to_node.pop_back();
    wire.pump();
    (21..=27).for_each(|tick| wire.server.handle_time(tick * 100));
    assert_eq!(wire.server.poll_woken(), Some(wire.link));
    assert_eq!(wire.close(), Some(RefusalCode::Stalled));
}

#[test]
fn a_drain_answers_the_request_in_progress_and_no_later_one() {
    let mut wire = Wire::new(0);
    wire.request(Op::Put, &[block(1)]);
    wire.request(Op::Put, &[block(2)]);
    wire.trickle();
    wire.server.drain();
    wire.pump();
    assert_eq!(wire.reply().0, [Status::Ok]);
    assert!(wire.to_host.is_empty());
    assert_eq!(wire.close(), Some(RefusalCode::ShuttingDown));
}

#[test]
fn damage_anywhere_in_a_frame_ends_the_connection_without_a_reply() {
    for seed in 0..300 {
        let mut wire = Wire::new(seed);
        wire.request(Op::Invalidate, &[block(1)]);
        let position = wire.rng.usize(..wire.to_node.len());
        wire.to_node[position] ^= wire.rng.u8(1..);
        wire.pump();
        wire.server.handle_hang_up(wire.link);
        assert!(wire.close().is_some() && wire.to_host.is_empty(), "seed {seed}");
    }
}
