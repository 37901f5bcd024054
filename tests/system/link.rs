//! The conformance suite of the links: every test runs on each of them.

use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::Duration;

use kvdock::{BlockId, Error, Link, Outcome, Scattered, SharedBuffer};
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use crate::support::node::{KVDOCKD, Node, Process, sim};
use crate::support::rings::memfd;
use crate::support::{
    Blocks, assert_contains, assert_loads, assert_stores, blanks, chain, wait_until,
};

macro_rules! on_each_link {
    ($($test:ident),* $(,)?) => {
        mod tcp { $(#[test] fn $test() { super::$test("--links tcp") })* }
        mod shm { $(#[test] fn $test() { super::$test("--links shm") })* }
        #[cfg(feature = "rdma")]
        mod rdma {$(
            #[test]
            #[ignore = "needs an RDMA device; the vm profile has one"]
            fn $test() { super::$test("--links rdma") }
        )*}
        #[cfg(feature = "doca")]
        mod doca { $(#[test] fn $test() { super::$test(&crate::support::doca_flags()) })* }
    };
}

on_each_link!(
    blocks_of_every_size_come_back_whole,
    many_hosts_evict_each_other_and_get_no_wrong_block,
    blocks_lie_anywhere_in_shared_or_plain_memory,
    more_shared_buffers_than_slots_still_work,
    a_device_gets_a_hit_only_with_the_right_crc,
    a_device_gets_blocks_in_its_twin_or_else_in_the_buffer,
    blocks_come_from_flash_and_a_client_outlives_a_restart,
    a_host_that_dies_harms_only_itself,
    nothing_lands_in_a_buffer_once_its_call_has_ended,
    a_call_sleeps_while_its_node_is_silent,
    pairing_has_no_mismatch,
);

fn blocks_of_every_size_come_back_whole(flags: &str) {
    let node = Node::start(&format!("{flags} --memory 288MiB"));
    assert_eq!(node.client().stats().unwrap().links, [node.link.unwrap()]);
    let cache = node.cache();
    for (seed, (count, length)) in
        (0..).zip([(3, 0), (600, 1), (300, 4097), (9, 1 << 20), (1, (9 << 20) + 1), (1, 64 << 20)])
    {
        let blocks = chain(&cache, seed, count, length);
        assert_stores(&cache, &blocks);
        // The second time the node must skip the payloads, and stay in step.
        assert!(cache.store(&blocks).outcomes().iter().all(|&outcome| outcome == Outcome::Exists));
        assert_loads(&cache, &blocks);
    }
}

fn a_call_sleeps_while_its_node_is_silent(flags: &str) {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let node = Node::start(&format!("{flags} --shards 1"));
    let (cache, timeout) = (node.cache(), Duration::from_secs(2));
    // A blocking call could lose its core to the handshake, and then not poll for a while.
    let (report, mut blocks) = cache.start_store(chain(&cache, 1, 1, 100)).wait();
    assert_eq!(report.prefix(), 1);
    node.process.signal(Signal::STOP);
    let before = cpu_time();
    assert_eq!(cache.with_timeout(timeout).load(&mut blocks).prefix(), 0);
    assert!(cpu_time() - before < timeout / 4, "it polled all the while");
}

fn many_hosts_evict_each_other_and_get_no_wrong_block(flags: &str) {
    let node = Node::start(&format!("{flags} --memory 16MiB"));
    let work = |host: u64| {
        let (cache, mut rng, mut hits) = (node.cache(), fastrand::Rng::with_seed(host), 0);
        for _ in 0..100 {
            let seed = rng.u32(..60);
            let blocks = chain(&cache, seed, 6, 1 + 3000 * seed as usize);
            let mut loaded = crate::support::blanks(&blocks);
            let prefix = cache.load(&mut loaded).prefix();
            assert!(loaded[..prefix] == blocks[..prefix], "a hit has wrong bytes");
            assert_eq!(cache.store(&blocks[prefix..]).error(), None);
            hits += prefix;
        }
        hits
    };
    let hits: usize = std::thread::scope(|scope| {
        let hosts: Vec<_> = (0..8).map(|host| scope.spawn(move || work(host))).collect();
        hosts.into_iter().map(|host| host.join().unwrap()).sum()
    });
    assert!(hits > 500 && node.stat("evictions") > 500, "{hits} hits");
    assert_eq!((node.stat("pinned_bytes"), node.stat("recheck.ok")), (0, 0));
}

/// Cuts each block's share of `memory` into pieces of random lengths up to `most`.
fn scatter<'a>(
    blocks: &Blocks,
    mut memory: [&'a mut [u8]; 2],
    most: usize,
    seed: u64,
) -> Vec<(BlockId, Scattered<&'a mut [u8]>)> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let cut = |(id, bytes): &(BlockId, Vec<u8>)| {
        // All in the first memory, all in the second, or mixed.
        let (kind, mut pieces, mut rest) = (rng.usize(..4), Vec::new(), &bytes[..]);
        while !rest.is_empty() {
            let length = rng.usize(1..=most).min(rest.len());
            let from = if kind == 3 { rng.usize(..2) } else { kind / 2 };
            pieces.push(memory[from].split_off_mut(..length).unwrap());
            pieces.last_mut().unwrap().copy_from_slice(rest.split_off(..length).unwrap());
        }
        (*id, Scattered(pieces))
    };
    blocks.iter().map(cut).collect()
}

fn blocks_lie_anywhere_in_shared_or_plain_memory(flags: &str) {
    let node = Node::start(flags);
    // So large that a node on shared memory copies the longer pieces past the CPU's caches.
    let (cache, mut shared, mut plain) =
        (node.cache(), SharedBuffer::new(16 << 20).unwrap(), vec![0; 2 << 20]);
    // The last have more pieces than one request can name.
    for (seed, (count, length, most)) in (0..).zip([
        (8, 250_000, 1 << 20),
        (8, 250_000, 50_000),
        (40, 9000, 4000),
        (8, 5000, 40),
        (4, 9000, 8),
    ]) {
        let (blocks, both) = (chain(&cache, 100 * seed, count, length), u64::from(seed));
        let report =
            cache.store(&scatter(&blocks[1..].to_vec(), [&mut shared, &mut plain], most, both));
        assert_eq!(report.prefix() + 1, blocks.len(), "{report:?}");
        let mut loaded = scatter(&blanks(&blocks), [&mut shared, &mut plain], most, 9 + both);
        let report = cache.load(&mut loaded);
        assert_eq!(report.outcomes()[0], Outcome::Absent);
        for (block, ((_, pieces), (_, bytes))) in loaded.iter().zip(&blocks).enumerate().skip(1) {
            assert!(
                report.outcomes()[block] == Outcome::Done && pieces.0.concat() == *bytes,
                "{report:?}"
            );
        }
    }
}

fn more_shared_buffers_than_slots_still_work(flags: &str) {
    let node = Node::start(&format!("{flags} --shards 1"));
    let (cache, blocks) = (node.cache(), chain(&node.cache(), 1, 270, 100));
    assert_stores(&cache, &blocks);
    // The second round's buffers may have the first's addresses, and take over their slots.
    for _ in 0..2 {
        let mut loaded: Vec<_> =
            blocks.iter().map(|&(id, _)| (id, SharedBuffer::new(100).unwrap())).collect();
        assert_eq!(cache.load(&mut loaded).prefix(), 270);
        assert!(loaded.iter().zip(&blocks).all(|(got, stored)| got.1[..] == stored.1));
    }
}

fn blocks_come_from_flash_and_a_client_outlives_a_restart(flags: &str) {
    let flags = format!("{flags} --memory 8MiB --flash f --flash-size 64MiB");
    let mut node = Node::start(&flags);
    let (cache, blocks) = (node.cache(), chain(&node.cache(), 1, 60, 200_000));
    blocks.chunks(4).for_each(|some| assert_stores(&cache, &some.to_vec()));
    node.stop();
    node.restart(&flags);
    wait_until("the client is back", || cache.lookup(&[blocks[0].0]).prefix() == 1);
    assert_loads(&cache, &blocks);
}

fn a_host_that_dies_harms_only_itself(flags: &str) {
    let node = Node::start(flags);
    let (cache, blocks) = (node.cache(), chain(&node.cache(), 1, 4, 70_000));
    assert_stores(&cache, &blocks);
    for (op, moved) in [("get", "bytes_served"), ("put", "bytes_stored")].repeat(2) {
        let before = node.stat(moved);
        let mut bench = node.command(&format!(
            "bench --op {op} --batch 2 --working-set 4MiB --seconds 60 --timeout 60s"
        ));
        let mut host = Process::spawn(bench.stdout(Stdio::null()));
        wait_until("it moves blocks", || node.stat(moved) > before + (4 << 20));
        host.kill();
        wait_until("nothing is pinned", || node.stat("pinned_bytes") == 0);
        assert_loads(&cache, &blocks);
    }
}

fn crcs(blocks: &Blocks) -> Vec<u32> {
    blocks.iter().map(|(_, bytes)| crc32fast::hash(bytes)).collect()
}

fn a_device_gets_a_hit_only_with_the_right_crc(flags: &str) {
    let node = Node::start(&format!("{flags} --shards 1"));
    let (cache, blocks) = (node.cache(), chain(&node.cache(), 1, 5, 70_001));
    let mut given = crcs(&blocks)[..4].to_vec();
    given[2] ^= 1;
    assert_eq!(cache.start_store_with_crcs(blocks[..4].to_vec(), given).wait().0.prefix(), 4);
    assert_loads(&cache, &blocks[..2].to_vec());

    let (report, mut loaded) = cache.start_load_unverified(blanks(&blocks), false).wait();
    assert_eq!((report.prefix(), report.length(0)), (0, None));
    assert!(loaded[..4] == blocks[..4]);
    // The second is spoiled on its way to the device, and the third in the node.
    loaded[1].1[7] ^= 1;
    let report = cache.verify(report, &crcs(&loaded)[..3]);
    let (right, wrong) = (Outcome::Done, Outcome::Corrupt);
    assert_eq!(report.outcomes(), [right, wrong, wrong, Outcome::Unverified, Outcome::Absent]);
    wait_until("the node has checked both", || {
        (node.stat("recheck.ok"), node.stat("recheck.corrupt")) == (1, 1)
    });
    assert_eq!(cache.lookup(&crate::support::ids(&blocks)).prefix(), 2);
}

/// A memfd stands in for the device. Shared memory can map that, and an adapter must refuse it.
fn a_device_gets_blocks_in_its_twin_or_else_in_the_buffer(flags: &str) {
    struct Tail(SharedBuffer);
    impl AsMut<[u8]> for Tail {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0[4096..]
        }
    }
    let node = Node::start(&format!("{flags} --shards 1"));
    let (client, blocks) = (node.client(), chain(&node.cache(), 1, 1, 4096));
    let (cache, (id, bytes)) = (crate::support::cache_of(&client), &blocks[0]);
    assert_stores(&cache, &blocks);
    for (is_sealed, is_allowed) in [(true, true), (true, false), (false, true)] {
        let (buffer, twin) = (SharedBuffer::new(8192).unwrap(), memfd(&[0; 8192], is_sealed));
        buffer.set_twin(twin.try_clone().unwrap().into(), 1 << 40);
        let (report, loaded) =
            cache.start_load_unverified(vec![(*id, Tail(buffer))], is_allowed).wait();
        let (buffer, mut on_device) = (&loaded[0].1.0, vec![0; 4096]);
        twin.read_exact_at(&mut on_device, 4096).unwrap();
        let mut places = [&buffer[4096..], &on_device];
        assert_eq!(report.is_on_device(0), is_sealed && is_allowed && node.link == Some(Link::Shm));
        places.rotate_left(report.is_on_device(0).into());
        assert!(places == [bytes, &vec![0; 4096]]);
        assert_eq!(cache.verify(report, &crcs(&blocks)).prefix(), 1);
        match is_allowed && node.link == Some(Link::Rdma) {
            true => assert_contains(buffer.twin_fault().unwrap(), "cannot register a dma-buf"),
            false => assert_eq!(buffer.twin_fault(), None),
        }
    }
    assert_eq!(client.stats().unwrap().links, [node.link.unwrap()]);
}

/// The node is frozen in the middle of loads, and goes on after they have been given up.
fn nothing_lands_in_a_buffer_once_its_call_has_ended(flags: &str) {
    const LENGTH: usize = 2 << 20;
    let node = Node::start(&format!("{flags} --shards 1"));
    let (cache, blocks) = (node.cache(), chain(&node.cache(), 1, 8, LENGTH));
    assert_stores(&cache, &blocks);
    let shared = || SharedBuffer::new(LENGTH).unwrap();
    for round in 0..12 {
        let cache = node.cache();
        cache.lookup(&[blocks[0].0]);
        let buffers = blocks
            .iter()
            .map(|&(id, _)| (id, Either((round % 3 > 0).then(shared), vec![0; LENGTH])));
        let pending = cache.start_load(buffers.collect());
        pending.wait_for(Duration::from_micros(400 * round));
        node.process.signal(Signal::STOP);
        pending.cancel();
        let (_, loaded) = pending.wait();
        let (mut usable, mut retired): (Vec<_>, Vec<_>) =
            loaded.into_iter().partition(|(_, buffer)| buffer.reclaim());
        usable.iter_mut().for_each(|(_, buffer)| buffer.as_mut().fill(0));
        node.process.signal(Signal::CONT);
        wait_until("nothing is pinned", || node.stat("pinned_bytes") == 0);
        assert!(
            usable.iter_mut().all(|(_, buffer)| buffer.as_mut() == vec![0; LENGTH]),
            "a late copy landed"
        );
        if !retired.is_empty() {
            assert_eq!(cache.load(&mut retired).error(), Some(&Error::Retired));
            wait_until("the node has let go", || {
                retired.iter().all(|(_, buffer)| buffer.reclaim())
            });
            assert_eq!(cache.load(&mut retired).prefix(), retired.len());
        }
    }
}

/// A shared buffer if there is one, and else a plain one.
struct Either(Option<SharedBuffer>, Vec<u8>);

impl Either {
    fn reclaim(&self) -> bool {
        self.0.as_ref().is_none_or(|shared| shared.reclaim())
    }
}

impl AsMut<[u8]> for Either {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0.as_mut().map_or(&mut self.1, |shared| shared)
    }
}

fn pairing_has_no_mismatch(flags: &str) {
    let node = Node::start(flags);
    let (link, token) = (node.link.unwrap().name(), node.path("token"));
    let mut ways = vec![format!("--server {} --token-file {}", node.address, token.display())];
    // The smallest node evicts, but the simulator starts it without an emulator.
    ways.extend(
        std::env::var_os("KVDOCK_TEST_RUNNER")
            .is_none()
            .then(|| format!("--kvdockd {KVDOCKD} -- {flags}")),
    );
    for way in ways {
        let report = sim(&format!("pair --json --seeds 2 --link {link} {way}")).json(0);
        assert_eq!((&report["mismatches"], &report["link"]), (&0.into(), &link.into()));
    }
}
