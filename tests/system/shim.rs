//! The shim against a healthy node.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};

use kvdock::{CacheIdentity, Error, Outcome, Scattered, Status};
use kvdock_proto::Message;

use crate::support::node::Node;
use crate::support::proxy::Proxy;
use crate::support::raw::encode;
use crate::support::{assert_contains, assert_loads, assert_stores, blanks, chain};
use crate::support::{ids, wait_until};

#[test]
fn a_lookup_gives_the_longest_prefix() {
    let node = Node::start("");
    let cache = node.cache();
    let blocks = chain(&cache, 1, 10, 5000);
    assert_eq!(cache.lookup(&ids(&blocks)).prefix(), 0);
    assert_stores(&cache, &blocks);
    assert_eq!(cache.invalidate(&[blocks[6].0]).outcomes(), [Outcome::Done]);

    let found = node.cache().lookup(&ids(&blocks));
    assert_eq!((found.prefix(), found.length(5), found.length(6)), (6, Some(5000), None));
    assert_eq!(found.outcomes()[6..8], [Outcome::Absent, Outcome::Done]);
    let mut loaded = blanks(&blocks);
    assert_eq!(cache.load(&mut loaded).prefix(), 6);
    assert!(loaded[..6] == blocks[..6] && loaded[7..] == blocks[7..]);
    assert_eq!(cache.lookup(&[]).outcomes(), []);
}

#[test]
fn a_reserved_key_is_busy_until_its_lease_lapses_and_leaves_nothing_behind() {
    let node = Node::start("");
    let (cache, other) = (node.cache(), node.cache());
    let keys = ids(&chain(&cache, 1, 2, 100));
    cache.start_reserve(&keys[..1], std::time::Duration::from_secs(60)).wait();
    assert_eq!(other.lookup(&keys).outcomes(), [Outcome::Refused(Status::Busy), Outcome::Absent]);
    assert_eq!(other.lookup(&keys).prefix(), 0);

    let (report, ()) = cache.start_reserve(&keys[1..], std::time::Duration::from_millis(1)).wait();
    assert_eq!(report.outcomes(), [Outcome::Done]);
    wait_until("the lease lapses", || other.lookup(&keys[1..]).outcomes() == [Outcome::Absent]);
}

#[test]
fn a_lookup_of_256_blocks_is_one_round_trip() {
    let node = Node::start("--shards 4");
    let proxy = Proxy::before(&node);
    let cache = proxy.cache();
    let blocks = chain(&cache, 1, 256, 100);
    assert_stores(&cache, &blocks);

    // No reply gets through until every block has been asked for.
    let asked = AtomicUsize::new(0);
    proxy.meddle(move |passing| match Message::decode(&passing.frame, &mut Vec::new()).unwrap() {
        Message::Request(_, items) => drop(asked.fetch_add(items.len(), Ordering::SeqCst)),
        _ => wait_until("all are asked for", || asked.load(Ordering::SeqCst) == 256),
    });
    assert_eq!(cache.lookup(&ids(&blocks)).prefix(), 256);
    assert_eq!(proxy.connections(), 4);
}

#[test]
fn a_block_can_be_cut_differently_each_way() {
    let node = Node::start("");
    let cache = node.cache();
    let mut rng = fastrand::Rng::with_seed(1);
    for seed in 0..20 {
        let blocks = chain(&cache, seed, 5, rng.usize(1..400_000));
        let (written, read) = (rng.usize(50..70_000), rng.usize(50..70_000));
        let cut = |bytes| Scattered(<[u8]>::chunks(bytes, written).chain([&[][..]]).collect());
        let sources: Vec<_> = blocks.iter().map(|(id, bytes)| (*id, cut(bytes))).collect();
        assert_eq!(cache.store(&sources).prefix(), 5);

        let mut loaded = blanks(&blocks);
        let cut = |bytes| Scattered(<[u8]>::chunks_mut(bytes, read).collect());
        let mut destinations: Vec<_> = loaded.iter_mut().map(|(id, b)| (*id, cut(b))).collect();
        assert_eq!(cache.load(&mut destinations).prefix(), 5);
        assert!(loaded == blocks);
    }
}

#[test]
fn a_block_of_the_wrong_size_spoils_only_itself() {
    let node = Node::start("--memory 8MiB");
    let cache = node.cache();
    let mut blocks = chain(&cache, 1, 3, 1000);
    blocks[1].1.resize(3 << 20, 0);
    let too_large = Outcome::Refused(Status::TooLarge);
    assert_eq!(cache.store(&blocks).outcomes(), [Outcome::Done, too_large, Outcome::Done]);
    blocks[0].1.pop();
    let wrong_length = Outcome::Refused(Status::WrongLength);
    assert_eq!(cache.load(&mut blocks).outcomes(), [wrong_length, too_large, Outcome::Done]);
}

