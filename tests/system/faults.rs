//! The shim against a node or a network that fails.

use std::io::Write;
use std::net::TcpListener;
use std::sync::mpsc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvdock::{Client, Error, Outcome, Token};
use kvdock_proto::{Challenge, Item, Limits, Message, Op, ReplyHead, Status, Welcome};
use rustix::process::Signal;

use crate::support::node::Node;
use crate::support::proxy::Proxy;
use crate::support::raw::encode;
use crate::support::{TIMEOUT, assert_contains, assert_loads, assert_stores, blanks, cache_of};
use crate::support::{chain, ids, read_message, wait_until};

const SHORT: Duration = Duration::from_millis(200);

#[test]
fn reply_correlation() {
    type Edit = fn(&mut ReplyHead, &mut Vec<Item>);
    let edits: [(&str, Edit); 10] = [
        ("session", |head, _| head.session += 1),
        ("request id", |head, _| head.id += 1),
        ("incarnation", |head, _| head.incarnation += 1),
        ("epoch", |head, _| head.epoch += 1),
        ("operation", |head, _| head.op = Op::Lookup),
        ("item count", |_, items| items.truncate(1)),
        ("item count", |_, items| items.push(items[0])),
        ("key", |_, items| items.swap(0, 1)),
        ("length", |_, items| items[1].length -= 1),
        ("status", |_, items| items[1].status = Status::Exists),
    ];
    let node = Node::start("--shards 1");
    let proxy = Proxy::before(&node);
    let client = proxy.client();
    let cache = cache_of(&client);
    let blocks = chain(&cache, 1, 2, 3000);
    assert_stores(&cache, &blocks);
    for (earlier, (field, edit)) in edits.into_iter().enumerate() {
        proxy.meddle_once(move |reply| {
            reply.edit_reply(edit);
            reply.payload.clear();
        });
        let report = cache.load(&mut blanks(&blocks));
        assert_eq!(report.outcomes(), [Outcome::Failed; 2]);
        assert_contains(&report.error().unwrap().to_string(), field);
        client.wait_ready(TIMEOUT).unwrap();
        assert_eq!(proxy.connections(), earlier + 2);
    }
    assert_loads(&cache, &blocks);
}

#[test]
fn a_block_damaged_on_the_way_out_is_a_miss_and_stays_cached() {
    let node = Node::start("--shards 1");
    let proxy = Proxy::before(&node);
    let cache = proxy.cache();
    let blocks = chain(&cache, 1, 3, 3000);
    assert_stores(&cache, &blocks);
    proxy.meddle_once(|reply| reply.payload[4000] ^= 1);
    let report = cache.load(&mut blanks(&blocks));
    assert_eq!(report.outcomes(), [Outcome::Done, Outcome::Corrupt, Outcome::Done]);
    wait_until("the node has checked its copy", || node.stat("recheck.ok") == 1);

    // The right bytes with their own checksum are still wrong under another key.
    proxy.meddle_once(|reply| {
        reply.edit_reply(|_, items| items[0].checksum = items[1].checksum);
        reply.payload.copy_within(3000..6000, 0);
    });
    assert_eq!(cache.load(&mut blanks(&blocks)).outcomes()[0], Outcome::Corrupt);
    assert_loads(&cache, &blocks);
}

#[test]
fn a_block_damaged_on_the_way_in_is_dropped_when_a_reader_finds_out() {
    let node = Node::start("");
    let proxy = Proxy::before(&node);
    let blocks = chain(&node.cache(), 1, 1, 3000);
    proxy.meddle(|passing| passing.payload.iter_mut().take(1).for_each(|byte| *byte ^= 1));
    assert_stores(&proxy.cache(), &blocks);
    let cache = node.cache();
    assert_eq!(cache.load(&mut blanks(&blocks)).outcomes(), [Outcome::Corrupt]);
    wait_until("the block is dropped", || cache.lookup(&ids(&blocks)).prefix() == 0);
}

