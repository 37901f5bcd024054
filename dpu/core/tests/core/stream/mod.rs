//! A shard behind a byte stream that delivers in pieces of any size.

mod direct;
mod fleet;
mod overlap;

use std::collections::VecDeque;
use std::ops::ControlFlow;

use kvdock_core::flash::IoKind;
use kvdock_core::stream::{Flow, Segment, StreamServer, Wants};
use kvdock_core::{Backing, LinkId, LinkMode, ShardConfig};
use kvdock_proto::handshake::{HostHandshake, NodeHandshake};
use kvdock_proto::{CacheIdentity, Header, Item, Limits, Message, Op};
use kvdock_proto::{RefusalCode, RequestHead, Status};

use crate::disks::{small, with_flash};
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
    budget_ms: u32,
    epoch: u64,
    mode: LinkMode,
    takes_replies: bool,
}

impl Wire {
    fn new(seed: u64) -> Self {
        Self::with(config(16), seed)
    }

    fn with(config: ShardConfig, seed: u64) -> Self {
        Self::in_mode(LinkMode::Streamed, config, seed)
    }

    fn in_mode(mode: LinkMode, config: ShardConfig, seed: u64) -> Self {
        let arena = vec![0; config.driver_bytes().try_into().unwrap()];
        let mut server = StreamServer::new(config, STALL_MS);
        server.handle_time(0);
        let (rng, to_node, to_host) = (fastrand::Rng::with_seed(seed), VecDeque::new(), Vec::new());
        let (link, next_id, budget_ms) = (LinkId(0), 0, 5000);
        let mut wire = Self {
            server,
            arena,
            link,
            to_node,
            to_host,
            rng,
            next_id,
            budget_ms,
            mode,
            epoch: 1,
            takes_replies: true,
        };
        wire.connect();
        wire
    }

    fn connect(&mut self) {
        let [mut hello, mut challenge, mut proof] = [const { Vec::new() }; 3];
        let mut host = HostHandshake::start(token(0), 0, Limits::WIDEST, None, [1; 32], &mut hello);
        let node = NodeHandshake::start(&hello, [2; 32], &mut challenge).unwrap();
        host.handle_frame(&challenge, &mut proof).unwrap();
        self.link =
            self.server.admit(node.finish(&proof, |_| Some(token(0))).unwrap(), self.mode).unwrap();
        self.queue(&Message::Register(0, Box::new(CacheIdentity::opaque("a", "model"))));
        self.pump();
        host.handle_frame(&std::mem::take(&mut self.to_host), &mut Vec::new()).unwrap().unwrap();
    }

    fn queue(&mut self, message: &Message<'_>) {
        let mut frame = Vec::new();
        message.encode(&mut frame);
        self.to_node.extend(frame);
    }

    fn request(&mut self, op: Op, blocks: &[Block]) {
        self.next_id += 1;
        let (id, ack_watermark, epoch, budget_ms) = (self.next_id, 1, self.epoch, self.budget_ms);
        let (reserve_ms, namespace, flag) = (0, 0, false);
        let head =
            RequestHead { id, ack_watermark, epoch, budget_ms, reserve_ms, namespace, op, flag };
        let items: Vec<Item> = blocks.iter().map(|block| block.item).collect();
        self.queue(&Message::Request(head, &items));
        if op == Op::Put && self.mode == LinkMode::Streamed {
            self.to_node.extend(blocks.iter().flat_map(|block| &block.bytes));
        }
    }