#[test]
fn the_longest_prompt_is_one_call_and_a_longer_one_is_refused() {
    let node = Node::start("--memory 300MiB");
    let cache = node.cache();
    let mut blocks = chain(&cache, 1, 65_537, 8);
    assert!(matches!(cache.store(&blocks).error(), Some(Error::OverLimit(_))));
    blocks.pop();
    assert_stores(&cache, &blocks);
    assert_loads(&cache, &blocks);
}

#[test]
fn more_namespaces_than_a_connection_has_slots_stay_apart() {
    let node = Node::start("");
    let client = node.client();
    let open = |n: u8| client.namespace(CacheIdentity::opaque("default", &n.to_string())).unwrap();
    let caches: Vec<_> = (0..150).map(open).collect();
    // One id for all, so that only the namespace tells the blocks apart.
    let id = caches[0].keys().named(None, b"same");
    let stores: Vec<_> =
        (0..).zip(&caches).map(|(n, c)| c.start_store(vec![(id, [n; 9])])).collect();
    stores.into_iter().for_each(|store| assert_eq!(store.wait().0.outcomes(), [Outcome::Done]));
    for (n, cache) in (0..).zip(&caches) {
        assert_loads(cache, &vec![(id, vec![n; 9])]);
    }
    let foreign = client.namespace(CacheIdentity::opaque("other", "model")).unwrap_err();
    assert_contains(&foreign.to_string(), "identity field `tenant`");
}

#[test]
fn threads_share_a_client_and_its_connections() {
    let node = Node::start("");
    let mut proxy = Proxy::before(&node);
    proxy.options.lanes = 2.try_into().unwrap();
    let cache = proxy.cache();
    thread::scope(|scope| {
        for thread in 0..8 {
            let cache = &cache;
            scope.spawn(move || {
                for round in 0..40 {
                    let blocks = chain(cache, thread * 1000 + round, 4, 20_000);
                    assert_stores(cache, &blocks);
                    let (report, loaded) = cache.start_load(blanks(&blocks)).wait();
                    assert!(report.prefix() == 4 && loaded == blocks);
                }
            });
        }
    });
    assert!(proxy.connections() <= 4, "{} connections", proxy.connections());
}

#[test]
fn a_call_can_be_awaited_without_a_runtime() {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let node = Node::start("");
    let proxy = Proxy::before(&node);
    let cache = proxy.cache();
    let blocks = chain(&cache, 1, 1, 9000);
    assert_stores(&cache, &blocks);

    let gate = Arc::new(Mutex::new(()));
    let (shut, passed) = (gate.lock().unwrap(), gate.clone());
    proxy.meddle_once(move |_| drop(passed.lock()));
    let mut load = pin!(cache.start_load(blanks(&blocks)));
    let waker = Arc::new(Unpark(thread::current())).into();
    let mut context = Context::from_waker(&waker);
    assert!(load.as_mut().poll(&mut context).is_pending() && !load.is_done());
    drop(shut);
    let (report, loaded) = loop {
        thread::park();
        if let Poll::Ready(done) = load.as_mut().poll(&mut context) {
            break done;
        }
    };
    assert!(report.prefix() == 1 && loaded == blocks);
}

#[test]
fn a_store_that_nobody_waits_for_still_lands() {
    let node = Node::start("");
    let (proxy, goodbyes) = (Proxy::before(&node), Arc::new(AtomicUsize::new(0)));
    let (counted, goodbye) = (goodbyes.clone(), encode(&Message::Goodbye));
    proxy.meddle(move |passing| {
        counted.fetch_add((passing.frame == goodbye).into(), Ordering::SeqCst);
    });
    let cache = proxy.cache();
    let blocks = chain(&cache, 1, 20, 300_000);
    drop(cache.start_store(blocks.clone()));
    drop(cache);
    assert_loads(&node.cache(), &blocks);
    wait_until("both sessions are ended", || goodbyes.load(Ordering::SeqCst) == 2);
}

#[test]
fn a_long_chain_loses_its_tail_first() {
    let node = Node::start("");
    let cache = node.cache();
    let blocks = chain(&cache, 1, 40, 1 << 20);
    assert_stores(&cache, &blocks);
    assert_loads(&cache, &blocks);
    assert_stores(&cache, &chain(&cache, 2, 30, 1 << 20));
    let prefix = cache.lookup(&ids(&blocks)).prefix();
    assert!((15..40).contains(&prefix), "{prefix}");
}

#[test]
fn idle_namespaces_lock_no_new_one_out() {
    let node = Node::start("--shards 1");
    let client = node.client();
    let open = |n: u32| client.namespace(CacheIdentity::opaque("default", &n.to_string())).unwrap();
    let caches: Vec<_> = (0..5000).map(open).collect();
    let block = chain(&caches[0], 1, 1, 1);
    caches.iter().for_each(|cache| assert_stores(cache, &block));
    assert_loads(&caches[0], &block);
}