#[test]
fn a_cut_connection_is_resumed_and_a_store_runs_once() {
    let node = Node::start("--shards 1");
    let proxy = Proxy::before(&node);
    let cache = proxy.cache();
    let blocks = chain(&cache, 1, 3, 50_000);
    proxy.meddle_once(|reply| (reply.frame, reply.then_cut) = (Vec::new(), true));
    assert_eq!(cache.store(&blocks).outcomes(), [Outcome::Done; 3]);
    assert_eq!((node.stat("put.ok"), node.stat("items_replayed")), (3, 3));

    proxy.meddle_once(|reply| {
        reply.payload.truncate(70_000);
        reply.then_cut = true;
    });
    assert_loads(&cache, &blocks);
    assert_eq!(proxy.connections(), 3);
}

#[test]
fn a_connection_that_keeps_breaking_is_given_up() {
    let node = Node::start("--shards 1");
    let proxy = Proxy::before(&node);
    let cache = proxy.cache();
    let blocks = chain(&cache, 1, 1, 50_000);
    assert_stores(&cache, &blocks);
    proxy.meddle(|passing| passing.then_cut = passing.payload.pop().is_some());
    let report = cache.load(&mut blanks(&blocks));
    assert!(report.prefix() == 0 && matches!(report.error(), Some(Error::Lost(_))), "{report:?}");
}

#[test]
fn a_stopped_node_costs_one_deadline_then_fails_fast_then_comes_back() {
    let node = Node::start("");
    let cache = node.cache();
    let blocks = chain(&cache, 1, 8, 10_000);
    assert_stores(&cache, &blocks);
    node.process.signal(Signal::STOP);
    let mut abandoned = blanks(&blocks);
    assert_eq!(cache.with_timeout(SHORT).load(&mut abandoned).error(), Some(&Error::TimedOut));

    let endless = cache.with_timeout(Duration::MAX).start_lookup(&ids(&blocks));
    assert!(endless.wait_for(TIMEOUT / 2), "a call waited for a node that is known to be out");
    assert_eq!(endless.wait().0.outcomes(), [Outcome::Failed; 8]);

    node.process.signal(Signal::CONT);
    wait_until("the node is used again", || cache.lookup(&ids(&blocks)).prefix() == 8);
    assert_loads(&cache, &blocks);
    assert!(abandoned == blanks(&blocks), "a buffer was written after its call had returned");
}

#[test]
fn a_client_outlives_restarts_and_changes_of_shape() {
    let mut node = Node::start("--shards 3");
    node.process.kill();
    let client = node.client();
    let cache = cache_of(&client);
    let blocks = chain(&cache, 1, 40, 1000);
    let report = cache.store(&blocks);
    assert_contains(&report.error().unwrap().to_string(), "check the address");

    for shards in [3, 5, 2, 2] {
        node.restart(&format!("--shards {shards}"));
        assert_eq!(client.wait_ready(TIMEOUT).unwrap().shards, shards);
        assert_eq!(cache.store(&blocks).outcomes(), [Outcome::Done; 40]);
        assert_loads(&cache, &blocks);
    }
    // A restart between two calls is not even noticed, whichever shard the next call needs.
    node.restart("--shards 1");
    let of_last_shard = blocks.into_iter().filter(|(id, _)| id.key().shard(2) == 1).collect();
    assert_stores(&cache, &of_last_shard);
}

#[test]
fn a_cancel_ends_one_call_and_spares_the_next() {
    let node = Node::start("--shards 1");
    let mut proxy = Proxy::before(&node);
    proxy.options.lanes = 1.try_into().unwrap();
    let cache = proxy.cache();
    let blocks = chain(&cache, 1, 2, 10_000);
    assert_stores(&cache, &blocks);

    let ((arrived, has_arrived), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    proxy.meddle_once(move |_| {
        arrived.send(()).unwrap();
        let _ = released.recv();
    });
    let [first, second] = [(); 2].map(|()| cache.start_load(blanks(&blocks)));
    has_arrived.recv().unwrap();
    first.cancel();
    assert_eq!(first.wait().0.error(), Some(&Error::Cancelled));
    let (report, loaded) = second.wait();
    assert!(report.prefix() == 2 && loaded == blocks, "{report:?}");
    drop(release);
}

#[test]
fn an_impostor_serves_nothing() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let token = Token::new("default", [1; 32]).unwrap();
    let mut options = kvdock::Options::new(listener.local_addr().unwrap().to_string(), token);
    options.link = Some(kvdock::Link::Tcp);
    let impostor = std::thread::spawn(move || {
        let (mut host, _) = listener.accept().unwrap();
        let (incarnation, epoch, session, limits) = (1, 1, 1, Limits::WIDEST);
        let terms = Welcome { incarnation, epoch, session, shards: 1, limits, resumed: false };
        let challenge = Message::Challenge(Challenge { version: 1, nonce: [0; 32] });
        for answer in [challenge, Message::Welcome(terms, [0; 32])] {
            read_message(&host).unwrap();
            host.write_all(&encode(&answer)).unwrap();
        }
        read_message(&host)
    });
    assert_eq!(Client::new(options).unwrap().stats(), Err(Error::Impostor));
    assert_eq!(impostor.join().unwrap(), None, "the host went on talking");
}

