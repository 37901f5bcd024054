//! What is particular to RDMA. These need the guest of `scripts/lib/vm`: two ports, and a way to
//! cut the wire between them.

use std::process::Command;
use std::time::Duration;

use kvdock::{Client, Link, Namespace, Registration, SharedBuffer};

use crate::support::node::{KVDOCKD, Node, Ran};
use crate::support::{
    assert_contains, assert_loads, assert_stores, blanks, cache_of, chain, wait_until,
};

fn client(node: &Node, link: Option<Link>, devices: &[&str]) -> Client {
    let mut options = node.options();
    (options.link, options.rdma_devices) =
        (link, devices.iter().map(|&name| name.into()).collect());
    (options.lanes, options.connect_timeout) = (1.try_into().unwrap(), Duration::from_secs(6));
    Client::new(options).unwrap()
}

fn packets(device: &str) -> u64 {
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
    std::fs::write(path.replace("sent_pkts", "lifespan"), "0").unwrap();
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// Drops every RDMA packet until it is dropped.
struct Cut;

impl Cut {
    /// Once `start` has had the device send some packets.
    fn in_the_middle<T>(device: &str, start: impl FnOnce() -> T) -> (Self, T) {
        let (before, started) = (packets(device), start());
        wait_until("blocks are moving", || packets(device) > before + 50);
        assert!(Command::new("rdma-cut").status().unwrap().success());
        (Self, started)
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        let _ = Command::new("rdma-restore").status();
    }
}

fn over_tcp(node: &Node, name: &str) -> u64 {
    client(node, Some(Link::Tcp), &[]).stats().unwrap().counters.get(name).copied().unwrap_or(0)
}

#[test]
#[ignore = "needs the vm profile's guest"]
fn every_port_carries_blocks_unless_one_is_chosen() {
    let moved = |cache: &Namespace| {
        let (before, blocks) =
            (["rxe0", "rxe1"].map(packets), chain(cache, fastrand::u32(..1 << 30), 32, 65_536));
        assert_stores(cache, &blocks);
        assert_loads(cache, &blocks);
        [packets("rxe0") > before[0] + 50, packets("rxe1") > before[1] + 50]
    };
    let mut node = Node::start("--links rdma");
    node.process.logged("RDMA on rxe0:1:1 (RoCE, 10.77.0.1");
    assert_eq!(moved(&cache_of(&client(&node, Some(Link::Rdma), &[]))), [true, true]);
    node.restart("--links rdma --rdma RXE1:1:1");
    assert_eq!(moved(&cache_of(&client(&node, None, &["rxe1"]))), [false, true]);
    assert_eq!(moved(&cache_of(&client(&node, None, &["rxe0"]))), [true, true]);
    let stats = client(&node, None, &["mlx5_9"]).stats().unwrap();
    assert_eq!(stats.links, [Link::Tcp]);
    assert_contains(&stats.passed_over[0], "is not among");
    node.stop();
    node.assert_refuses("--rdma rxe0:1:9", "has no such active port and GID");
}

#[test]
#[ignore = "needs the vm profile's guest"]
#[allow(unsafe_code)]
fn registered_memory_needs_no_bounce_buffer() {
    let bounce_buffers =
        || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:kvdock").count();
    let node = Node::start("--links rdma --shards 1");
    let cache = cache_of(&client(&node, Some(Link::Rdma), &[]));
    let ((id, bytes), mut pool) = (chain(&cache, 1, 1, 50_000).remove(0), vec![0; 100_000]);
    pool[..50_000].copy_from_slice(&bytes);
    // SAFETY: the pool outlives it.
    let registration = unsafe { Registration::new(&raw mut pool[..]) }.unwrap();
    // A connection maps a file of the same name for its messages.
    assert!(cache.lookup(&[id]).error().is_none());
    let before = bounce_buffers();
    assert_eq!(cache.store(&[(id, &pool[..50_000])]).prefix(), 1);
    assert_eq!(cache.load(&mut [(id, &mut pool[50_000..])]).prefix(), 1);
    assert!(pool[50_000..] == bytes);
    assert_eq!(bounce_buffers(), before);
    drop(registration);
    assert_eq!(cache.load(&mut [(id, &mut pool[50_000..])]).prefix(), 1);
    assert_eq!(bounce_buffers(), before + 1);
}

#[test]
#[ignore = "needs the vm profile's guest"]
fn a_cut_in_the_middle_of_a_load_is_a_miss_and_frees_the_blocks() {
    let node = Node::start("--links rdma --rdma rxe0 --shards 1");
    let cache = cache_of(&client(&node, Some(Link::Rdma), &["rxe1"]));
    let blocks = chain(&cache, 1, 3, 8 << 20);
    assert_stores(&cache_of(&client(&node, Some(Link::Tcp), &[])), &blocks);
    let buffers =
        blocks.iter().map(|(id, bytes)| (*id, SharedBuffer::new(bytes.len()).unwrap())).collect();
    let hasty = cache.with_timeout(Duration::from_secs(5));
    let (cut, pending) = Cut::in_the_middle("rxe0", || hasty.start_load(buffers));
    let (report, mut loaded) = pending.wait();
    assert!(report.prefix() < 3 && report.error().is_some(), "{report:?}");
    assert!(
        loaded.iter().zip(&blocks).take(report.prefix()).all(|(got, stored)| got.1[..] == stored.1)
    );
    loaded.iter_mut().for_each(|(_, buffer)| buffer.fill(0));
    drop(cut);
    wait_until("nothing is pinned", || over_tcp(&node, "pinned_bytes") == 0);
    assert!(over_tcp(&node, "get.aborted") > 0);
    wait_until("the link is back", || cache.lookup(&[blocks[0].0]).prefix() == 1);
    assert!(
        loaded.iter().all(|(_, buffer)| buffer.reclaim() && buffer.iter().all(|&byte| byte == 0))
    );
    assert_loads(&cache, &blocks[..1].to_vec());
}

#[test]
#[ignore = "needs the vm profile's guest"]
fn a_cut_in_the_middle_of_a_store_falls_back_to_tcp() {
    let node = Node::start("--links rdma --rdma rxe0 --shards 1");
    let client = client(&node, None, &["rxe1"]);
    assert_eq!(client.stats().unwrap().links, [Link::Rdma]);
    let (cache, blocks) = (cache_of(&client), chain(&cache_of(&client), 1, 3, 8 << 20));
    let (_cut, pending) = Cut::in_the_middle("rxe1", || cache.start_store(blocks.clone()));
    let (report, _) = pending.wait();
    assert_eq!(report.prefix(), 3, "{report:?}");
    let (stats, mut loaded) = (client.stats().unwrap(), blanks(&blocks));
    assert_eq!((&stats.links[..], stats.counters["put.aborted"] > 0), (&[Link::Tcp][..], true));
    assert!(cache.load(&mut loaded).prefix() == 3 && loaded == blocks);
    wait_until("nothing is pinned", || over_tcp(&node, "pinned_bytes") == 0);
}

fn sh(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

#[test]
#[ignore = "needs the vm profile's guest"]
fn a_port_that_comes_late_is_offered_and_its_gid_may_move() {
    struct Wires;
    impl Drop for Wires {
        fn drop(&mut self) {
            // Deleting a device would wait until this process has closed it.
            sh("ip link set own2 down; ip link set own3 down");
        }
    }
    let _wires = Wires;
    sh("for n in 2 3; do
          ip link add own$n type veth peer name far$n; ip link set far$n up
          echo 1 >/proc/sys/net/ipv6/conf/own$n/disable_ipv6
          ip address add 10.7$n.0.1/24 dev own$n; rdma link add rxe$n type rxe netdev own$n
        done; ip link set own2 up");
    let has_gid = |name: &str| {
        let gid = std::fs::read_to_string(format!("/sys/class/infiniband/{name}/ports/1/gids/1"));
        gid.is_ok_and(|gid| gid.contains("ffff:0a"))
    };
    wait_until("the first port is up", || has_gid("rxe2"));
    let node = Node::start("--links rdma --rdma rxe2 --rdma rxe3 --shards 1");
    let carries_blocks = |seed| {
        let cache = cache_of(&client(&node, Some(Link::Rdma), &["rxe3"]));
        let blocks = chain(&cache, seed, 2, 65_536);
        assert_stores(&cache, &blocks);
        assert_loads(&cache, &blocks);
    };
    sh("ip link set own3 up; ip link set own2 down");
    node.process.logged("RDMA is no longer on rxe2");
    node.process.logged("RDMA on rxe3:1:1");
    carries_blocks(1);
    sh("ip address add 10.74.0.1/24 dev own3; ip address delete 10.73.0.1/24 dev own3");
    node.process.logged("RDMA on rxe3:1:2 (RoCE, 10.74.0.1");
    carries_blocks(10);
    // A device that is renamed is gone as far as the node can tell.
    sh("rdma dev set rxe2 name renamed2; ip address add 10.75.0.1/24 dev own3
        ip address delete 10.74.0.1/24 dev own3");
    node.process.logged("(RoCE, 10.75.0.1");
    carries_blocks(20);
}

#[test]
#[ignore = "needs the vm profile's guest"]
fn with_few_queue_pairs_doctor_warns_and_the_other_connections_take_tcp() {
    // A protection domain, two regions, and the three objects of each of so many connections.
    let limited = |connections: u32| {
        let group = format!("/sys/fs/cgroup/pairs{connections}");
        let limit = format!("rxe0 hca_object={}", 3 + 3 * connections);
        sh(&format!("mkdir {group}; echo {limit} >{group}/rdma.max"));
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("echo $$ >{group}/cgroup.procs; exec \"$@\""), "-", KVDOCKD]);
        command
    };
    let doctor = "doctor --listen 127.0.0.1:0 --data-dir /tmp/none --shards 2 --rdma rxe0";
    let found = Ran::of(limited(3).args(doctor.split(' '))).stdout;
    assert_contains(&found, "warn   rdma");
    assert_contains(&found, "and so do 3 queue pairs");

    let node =
        Node::start_with(limited(1), tempfile::tempdir().unwrap(), "--links rdma --rdma rxe0");
    let client = client(&node, None, &["rxe1"]);
    let (cache, blocks) = (cache_of(&client), chain(&cache_of(&client), 1, 20, 4096));
    assert_stores(&cache, &blocks);
    assert_loads(&cache, &blocks);
    let links = client.stats().unwrap().links;
    assert!(links.contains(&Link::Rdma) && links.contains(&Link::Tcp), "{links:?}");
    node.process.logged("allows no more queues");
}
