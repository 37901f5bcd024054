//! A node with flash, through stops, crashes and operators' mistakes.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kvdock::Outcome;
use kvdock_dpu::Budget;
use kvdock_dpu::config::{Config, Settings};

use crate::support::node::Node;
use crate::support::{assert_contains, assert_loads, assert_stores, chain, hits};
use crate::support::{golden, ids, wait_until};

const FLASH: &str = "--memory 16MiB --flash f --flash-size 128MiB";

macro_rules! under_each_driver {
    ($($test:ident),* $(,)?) => {
        mod io_uring { $(#[test] fn $test() { super::$test(super::on_file("io_uring")) })* }
        mod threads { $(#[test] fn $test() { super::$test(super::on_file("epoll")) })* }
        #[cfg(feature = "spdk")]
        mod spdk { $(#[test] fn $test() { super::$test(super::on_aio_bdev()) })* }
    };
}

under_each_driver!(
    more_than_dram_holds_comes_back_after_a_stop,
    an_invalidation_outlives_a_crash,
    crashes_under_load_give_no_wrong_block,
    two_nodes_cannot_share_a_device,
);

/// A node with 16 MiB of memory and 128 MiB of flash, and the flags that start it again.
type Setup = (Node, String);

fn on_file(io: &str) -> Setup {
    let dir = tempfile::tempdir().unwrap();
    let flags =
        format!("--io {io} --memory 16MiB --flash-size 128MiB --flash {}/f", dir.path().display());
    (Node::start_in(dir, &flags), flags)
}

#[cfg(feature = "spdk")]
fn on_aio_bdev() -> Setup {
    let dir = tempfile::tempdir().unwrap();
    std::fs::File::create(dir.path().join("f")).unwrap().set_len(128 << 20).unwrap();
    let config = crate::support::spdk_config(dir.path(), &dir.path().join("f"), 16 << 20);
    let flags = format!("--memory 16MiB --flash aio --spdk-config {}", config.display());
    (Node::start_in(dir, &flags), flags)
}

fn more_than_dram_holds_comes_back_after_a_stop((mut node, flags): Setup) {
    let cache = node.cache();
    let shapes = [(0, 300, 0), (1000, 300, 5001), (2000, 100, 300_000), (3000, 10, 3 << 20)];
    let chains = shapes.map(|(seed, count, length)| chain(&cache, seed, count, length));
    chains.iter().for_each(|blocks| assert_stores(&cache, blocks));
    node.stop();
    node.restart(&flags);
    assert_contains(&node.process.logged("flash ready"), "blocks=710");
    chains.iter().for_each(|blocks| assert_loads(&node.cache(), blocks));
    assert!(node.cache().store(&chains[1]).outcomes().iter().all(|&o| o == Outcome::Exists));
}

pub fn an_invalidation_outlives_a_crash((mut node, flags): Setup) {
    let blocks = chain(&node.cache(), 1, 100, 300_000);
    assert_stores(&node.cache(), &blocks);
    node.stop();
    node.restart(&flags);
    assert_eq!(node.cache().invalidate(&ids(&blocks)[60..]).prefix(), 40);
    node.restart(&flags);
    assert_loads(&node.cache(), &blocks[..60].to_vec());
    assert_eq!(node.cache().lookup(&ids(&blocks)).prefix(), 60);
    assert_eq!(hits(&node.cache(), &blocks), 60);
}

/// `KVDOCK_CRASH_ROUNDS` makes it longer.
fn crashes_under_load_give_no_wrong_block((mut node, flags): Setup) {
    let rounds = std::env::var("KVDOCK_CRASH_ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    let (keys, mut survivors) = (node.cache(), 0);
    let batch =
        |number: u32| chain(&keys, number * 100, 8, 1000 + (number as usize * 7919) % 400_000);
    let (mut next, mut withdrawn) = (0u32, Vec::new());
    for round in 0..rounds {
        let (cache, is_over) =
            (node.cache().with_timeout(Duration::from_secs(1)), AtomicBool::new(false));
        let recent = next.saturating_sub(60)..next;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    cache.store(&batch(next));
                    hits(&cache, &batch(next - next.min(fastrand::u32(..50))));
                    if next % 7 == 6 && cache.invalidate(&ids(&batch(next - 5))).prefix() == 8 {
                        withdrawn.push(next - 5);
                    }
                    next += 1;
                }
            });
            let goal = 3_000_000 + (round * 7_654_321) % 60_000_000;
            wait_until("the load is under way", || node.stat("flash_written_bytes") > goal);
            is_over.store(true, Ordering::Relaxed);
            node.process.kill();
        });
        node.restart(&flags);
        let cache = node.cache();
        survivors += (recent.start..next).map(|number| hits(&cache, &batch(number))).sum::<usize>();
        for &number in withdrawn.iter().rev().take(20) {
            assert_eq!(hits(&cache, &batch(number)), 0, "an invalidated block came back");
        }
        // The host would turn a torn record into a miss, so ask the node.
        let stats = node.client().stats().unwrap().counters;
        assert!(stats["flash_bad_records"] == 0 && !stats.contains_key("recheck.corrupt"));
    }
    println!(
        "{rounds} crashes, {survivors} hits on earlier blocks, {} invalidations",
        withdrawn.len()
    );
    assert!(survivors > 0 && !withdrawn.is_empty());
}

fn two_nodes_cannot_share_a_device((_node, flags): Setup) {
    let mut other = Node::start("");
    other.stop();
    other.assert_refuses(&flags, "another kvdockd is using it");
}

#[cfg(feature = "spdk")]
#[test]
fn spdk_serves_from_two_bdevs_and_names_one_that_is_missing() {
    let (mut node, flags) = on_aio_bdev();
    node.restart(&format!("{flags} --flash malloc"));
    assert_contains(&node.process.logged("flash ready"), "driver=spdk");
    let blocks = chain(&node.cache(), 1, 200, 300_000);
    assert_stores(&node.cache(), &blocks);
    assert_loads(&node.cache(), &blocks);
    node.stop();
    node.assert_refuses(&format!("{flags} --flash other"), "makes no bdev of this name");
}

#[cfg(not(feature = "spdk"))]
#[test]
fn spdk_is_refused_where_it_is_not_built_in() {
    let mut node = Node::start("");
    node.stop();
    node.assert_refuses("--flash Nvme0n1 --spdk-config spdk.json", "built without SPDK");
}

#[test]
fn rotted_flash_is_a_miss_and_can_be_stored_again() {
    let mut node = Node::start(FLASH);
    let blocks = chain(&node.cache(), 1, 3, 100_000);
    assert_stores(&node.cache(), &blocks);
    node.stop();
    let image = std::fs::read(node.path("f")).unwrap();
    let page = image.chunks(4096).position(|page| *page == blocks[1].1[..4096]).unwrap();
    let file = std::fs::File::options().write(true).open(node.path("f")).unwrap();
    file.write_all_at(&[!blocks[1].1[50_000]], page as u64 * 4096 + 50_000).unwrap();
    node.restart(FLASH);
    let cache = node.cache();
    assert_eq!(hits(&cache, &blocks), 2);
    // The node found it out itself, so no host was sent the bytes.
    assert_eq!((node.stat("flash_bad_records"), node.stat("recheck.corrupt")), (1, 0));
    assert_eq!(cache.lookup(&ids(&blocks)).prefix(), 1);
    assert_stores(&cache, &blocks);
    assert_loads(&cache, &blocks);
}

#[test]
fn what_is_not_its_own_is_erased_only_when_told() {
    let mut node = Node::start("");
    node.stop();
    let sparse = std::fs::File::create(node.path("sparse")).unwrap();
    sparse.set_len(64 << 20).unwrap();
    sparse.write_all_at(b"thesis", 30 << 20).unwrap();
    std::fs::write(node.path("short"), "thesis").unwrap();
    for name in ["sparse", "short"] {
        let (before, flags) =
            (std::fs::read(node.path(name)).unwrap(), format!("--flash {name} --flash-size 64MiB"));
        node.assert_refuses(&flags, "name another, or pass --flash-overwrite");
        assert!(std::fs::read(node.path(name)).unwrap() == before);
        node.restart(&format!("{flags} --flash-overwrite"));
        node.stop();
    }
    node.assert_refuses("--flash missing", "it does not exist; --flash-size makes a file");
    node.assert_refuses("--flash . --flash-size 1GiB", "neither a file nor a block device");
    node.assert_refuses("--flash short --flash short", "listed twice");
    node.assert_refuses("--flash tiny --flash-size 1MiB", "2 shards need 2 MiB");
    node.assert_refuses("--flash huge --flash-size 900TiB", "lower --flash-size");
    node.assert_refuses("--flash-size 1GiB", "add --flash");
    let free = rustix::fs::statvfs(node.dir.path()).map(|own| own.f_bfree * own.f_frsize).unwrap();
    let hollow = std::fs::File::create(node.path("hollow")).unwrap();
    hollow.set_len(2 * free).unwrap();
    node.assert_refuses("--flash hollow", "its file system has");
    assert_eq!(hollow.metadata().unwrap().blocks(), 0);
    std::fs::copy(node.path("short"), node.path("copy")).unwrap();
    node.assert_refuses("--flash short --flash copy", "is a copy of another");
}

#[test]
fn flash_keeps_its_shape_and_moves_to_a_new_node() {
    let mut node = Node::start("--shards 3 --flash f --flash-size 32MiB");
    let blocks = chain(&node.cache(), 1, 30, 10_000);
    assert_stores(&node.cache(), &blocks);
    node.stop();
    node.assert_refuses("--flash f --shards 2", "formatted for 3 shards; use --shards 3");
    node.assert_refuses("--flash f --shards 3 --flash-size 64MiB", "formatted with 32 MiB");

    let mut heir = Node::start(&format!("--flash={}", node.path("f").display()));
    assert_eq!(heir.client().stats().unwrap().shards, 3);
    assert_loads(&heir.cache(), &blocks);
    heir.stop();
    assert_contains(&std::fs::read_to_string(heir.path("state")).unwrap(), "starts = 2");
}

#[test]
fn a_device_that_fails_costs_its_own_blocks_alone() {
    // Writes past the limit on a file's size fail, and only the larger device has any.
    let mut node = Node::start("--flash small --flash-size 32MiB");
    node.stop();
    node.restart("--flash large --flash-size 128MiB");
    node.stop();
    let mut limited = std::process::Command::new("bash");
    limited.args([
        "-c",
        r#"trap '' XFSZ; ulimit -f 32768; exec "$@""#,
        "-",
        crate::support::node::KVDOCKD,
    ]);
    node.restart_with(limited, "--flash small --flash large");
    let blocks = chain(&node.cache(), 1, 50, 100_000);
    assert_stores(&node.cache(), &blocks);
    node.process.logged("\"large\" has failed");
    assert_loads(&node.cache(), &blocks);
    assert_eq!(node.cache().invalidate(&ids(&blocks)[40..]).prefix(), 10);
    node.stop();
    node.restart("--flash small --flash large");
    node.process.logged("\"large\" are dropped, because it has failed");
    assert!(hits(&node.cache(), &blocks) <= 40);
}

#[test]
fn a_purge_empties_a_tenant() {
    let mut node = Node::start(FLASH);
    assert_stores(&node.cache(), &chain(&node.cache(), 1, 30, 10_000));
    node.stop();
    node.restart(&format!("{FLASH} --purge-tenant other"));
    assert_eq!(node.stat("flash_blocks"), 30);
    node.restart(&format!("{FLASH} --purge-tenant Default"));
    node.restart(FLASH);
    assert_eq!(node.stat("flash_blocks"), 0);
}

#[test]
fn the_index_is_within_the_memory() {
    let node = Node::start("--memory 96MiB --flash f --flash-size 2GiB --flash-index 32MiB");
    assert_stores(&node.cache(), &chain(&node.cache(), 1, 1500, 100_000));
    assert!(node.stat("flash_capacity_blocks") > 250_000);
    assert!(node.process.peak_resident_bytes() < (96 + 20) << 20);
}

#[test]
fn the_default_index_is_sized_for_real_blocks_and_keeps_what_a_larger_one_held() {
    let flags = "--memory 96MiB --flash f --flash-size 1280MiB";
    let mut node = Node::start(&format!("{flags} --flash-index 10MiB"));
    let blocks = chain(&node.cache(), 1, 140_000, 10);
    blocks.chunks(20_000).for_each(|some| assert_stores(&node.cache(), &some.to_vec()));
    node.stop();
    node.restart(flags);
    assert_eq!(node.stat("flash_blocks"), 140_000);
    node.restart(&format!("{flags} --flash-index 1MiB"));
    node.process.logged("are dropped, because the flash index is smaller");
    assert!((131_000..132_000).contains(&Node::start(flags).stat("flash_capacity_blocks")));
}

/// Each with the card that it is for and 100 TB of drives.
#[test]
fn each_shipped_profile_fits_its_card() {
    const GIB: u64 = 1 << 30;
    /// The system, Open vSwitch and the firmware.
    const FOR_THE_SYSTEM: u64 = 3 * GIB / 2;
    for (profile, card) in [("storage-side", 48 * GIB), ("host-attached", 32 * GIB)] {
        let etc = std::path::Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../firmware-config")
            .join(profile)
            .join("etc");
        let grub = std::fs::read_to_string(etc.join("default/grub.d/kvdock.cfg")).unwrap();
        let pages: u64 =
            grub.rsplit_once("hugepages=").unwrap().1.trim().trim_end_matches('"').parse().unwrap();
        let shipped = Settings::read(&etc.join("kvdock/kvdockd.toml")).unwrap();
        // A build without their links refuses the settings for those.
        let Settings { memory, shards, flash, flash_index, max_connections, .. } = shipped;
        let settings =
            Settings { shards, flash, flash_index, max_connections, ..Settings::default() };
        let budget = Budget::plan(
            Config::new(settings).unwrap(),
            memory.unwrap().0,
            &[50_000_000_000_000; 2],
        )
        .unwrap();
        let reserved = pages * (2 << 20);
        assert!(budget.huge_pages <= reserved, "{profile}: {budget:?}");
        assert!(
            reserved + budget.heap + budget.connections + FOR_THE_SYSTEM <= card,
            "{profile}: {budget:?}"
        );
        println!("{profile}: {budget:?}");
    }
}

#[test]
fn large_blocks_from_many_clients_wait_their_turn() {
    let node = Node::start("--memory 64MiB --shards 2 --flash f --flash-size 1GiB");
    let caches = [(); 8].map(|()| node.cache());
    let chains: Vec<_> =
        (0..).zip(&caches).map(|(n, cache)| chain(cache, 100 * n, 3, 8 << 20)).collect();
    for check in [assert_stores, assert_loads] {
        std::thread::scope(|scope| {
            caches
                .iter()
                .zip(&chains)
                .for_each(|(cache, blocks)| _ = scope.spawn(move || check(cache, blocks)));
        });
    }
}

#[test]
fn flash_of_format_1_opens_whole() {
    let dir = tempfile::tempdir().unwrap();
    for name in ["flash", "tiers"] {
        std::fs::copy(golden("v1").join(name), dir.path().join(name)).unwrap();
    }
    let node = Node::start_in(dir, "--flash=flash");
    assert_eq!(node.stat("flash_blocks"), 2);
    for (name, text) in [("kept", "first\n"), ("replaced", "second\n")] {
        assert_eq!(node.kvdock(&format!("get {name} --output out")).code, 0);
        assert_eq!(std::fs::read_to_string(node.path("out")).unwrap(), text);
    }
    assert_eq!(node.kvdock("get withdrawn --output out").code, 1);
    assert_contains(&std::fs::read_to_string(node.path("tiers")).unwrap(), "s3://golden/v1");
}