#[test]
fn the_secret_reaches_no_wire_log_or_debug_text() {
    let node = Node::start("--log-level debug");
    let file = std::fs::read_to_string(node.path("token")).unwrap();
    let digits = file.trim().rsplit(':').next().unwrap();
    let (proxy, wire) = (Proxy::before(&node), Arc::new(Mutex::new(String::new())));
    let tapped = wire.clone();
    proxy.meddle(move |passing| {
        tapped.lock().unwrap().extend(passing.frame.iter().map(|byte| format!("{byte:02x}")));
    });
    let client = proxy.client();
    assert_stores(&cache_of(&client), &chain(&cache_of(&client), 1, 8, 100));

    let as_config = format!("--config {}", node.path("token").display());
    let texts = [
        wire.lock().unwrap().clone(),
        format!("{client:?} {:?}", proxy.options),
        node.process.log(),
        node.kvdock(&format!("--token-file {file} stats")).stderr,
        crate::startup::refusal(node.dir.path(), &as_config).stderr,
    ];
    for text in texts {
        assert!(!text.is_empty() && !text.contains(digits), "{text}");
    }
}

#[test]
fn a_cancel_spares_a_store_that_the_node_has_not_seen() {
    let node = Node::start("--shards 1");
    let mut options = node.options();
    options.lanes = 1.try_into().unwrap();
    let large = chain(&node.cache(), 1, 1, 20 << 20);
    assert_stores(&node.cache(), &large);
    for seed in 2..12 {
        let cache = cache_of(&Client::new(options.clone()).unwrap());
        cache.lookup(&ids(&large));
        let (load, store) =
            (cache.start_load(blanks(&large)), cache.start_store(chain(&cache, seed, 1, 9)));
        assert!(format!("{load:?}").len() < 100, "a buffer was read during its transfer");
        cache.start_lookup(&[]).wait();
        load.cancel();
        assert_eq!(store.wait().0.outcomes(), [Outcome::Done]);
    }
}

#[test]
fn a_node_that_shakes_hands_but_never_answers_fails_fast() {
    let node = Node::start("--shards 1");
    let proxy = Proxy::before(&node);
    proxy.meddle(|passing| {
        if passing.is_reply() {
            passing.frame.clear();
        }
    });
    let cache = proxy.cache().with_timeout(SHORT);
    let blocks = ids(&chain(&cache, 1, 1, 1));
    for _ in 0..300 {
        assert_eq!(cache.lookup(&blocks).error(), Some(&Error::TimedOut));
        std::thread::sleep(Duration::from_millis(1));
    }
    // Each call that waited cost a connection. The pauses grow, so most calls fall into one.
    assert!(proxy.connections() <= 8, "{} calls waited", proxy.connections());
}

#[test]
fn calls_avoid_a_lane_that_the_node_has_no_room_for() {
    let node = Node::start("--shards 1 --max-connections 1");
    let mut options = node.options();
    options.lanes = 2.try_into().unwrap();
    let cache = cache_of(&Client::new(options).unwrap());
    let blocks = chain(&cache, 1, 1, 1 << 20);
    assert_stores(&cache, &blocks);
    let misses = || {
        let loads: Vec<_> = (0..10).map(|_| cache.start_load(blanks(&blocks))).collect();
        loads.into_iter().map(|load| 1 - load.wait().0.prefix()).sum::<usize>()
    };
    wait_until("the second lane is refused", || misses() > 0);
    assert!((0..8).map(|_| misses()).sum::<usize>() <= 10);
}
