//! What is particular to shared memory, and how a host chooses its link.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use kvdock::{Client, Error, Link, Outcome, RefusalCode, SharedBuffer};
use kvdock_proto::handshake::HostHandshake;
use kvdock_proto::{Checksummer, Item, Limits, Message, Op, Registration};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::node::Node;
use crate::support::raw::{Raw, encode};
use crate::support::rings::{HOST_READ, HOST_WRITTEN, RINGS_LEN, RawRings, attach, memfd};
use crate::support::{
    assert_contains, assert_loads, assert_stores, cache_of, chain, read_message, wait_until,
};

#[test]
fn the_node_copies_to_the_places_that_a_request_names() {
    let node = Node::start("--links shm --shards 1");
    let blocks = chain(&node.cache(), 1, 1, 300);
    assert_stores(&node.cache(), &blocks);
    let (mut raw, region, mut found) =
        (RawRings::connect(&node), memfd(&[7; 1000], true), [0; 1000]);
    raw.share(&region, 1000);
    raw.request(
        Op::Get,
        Item { length: 300, ..Item::new(blocks[0].0.key()) },
        &[(900, 100), (5, 200)],
    );
    raw.frame();
    region.read_exact_at(&mut found, 0).unwrap();
    assert_eq!(found[..], [&[7; 5], &blocks[0].1[100..], &[7; 695], &blocks[0].1[..100]].concat());
}

