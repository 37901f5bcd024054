//! What is particular to the TCP link.

use std::io::Read;
use std::net::{Shutdown, TcpStream};

use kvdock::{Namespace, Outcome, RefusalCode, Status, Token};
use kvdock_proto::handshake::HandshakeError;
use kvdock_proto::{BlockKey, Item, Message, Op};
use rustix::process::Signal;

use crate::support::node::Node;
use crate::support::raw::{Raw, encode};
use crate::support::{Blocks, assert_contains, assert_loads, assert_stores, chain, wait_until};

/// A raw host stalls for as long as the rest of its test takes, which under emulation is long.
const NO_CUT_OFF: &str = "--stall-timeout 1h";

/// A node of one shard, and a well-behaved host that must not notice what others do to it.
struct Scene {
    node: Node,
    cache: Namespace,
    committed: Blocks,
}

impl Scene {
    fn new(flags: &str) -> Self {
        let timeout = if flags.contains("--stall-timeout") { "" } else { NO_CUT_OFF };
        let node = Node::start(&format!("--links tcp --shards 1 {flags} {timeout}"));
        let cache = node.cache();
        let committed = chain(&cache, 1, 4, 70_000);
        assert_stores(&cache, &committed);
        Self { node, cache, committed }
    }

    /// A raw host that has sent all but the last byte of a put, and that block.
    fn half_written(&self, seed: u32, length: usize) -> (Raw, Blocks) {
        let (mut raw, blocks) = (Raw::connect(&self.node), chain(&self.cache, seed, 1, length));
        let before = self.node.stat("items_received");
        let frame = raw.request(Op::Put, &blocks[0]);
        raw.write(&[&frame, &blocks[0].1[..length - 1]].concat());
        wait_until("the put has begun", || self.node.stat("items_received") > before);
        (raw, blocks)
    }

    #[track_caller]
    fn assert_unharmed(&self) {
        assert_loads(&self.cache, &self.committed);
        assert_stores(
            &self.node.cache(),
            &chain(&self.cache, fastrand::u32(1000..1 << 30), 2, 5000),
        );
        wait_until("nothing is pinned", || self.node.stat("pinned_bytes") == 0);
    }
}