    /// Moves a random number of bytes the way that the server wants. False if it cannot.
    fn trickle(&mut self) -> bool {
        let wants = self.wants();
        let can_read = wants.read && !self.to_node.is_empty();
        let is_write = wants.write && self.takes_replies && !(can_read && self.rng.bool());
        if !is_write && !can_read {
            return false;
        }
        let flow = if is_write { Flow::Out } else { Flow::In };
        let mut allowed = self.rng.usize(1..3000);
        if !is_write {
            allowed = allowed.min(self.to_node.len());
        }
        let mut moved = 0;
        let _ = self.server.segments(self.link, flow, |segment| {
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
        self.server.handle_progress(self.link, flow, moved, &self.arena);
        true
    }

    fn wants(&self) -> Wants {
        self.server.wants(self.link)
    }

    fn stat(&self, name: &str) -> u64 {
        let stats = self.server.shard().stats(0);
        stats.into_iter().find(|(own, _)| own == name).map_or(0, |(_, n)| n)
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

    /// Ends all flash I/O. Reads bring nothing, so they miss.
    fn run_flash(&mut self) {
        self.server.with_shard(|shard| {
            while let Some(io) = shard.poll_flash(&mut self.arena) {
                shard.handle_flash_end(io.id, io.kind != IoKind::Read, &mut self.arena);
            }
        });
    }

    fn close(&mut self) -> Option<RefusalCode> {
        assert!(self.wants().close);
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

#[test]
fn a_stall_is_counted_from_the_last_progress() {
    let mut wire = Wire::new(0);
    (1..=20).for_each(|tick| wire.server.handle_time(tick * 100));
    wire.request(Op::Put, &[block(1)]);
    wire.to_node.pop_back();
    wire.pump();
    (21..=25).for_each(|tick| wire.server.handle_time(tick * 100));
    assert!(wire.wants().read);
    wire.server.handle_time(2650);
    assert_eq!(wire.close(), Some(RefusalCode::Stalled));
}

#[test]
fn a_host_that_leaves_between_requests_has_done_no_wrong() {
    for says_goodbye in [true, false] {
        let mut wire = Wire::new(0);
        wire.queue(&Message::StatsQuery { id: 1 });
        wire.pump();
        assert!(matches!(
            Message::decode(&wire.to_host, &mut Vec::new()),
            Ok(Message::Stats { .. })
        ));
        if says_goodbye {
            wire.queue(&Message::Goodbye);
            wire.pump();
        } else {
            wire.server.handle_hang_up(wire.link);
        }
        assert!(wire.server.has_connections() && wire.close().is_none());
        assert!(!wire.server.has_connections());
        assert!(
            wire.server.shard().stats(0).contains(&("sessions".into(), u64::from(!says_goodbye)))
        );
    }
}

#[test]
fn an_abort_can_tell_only_a_host_that_is_not_being_sent_to() {
    for is_replying in [true, false] {
        let mut wire = Wire::new(0);
        wire.request(Op::Get, &[block(1)]);
        while is_replying && !wire.wants().write {
            wire.trickle();
        }
        wire.server.abort();
        let closed = wire.server.close(wire.link);
        assert_eq!(closed.refusal, Some(RefusalCode::ShuttingDown.into()));
        assert_eq!((closed.can_tell_host, wire.server.poll_woken()), (!is_replying, None));
    }
}

#[test]
fn a_wait_for_a_slower_tier_is_no_stall_and_ends_with_a_reply() {
    for is_closed_meanwhile in [false, true] {
        let mut wire = Wire::with(
            ShardConfig { backing: Backing::Journal, max_in_flight: 1, ..config(16) },
            0,
        );
        wire.request(Op::Invalidate, &[block(1)]);
        wire.pump();
        (1..=10).for_each(|tick| wire.server.handle_time(tick * 100));
        wire.server.resume(wire.link, &wire.arena);
        assert_eq!((wire.wants().write, wire.server.poll_woken()), (false, None));
        assert!(!wire.server.is_paused(wire.link));
        wire.server.with_shard(|shard| shard.handle_invalidated(1));
        assert_eq!(wire.server.poll_woken(), Some(wire.link));
        if is_closed_meanwhile {
            wire.server.close(wire.link);
            // Its one request must be free again.
            wire.connect();
            wire.request(Op::Lookup, &[block(1)]);
        } else {
            wire.server.resume(wire.link, &wire.arena);
        }
        wire.pump();
        assert_eq!(wire.reply().0, [Status::Absent]);
    }
}

/// A put that waits for flash to take the blocks before it.
fn held_back(budget_ms: u32) -> Wire {
    let mut wire = Wire::with(with_flash(16, &[400]), 0);
    wire.run_flash();
    wire.request(Op::Put, &[0, 1, 2, 3, 4].map(small));
    wire.budget_ms = budget_ms;
    wire.request(Op::Put, &[small(5)]);
    wire.pump();
    wire.reply();
    assert!(wire.server.is_paused(wire.link) && wire.wants() == Wants::default());
    wire
}

#[test]
fn a_request_that_is_paused_is_offered_again_until_its_time_is_up() {
    let mut wire = held_back(5000);
    wire.server.with_shard(|_| ());
    assert_eq!(wire.server.poll_woken(), None);
    wire.run_flash();
    assert_eq!(wire.server.poll_woken(), Some(wire.link));
    wire.server.resume(wire.link, &wire.arena);
    wire.pump();
    assert_eq!(wire.reply().0, [Status::Ok]);

    // After half of its time it makes do with the memory that there is.
    let mut wire = held_back(400);
    for (now, is_paused) in [(100, true), (200, true), (300, false)] {
        wire.server.handle_time(now);
        assert_eq!(wire.server.poll_woken(), Some(wire.link));
        wire.server.resume(wire.link, &wire.arena);
        assert_eq!(wire.server.is_paused(wire.link), is_paused);
    }

    let mut wire = held_back(200);
    wire.server.handle_time(350);
    wire.server.resume(wire.link, &wire.arena);
    assert_eq!(wire.server.close(wire.link).refusal, Some(RefusalCode::TimedOut.into()));

    let mut wire = held_back(200);
    wire.server.close(wire.link);
    wire.run_flash();
    assert_eq!(wire.server.poll_woken(), None);
}

#[test]
fn a_connection_that_closes_as_its_wait_ends_leaks_no_pin() {
    let mut wire = Wire::with(with_flash(16, &[400]), 0);
    for name in 0..30 {
        wire.run_flash();
        wire.server.handle_time(name * 100);
        wire.request(Op::Put, &[small(name)]);
        wire.pump();
    }
    wire.server.handle_time(3000);
    wire.request(Op::Get, &[small(0), small(29)]);
    wire.pump();
    wire.run_flash();
    assert_eq!(wire.server.poll_woken(), Some(wire.link));
    wire.server.abort();
    wire.close();
}