#[test]
fn a_host_that_breaks_the_rules_harms_only_itself() {
    let node = Node::start("--links shm --shards 1");
    let (cache, blocks) = (node.cache(), chain(&node.cache(), 1, 1, 300));
    assert_stores(&cache, &blocks);
    let item = Item { length: 300, ..Item::new(blocks[0].0.key()) };
    let get = |raw: &mut RawRings, item, sg_list: &[(u64, u32)]| {
        raw.share(&memfd(&[0; 1000], true), 1000);
        raw.request(Op::Get, item, sg_list);
    };
    let sparse = memfd(&[], true);
    sparse.set_len(1 << 30).unwrap();
    type Misdeed<'a> = &'a dyn Fn(&mut RawRings);
    let cases: [(Misdeed<'_>, &str); 13] = [
        (&|raw| raw.set(HOST_WRITTEN, 1 << 20), "ring is damaged"),
        (&|raw| raw.set(HOST_WRITTEN, 5000), "not a kvdock frame"),
        (
            &|raw| (raw.set(HOST_READ, 1 << 30), raw.send(&Message::StatsQuery { id: 1 })).1,
            "ring is damaged",
        ),
        (&|raw| raw.share(&memfd(&[0; 1000], false), 1000), "not sealed"),
        (&|raw| raw.share(&File::open(node.path("state")).unwrap(), 1), "not sealed"),
        (&|raw| raw.share(&memfd(&[0; 1000], true), 1001), "shorter than the host says"),
        (&|raw| raw.share(&sparse, 1 << 30), "not allocated"),
        (
            &|raw| raw.send(&Message::Region(Registration { slot: 0, length: 1, key: vec![] })),
            "no memfd",
        ),
        (&|raw| raw.request(Op::Get, item, &[(0, 300)]), "outside its region"),
        (&|raw| get(raw, item, &[(701, 300)]), "outside its region"),
        (&|raw| get(raw, item, &[(u64::MAX, 300)]), "outside its region"),
        (&|raw| get(raw, item, &[(0, 299), (0, 2)]), "does not match"),
        (&|raw| get(raw, Item { sg_entry: 1, ..item }, &[(0, 300)]), "does not match"),
    ];
    for (misdeed, cause) in cases {
        let mut raw = RawRings::connect(&node);
        misdeed(&mut raw);
        assert_contains(&raw.refusal().to_string(), cause);
    }
    let (mut raw, _) = RawRings::attach(&node, memfd(&[0; 100], true));
    assert_contains(&raw.refusal().to_string(), "shorter than the host says");

    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..100 {
        let (mut raw, mut noise) = (RawRings::connect(&node), vec![0; RINGS_LEN]);
        get(&mut raw, item, &[(0, 300)]);
        rng.fill(&mut noise);
        raw.rings.write_all_at(&noise, 0).unwrap();
        raw.set(HOST_WRITTEN, rng.u32(..2000));
    }
    assert_loads(&cache, &blocks);
    wait_until("nothing is pinned", || node.stat("pinned_bytes") == 0);
}

#[test]
fn a_block_that_fails_its_checksum_is_a_miss_in_either_kind_of_buffer() {
    let node = Node::start("--links shm --shards 1");
    let (cache, blocks) = (node.cache(), chain(&node.cache(), 1, 2, 300));
    let mut raw = RawRings::connect(&node);
    raw.share(&memfd(&[0; 300], true), 300);
    for (id, bytes) in &blocks {
        let mut sum = Checksummer::new(&id.key(), 300);
        sum.update(bytes);
        raw.request(
            Op::Put,
            Item { length: 300, checksum: sum.finish(), ..Item::new(id.key()) },
            &[(0, 300)],
        );
        raw.frame();
    }
    let (mut shared, mut plain) = (SharedBuffer::new(300).unwrap(), [0; 300]);
    let report = cache.load(&mut [(blocks[0].0, &mut shared[..]), (blocks[1].0, &mut plain)]);
    assert_eq!(report.outcomes(), [Outcome::Corrupt; 2]);
    wait_until("the node has dropped both", || node.stat("recheck.corrupt") == 2);
}

#[test]
fn each_link_is_set_up_on_its_own_socket_only() {
    let node = Node::start("--links shm");
    let mut hello = Vec::new();
    HostHandshake::start(node.token(), 0, Limits::WIDEST, None, [1; 32], &mut hello);
    let mut relay = Raw::dial(&node);
    relay.write(&[attach(vec![]), hello.clone()].concat());
    assert_contains(&relay.refusal().to_string(), "Unix socket");
    let mut local = RawRings::dial(&node).0;
    local.write_all(&hello).unwrap();
    assert_contains(&String::from_utf8_lossy(&read_message(&local).unwrap().0), "Unix socket");

    let mut streamed = Raw::connect(&node);
    streamed.write(&encode(&Message::Region(Registration { slot: 0, length: 1, key: vec![] })));
    assert_eq!(streamed.refusal().code, RefusalCode::BadFrame);
}

#[test]
fn a_host_takes_the_best_link_that_works_and_says_which() {
    let mut node = Node::start("--shm-socket socket");
    let stats = |node: &Node, link| {
        let mut options = node.options();
        options.link = link;
        Client::new(options)?.stats()
    };
    let on = |node: &Node, link| stats(node, link).unwrap().links;
    assert_eq!([None, Some(Link::Tcp)].map(|link| on(&node, link)), [[Link::Shm], [Link::Tcp]]);
    assert_eq!(node.kvdock("stats --json --link Auto").json(0)["link"], "shm");
    node.kvdock("stats --link fast").assert_fails_with("use auto, tcp, shm, rdma or doca");

    // The socket of a node that was killed is no obstacle.
    node.restart("--shm-socket socket");
    assert_eq!(on(&node, None), [Link::Shm]);
    std::fs::remove_file(node.path("socket")).unwrap();
    let fallen_back = node.kvdock("stats --json --link auto").json(0);
    assert_eq!(fallen_back["link"], "tcp");
    assert_contains(
        fallen_back["passed_over"].as_str().unwrap(),
        "shm: the node is on another machine",
    );
    node.kvdock("stats --link shm").assert_fails_with("out of reach");

    node.restart("--links tcp");
    assert_eq!(on(&node, None), [Link::Tcp]);
    assert_eq!(
        stats(&node, Some(Link::Shm)),
        Err(Error::Link("shm: the node does not offer it".into()))
    );
    node.stop();
    node.assert_refuses("--shm-socket token", "cannot make the socket");
    node.assert_refuses("--links shm,fast", "is not a link");
}

#[test]
fn a_socket_that_is_another_nodes_is_not_taken_for_this_ones() {
    let near = Node::start("--shm-socket socket");
    let far = Node::start_in(near.sibling_dir(), "--shm-socket socket");
    std::fs::remove_file(far.path("socket")).unwrap();
    std::os::unix::fs::symlink(near.path("socket"), far.path("socket")).unwrap();

    let stats = far.kvdock("stats --json --link auto").json(0);
    assert_eq!(stats["link"], "tcp");
    assert_contains(stats["passed_over"].as_str().unwrap(), "another node's");
}

#[test]
fn a_host_leaves_a_link_that_cannot_register_its_buffer() {
    let node = Node::start("--shards 1");
    let mut options = node.options();
    options.link = None;
    let client = Client::new(options).unwrap();
    let cache = cache_of(&client);
    let blocks = chain(&cache, 1, 1, 300);
    assert_stores(&cache, &blocks);
    assert_eq!(client.stats().unwrap().links, [Link::Shm]);

    let sizes = std::fs::read_to_string(format!("/proc/{}/statm", node.process.id())).unwrap();
    let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
    let most = Some(pages * rustix::param::page_size() as u64 + (100 << 20));
    let pid = Pid::from_raw(node.process.id().cast_signed());
    prlimit(pid, Resource::As, Rlimit { current: most, maximum: most }).unwrap();
    let mut buffer = SharedBuffer::new(256 << 20).unwrap();
    let report = cache.load(&mut [(blocks[0].0, &mut buffer[..300])]);
    assert_eq!((report.outcomes(), &buffer[..300]), (&[Outcome::Done][..], &blocks[0].1[..]));
    assert_eq!(client.stats().unwrap().links, [Link::Tcp]);
}

#[test]
fn a_shared_buffer_past_the_limits_is_refused() {
    assert_contains(&SharedBuffer::new(usize::MAX).unwrap_err().to_string(), "1 TiB");
    assert!(SharedBuffer::new(1 << 40).is_err() && SharedBuffer::new(0).unwrap().is_empty());
}