#[test]
fn bad_frames_are_refused_by_cause() {
    let scene = Scene::new("");
    let good = encode(&Message::StatsQuery { id: 1 });
    let edited = |at: usize, byte: u8| [&good[..at], &[byte], &good[at + 1..]].concat();
    let cases = [
        (good[..20].to_vec(), "truncated"),
        (good[..7].to_vec(), "truncated"),
        (edited(2, 9), "unknown protocol version 9"),
        (edited(7, 0x7f), "oversized"),
        (edited(17, 0x55), "fails its checksum"),
        (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n".to_vec(), "not a kvdock frame"),
    ];
    for open in [Raw::dial, Raw::connect] {
        for (bytes, cause) in &cases {
            let mut raw = open(&scene.node);
            raw.write(bytes);
            let _ = raw.socket.shutdown(Shutdown::Write);
            assert_contains(&raw.refusal().to_string(), cause);
            scene.node.process.logged(cause);
        }
    }

    let mut stranger = Raw::dial(&scene.node);
    let unauthenticated = stranger.request(Op::Invalidate, &scene.committed[0]);
    stranger.write(&unauthenticated);
    assert_contains(&stranger.refusal().to_string(), "handshake is out of order");

    let mut greedy = Raw::connect(&scene.node);
    let huge = greedy.frame(Op::Put, &[Item { length: u32::MAX, ..Item::new(BlockKey([1; 32])) }]);
    greedy.write(&huge);
    assert_contains(&greedy.refusal().to_string(), "the payload's length is 4294967295");
    scene.assert_unharmed();
}

#[test]
fn random_bytes_harm_nobody_else() {
    let scene = Scene::new("");
    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..200 {
        let mut raw =
            if round % 2 == 0 { Raw::dial(&scene.node) } else { Raw::connect(&scene.node) };
        let mut bytes = raw.request(Op::Invalidate, &scene.committed[0]);
        let intact = rng.usize(..bytes.len());
        bytes.resize(intact + rng.usize(1..3000), 0);
        bytes[intact..].iter_mut().for_each(|byte| *byte ^= rng.u8(1..));
        raw.write(&bytes);
        let _ = raw.socket.shutdown(Shutdown::Write);
        let code = raw.refusal().code;
        assert!(matches!(code, RefusalCode::BadFrame | RefusalCode::UnsupportedVersion));
    }
    scene.assert_unharmed();
    assert!(scene.node.process.log().lines().count() < 100, "the log was flooded");
}

#[test]
fn a_wrong_token_or_shard_is_refused() {
    let scene = Scene::new("");
    let refusal = |token, shard| match Raw::dial(&scene.node).handshake(token, shard) {
        Err(HandshakeError::Refused(refusal)) => refusal.code,
        other => panic!("{other:?}"),
    };
    assert_eq!(refusal(Token::new("default", [0; 32]).unwrap(), 0), RefusalCode::BadToken);
    assert_eq!(refusal(scene.node.token(), 1), RefusalCode::NoSuchShard);
    scene.node.process.logged("does not accept this token");
    scene.assert_unharmed();
}

#[test]
fn a_writer_that_stalls_is_cut_off() {
    let scene = Scene::new("--stall-timeout 1s");
    let (mut raw, blocks) = scene.half_written(2, 1 << 20);
    assert_eq!(scene.cache.lookup(&[blocks[0].0]).outcomes(), [Outcome::Absent]);
    assert_loads(&scene.cache, &scene.committed);
    assert_eq!(raw.refusal().code, RefusalCode::Stalled);
    scene.node.process.logged("stalled in the middle of a message");
    assert_eq!(scene.cache.store(&blocks).outcomes(), [Outcome::Done]);
    scene.assert_unharmed();
}

#[test]
fn a_reader_that_never_reads_is_cut_off() {
    let scene = Scene::new("--stall-timeout 1s");
    let large = chain(&scene.cache, 2, 1, 8 << 20);
    assert_stores(&scene.cache, &large);
    let mut raw = Raw::connect(&scene.node);
    let get = raw.request(Op::Get, &large[0]);
    raw.write(&get.repeat(30));
    assert_loads(&scene.cache, &large);
    scene.node.process.logged("stalled in the middle of a message");
    scene.assert_unharmed();
    assert_loads(&scene.cache, &large);
}

#[test]
fn a_full_cache_says_so() {
    let scene = Scene::new("--memory 16MiB");
    let writers = [(2, 7 << 20), (3, 6 << 20)].map(|(seed, size)| scene.half_written(seed, size));
    let refused = chain(&scene.cache, 4, 1, 2 << 20);
    let outcome = scene.cache.store(&refused).outcomes()[0];
    assert_eq!(outcome, Outcome::Refused(Status::Full));
    assert_contains(&outcome.to_string(), "the cache is full");
    drop(writers);
    wait_until("there is room", || scene.cache.store(&refused).prefix() == 1);
    scene.assert_unharmed();
}

#[test]
fn connections_past_the_limit_are_refused() {
    let scene = Scene::new("--max-connections 3");
    let idlers: Vec<Raw> = (0..50).map(|_| Raw::dial(&scene.node)).collect();
    let others = [Raw::connect(&scene.node), Raw::connect(&scene.node)];
    let refused = scene.node.client().stats().unwrap_err();
    assert_contains(&refused.to_string(), "no room for another connection");
    assert_loads(&scene.cache, &scene.committed);
    drop((others, idlers));
    scene.node.client().wait_ready(crate::support::TIMEOUT).unwrap();
}

#[test]
fn sigterm_lets_a_request_finish() {
    let mut scene = Scene::new("--drain-timeout 60s");
    let mut idle = Raw::connect(&scene.node);
    let (mut writer, blocks) = scene.half_written(2, 100_000);
    scene.node.process.signal(Signal::TERM);
    assert_eq!(idle.refusal().code, RefusalCode::ShuttingDown);
    writer.write(&blocks[0].1[99_999..]);
    assert_eq!(writer.reply().0.status, Status::Ok);
    assert!(scene.node.process.exit_status().success());
}

#[test]
fn sigterm_does_not_wait_for_ever() {
    let mut scene = Scene::new("--drain-timeout 200ms");
    let (mut writer, _) = scene.half_written(2, 100_000);
    scene.node.process.signal(Signal::TERM);
    assert_eq!(writer.refusal().code, RefusalCode::ShuttingDown);
    assert!(scene.node.process.exit_status().success());
}

#[test]
fn sigterm_lets_a_reply_arrive_ahead_of_unread_requests() {
    let mut scene = Scene::new("--drain-timeout 60s");
    let large = chain(&scene.cache, 2, 1, 20 << 20);
    assert_stores(&scene.cache, &large);
    let (mut idle, mut reader) = (Raw::connect(&scene.node), Raw::connect(&scene.node));
    let get = reader.request(Op::Get, &large[0]);
    reader.write(&get.repeat(2));
    wait_until("the get has begun", || scene.node.stat("items_moving") == 1);
    scene.node.process.signal(Signal::TERM);
    idle.refusal();
    // Small reads keep the node's queue full to the end.
    let slowly = Sips(&reader.socket);
    assert!(crate::support::read_message(slowly).is_some_and(|(_, bytes)| bytes == large[0].1));
    assert!(scene.node.process.exit_status().success());
}

#[test]
fn a_question_is_answered_ahead_of_loads_that_came_before_it() {
    let scene = Scene::new("");
    let mut hosts: Vec<Raw> = (0..9).map(|_| Raw::connect(&scene.node)).collect();
    for host in &mut hosts {
        let lookup = host.request(Op::Lookup, &scene.committed[0]);
        host.write(&lookup);
        host.reply();
    }
    let (asker, loaders) = hosts.split_last_mut().unwrap();
    scene.node.process.signal(Signal::STOP);
    for loader in &mut *loaders {
        let get = loader.request(Op::Get, &scene.committed[0]);
        loader.write(&get);
    }
    asker.write(&encode(&Message::StatsQuery { id: 2 }));
    scene.node.process.signal(Signal::CONT);

    let (frame, _) = crate::support::read_message(&asker.socket).unwrap();
    let mut items = Vec::new();
    let Ok(Message::Stats { counters, .. }) = Message::decode(&frame, &mut items) else { panic!() };
    assert!(counters.contains(&("items_moving".into(), 8)), "{counters:?}");
    assert!(loaders.iter_mut().all(|loader| loader.reply().1 == scene.committed[0].1));
}

struct Sips<'a>(&'a TcpStream);

impl Read for Sips<'_> {
    fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
        let sip = into.len().min(100);
        self.0.read(&mut into[..sip])
    }
}

/// A host of version 1 may send a receipt, as the last release's did after a large load.
#[test]
fn a_reply_that_waits_in_the_socket_outlives_its_block() {
    // The second is more than a socket holds.
    for length in [70_000, 7 << 20] {
        let node = Node::start(&format!("--links tcp --shards 1 --memory 24MiB {NO_CUT_OFF}"));
        let (cache, mut slow) = (node.cache(), Raw::connect(&node));
        let block = chain(&cache, 1, 1, length);
        assert_stores(&cache, &block);
        slow.write(&encode(&Message::Receipt { ack_watermark: 0 }));
        let request = slow.request(Op::Get, &block[0]);
        slow.write(&request);
        slow.socket.peek(&mut [0]).unwrap();
        assert_eq!(cache.invalidate(&[block[0].0]).outcomes(), [Outcome::Done]);
        (2..10).for_each(|seed| assert_stores(&cache, &chain(&cache, seed, 1, 4 << 20)));
        assert!(slow.reply().1 == block[0].1);
        wait_until("nothing is pinned", || node.stat("pinned_bytes") == 0);
    }
}
