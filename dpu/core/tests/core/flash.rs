//! Blocks on flash while the node runs.

use kvdock_core::flash::{INDEX_BYTES_PER_BLOCK, IoKind};
use kvdock_core::{Action, Rejected};
use kvdock_proto::{Op, Status};

use crate::disks::{Disks, small, with_flash};
use crate::rig::{PAGE, blank, block_version, statuses};

#[test]
fn a_block_that_left_dram_comes_back_in_one_read() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    let long = block_version(1000, 3 * PAGE, 0);
    let generation = disks.run(Op::Put, &long).item.generation;
    disks.fill(0..100);
    disks.asked.clear();
    let found = disks.run(Op::Lookup, &long).item;
    assert_eq!((found.status, found.generation, found.length), (Status::Ok, generation, 3 * PAGE));
    assert_eq!(disks.status(Op::Put, &block_version(1000, 3 * PAGE, 1)), Status::Exists);
    assert_eq!(disks.status(Op::Get, &long.with_generation(generation + 1)), Status::Absent);
    assert_eq!(disks.status(Op::Get, &block_version(1000, 5, 0)), Status::WrongLength);
    assert!(disks.loads(&long) && disks.loads(&long));
    assert_eq!(disks.asked_for(IoKind::Read), [u64::from(3 * PAGE)]);
    assert_eq!(disks.stat("flash_read_bytes"), u64::from(3 * PAGE));
    assert!((0..100).all(|name| disks.loads(&small(name))));
    disks.pass(200);
    assert_eq!((disks.stat("flash_blocks"), disks.stat("flash_used_bytes")), (101, 103 * 4096));
    disks.rig.assert_at_rest(0);

    disks.host = disks.rig.connect(1);
    assert!(!disks.loads(&long), "another tenant got the block");
}

#[test]
fn large_reads_take_turns() {
    let mut disks = Disks::new(with_flash(8192, &[20_000]));
    let blocks: Vec<_> = (0..12).map(|name| block_version(name, 1 << 20, 0)).collect();
    blocks.iter().for_each(|block| _ = disks.run(Op::Put, block));
    disks.stop_and_start();
    disks.offer(Op::Get, &blocks.iter().map(blank).collect::<Vec<_>>()).unwrap();
    let rig = &mut disks.rig;
    let started: Vec<_> = std::iter::from_fn(|| rig.shard.poll_flash(&mut rig.arena)).collect();
    assert_eq!(started.iter().map(|io| io.kind).collect::<Vec<_>>(), [IoKind::Read; 4]);
    rig.shard.handle_flash_end(started[0].id, false, &mut rig.arena);
    let next = std::iter::from_fn(|| rig.shard.poll_flash(&mut rig.arena));
    assert_eq!(next.filter(|io| io.kind == IoKind::Read).count(), 1);
}

#[test]
fn small_blocks_are_written_together_and_in_sequence() {
    let mut disks = Disks::new(with_flash(8192, &[20_000]));
    disks.asked.clear();
    disks.fill(0..511);
    assert_eq!(disks.asked_for(IoKind::Write), [1 << 20]);
    disks.pass(100);
    assert_eq!(disks.asked_for(IoKind::Write), [1 << 20, 255 * 4096]);
    assert_eq!(disks.asked[0].offset + (1 << 20), disks.asked[1].offset);
}

#[test]
fn a_record_that_is_not_the_one_asked_for_is_a_miss() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    disks.fill(0..50);
    disks.pass(2000);
    let (own, other) = (disks.host, disks.rig.connect(1));
    disks.host = other;
    disks.run(Op::Put, &block_version(3, 1000, 1));
    disks.pass(2000);
    disks.host = own;
    for (from, to) in [(small(1), small(0)), (block_version(3, 1000, 1), small(3))] {
        let [from, to] = [from, to].map(|block| disks.find(&block));
        disks.images[0].copy_within(from..from + 4096, to);
    }
    disks.rot(0, disks.find(&small(2)) + 999);
    for block in [0, 2, 3].map(small) {
        assert_eq!(disks.status(Op::Lookup, &block), Status::Ok);
        assert!(!disks.loads(&block));
        assert_eq!(disks.status(Op::Lookup, &block), Status::Absent);
    }
    disks.fails = |io| io.kind == IoKind::Read;
    assert!(!disks.loads(&small(4)));
    assert_eq!((disks.stat("flash_bad_records"), disks.stat("flash_failed_logs")), (4, 0));
    assert_eq!(disks.status(Op::Put, &small(0)), Status::Ok);
}

#[test]
fn a_rotted_payload_is_never_sent_and_is_dropped_from_flash() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    disks.fill(0..50);
    disks.rot(0, disks.find(&small(0)) + 500);
    assert_eq!(disks.status(Op::Get, &small(0)), Status::Absent);
    assert_eq!(disks.status(Op::Recheck, &small(1)), Status::Ok);
    disks.stop_and_start();
    assert_eq!(disks.present(0..2), [1]);
}

#[test]
fn a_full_device_drops_its_oldest_and_keeps_the_reused_without_writing_them_again() {
    let mut disks = Disks::new(with_flash(64, &[4000]));
    let capacity = disks.stat("flash_capacity_bytes") / 4096 / 16;
    let block = |name| block_version(name, 16 * PAGE, 0);
    for name in 0..5 * capacity {
        assert_eq!(disks.status(Op::Put, &block(name)), Status::Ok);
        if name > capacity / 2 && name % 4 == 0 {
            assert!(disks.loads(&block(name / 4 % 10)), "a block in use was dropped at {name}");
        }
    }
    disks.pass(2000);
    assert_eq!(disks.status(Op::Lookup, &block(3 * capacity)), Status::Absent);
    assert!((capacity * 41 / 10..5 * capacity).all(|name| disks.loads(&block(name))));
    let [held, evicted] = ["flash_blocks", "flash_evictions"].map(|name| disks.stat(name));
    assert!(held * 100 > capacity * 98 && held + evicted == 5 * capacity, "{held} {evicted}");
    let [new, again] =
        ["flash_written_bytes", "flash_rewritten_bytes"].map(|name| disks.stat(name));
    assert_eq!((new, again), (5 * capacity * 16 * 4096, 0));
}

#[test]
fn when_the_index_is_full_the_oldest_records_go() {
    let mut config = with_flash(16, &[4000]);
    let flash = config.flash.as_mut().unwrap();
    flash.index_bytes = 200 * 64;
    assert_eq!((INDEX_BYTES_PER_BLOCK, flash.heap_bytes()), (64, 252 * 78));
    let mut disks = Disks::new(config);
    disks.fill(0..1000);
    disks.pass(2000);
    assert!(disks.stat("flash_capacity_blocks") == 252 && disks.stat("flash_blocks") > 245);
    assert!(disks.rig.shard.is_flash_index_too_small());
    assert!(disks.present(0..740).is_empty() && disks.present(760..1000).len() == 240);
}

#[test]
fn no_block_is_larger_than_half_of_a_zone() {
    let mut disks = Disks::new(with_flash(200, &[100]));
    let largest = disks.host.welcome.limits.max_block;
    assert_eq!(largest, 46 * PAGE);
    assert_eq!(disks.status(Op::Put, &block_version(99, largest + 1, 0)), Status::TooLarge);
    for name in 0..20 {
        let block = block_version(name, largest, 0);
        assert_eq!(disks.status(Op::Put, &block), Status::Ok);
        disks.stop_and_start();
        assert!(disks.loads(&block));
    }
}

#[test]
fn writers_wait_for_flash_and_no_acknowledged_block_is_dropped() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    disks.holds = |io| io.kind == IoKind::Write;
    disks.fill(0..5);
    assert_eq!(disks.offer(Op::Put, &[small(5)]).err(), Some(Rejected::Backpressure));
    assert!(disks.loads(&small(0)), "a reader was held up");
    disks.pass(4900);
    assert!(disks.offer(Op::Put, &[small(5)]).is_err());

    // Nobody waits for a device that has stalled. Half of DRAM may, and then writers are refused.
    disks.pass(300);
    disks.fill(5..9);
    assert_eq!(disks.status(Op::Put, &small(9)), Status::Full);
    disks.holds = |_| false;
    disks.settle();
    disks.fill(9..100);
    disks.pass(200);
    assert_eq!((disks.stat("flash_blocks"), disks.stat("flash_skipped")), (100, 0));
}

#[test]
fn writers_go_on_in_the_order_that_they_came_but_not_behind_another_tenant() {
    let mut disks = Disks::new(with_flash(32, &[400]));
    disks.holds = |io| io.kind == IoKind::Write;
    disks.fill(0..9);
    let mut hosts = [0, 0, 1].map(|tenant| disks.rig.connect(tenant));
    let heads = hosts.each_mut().map(|host| host.head(Op::Put));
    let offer = |disks: &mut Disks, n: usize| {
        disks
            .rig
            .shard
            .handle_request(hosts[n].handle, heads[n], &[small(50 + n as u64).item])
            .is_ok()
    };
    assert_eq!([0, 1, 2].map(|n| offer(&mut disks, n)), [false, false, true]);
    disks.holds = |_| false;
    disks.settle();
    assert_eq!([1, 0, 1].map(|n| offer(&mut disks, n)), [false, true, true]);
}

#[test]
fn a_block_that_flash_has_lost_is_written_again_when_it_is_used() {
    let mut disks = Disks::new(with_flash(256, &[100]));
    disks.fill(0..200);
    disks.pass(200);
    assert!(disks.loads(&small(0)) && disks.asked_for(IoKind::Read).len() == 2);
    disks.pass(1300);
    disks.cut_power();
    assert_eq!(disks.present(0..10), [0]);
}

#[test]
fn reads_do_not_queue_behind_writes() {
    let mut disks = Disks::new(with_flash(64, &[800]));
    disks.fill(0..200);
    disks.pass(2000);
    disks.holds = |_| true;
    let reading = disks.offer(Op::Get, &[blank(&small(0))]).unwrap();
    disks.settle();
    for name in 200..210 {
        disks.rig.run(&mut disks.host, Op::Put, &small(name));
        disks.pass(100);
    }
    let kinds: Vec<_> = disks.held.iter().map(|io| io.kind).collect();
    assert_eq!(kinds, [&[IoKind::Read][..], &[IoKind::Write; 8]].concat());
    disks.holds = |io| io.kind == IoKind::Write;
    assert_eq!(statuses(&disks.resume(&reading).unwrap()), [Status::Ok]);
}

#[test]
fn a_slow_device_costs_misses_on_its_own_blocks() {
    let mut disks = Disks::new(with_flash(64, &[400, 400]));
    disks.fill(0..300);
    disks.pass(2000);
    let on_first = |disks: &Disks, name| {
        disks.images[0].chunks(4096).any(|page| page.starts_with(&small(name).bytes))
    };
    let (first, second): (Vec<u64>, Vec<u64>) = (0..100).partition(|&name| on_first(&disks, name));
    assert!(first.len() > 30 && second.len() > 30);
    disks.holds = |io| io.device == 0;
    let both = disks.offer(Op::Get, &[blank(&small(first[0])), blank(&small(second[0]))]).unwrap();
    disks.pass(900);
    assert!(matches!(both.action, Action::Wait(_)) && disks.resume(&both).is_none());
    assert_eq!(disks.stat("items_moving"), 2);
    disks.pass(300);
    assert_eq!(statuses(&disks.resume(&both).unwrap()), [Status::Absent, Status::Ok]);
    assert_eq!(disks.present(0..100), second);
    disks.fill(300..400);
    disks.holds = |_| false;
    disks.pass(200);
    assert!((0..400).all(|name| disks.loads(&small(name))));
    disks.rig.assert_at_rest(0);
}

#[test]
fn a_failed_device_is_taken_out_and_its_blocks_are_not_durably_invalid_until_it_is_retired() {
    let mut disks = Disks::new(with_flash(16, &[400, 400]));
    disks.fill(0..100);
    disks.pass(2000);
    disks.fails = |io| io.device == 0 && io.kind == IoKind::Write;
    disks.fill(100..200);
    assert_eq!([(); 2].map(|()| disks.rig.shard.poll_failed_device()), [Some(0), None]);
    assert_eq!(disks.stat("flash_failed_logs"), 1);
    assert_eq!(disks.present(130..200).len(), 70);
    let lost = (0..100).find(|&name| !disks.loads(&small(name))).unwrap();
    let invalidation = disks.offer(Op::Invalidate, &[small(lost)]).unwrap();
    assert!(disks.resume(&invalidation).is_none());
    disks.rig.shard.handle_retired(0);
    assert_eq!(statuses(&disks.resume(&invalidation).unwrap()), [Status::Ok]);
}

#[test]
fn a_device_that_hangs_for_a_minute_has_failed_and_keeps_its_memory() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    disks.holds = |io| io.kind == IoKind::Write;
    disks.fill(0..1);
    disks.pass(59_000);
    assert_eq!(disks.rig.shard.poll_failed_device(), None);
    disks.pass(2000);
    assert_eq!(disks.rig.shard.poll_failed_device(), Some(0));
    disks.fill(1..50);
    assert_eq!(disks.stat("pinned_bytes"), 4096);
    disks.rig.shard.save_all();
    disks.settle();
    assert!(disks.rig.shard.is_saved());
}

#[test]
fn a_write_budget_keeps_its_last_half_for_reused_blocks() {
    let mut config = with_flash(128, &[400]);
    // An hour's worth can be saved up: 44 pages, of which the start's superblocks take 2.
    config.flash.as_mut().unwrap().bytes_per_day = Some(24 * 44 * 4096);
    let mut disks = Disks::new(config);
    disks.fill(0..100);
    disks.pass(100);
    assert_eq!((disks.stat("flash_blocks"), disks.stat("flash_skipped")), (20, 80));
    assert!((0..100).all(|name| disks.loads(&small(name))));
    disks.pass(100);
    assert_eq!(disks.stat("flash_blocks"), 42);
    disks.pass(3_600_000);
    disks.fill(100..200);
    disks.pass(100);
    assert!((60..=66).contains(&disks.stat("flash_blocks")));
}

#[test]
fn a_reader_that_leaves_while_it_waits_leaks_nothing() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    disks.fill(0..50);
    disks.pass(2000);
    disks.offer(Op::Get, &[blank(&small(0)), blank(&small(49))]).unwrap();
    disks.rig.shard.handle_link_down(disks.host.handle, None);
    disks.settle();
    assert_eq!(disks.rig.next_action(), None);
    disks.rig.assert_at_rest(0);
    assert_eq!((disks.stat("get.aborted"), disks.stat("get.absent")), (1, 1));
}

#[test]
fn devices_fill_in_step_even_if_the_large_one_is_the_busier() {
    let mut disks = Disks::new(with_flash(64, &[2000, 200]));
    for name in 0..900 {
        disks.holds = |io| io.device == 0;
        disks.offer(Op::Put, &[small(name)]).iter().for_each(|put| drop(disks.resume(put)));
        disks.settle();
        if name % 30 == 29 {
            disks.holds = |_| false;
            disks.settle();
        }
    }
    assert!(disks.stat("flash_blocks") > 450 && disks.stat("flash_evictions") == 0);
}

#[test]
fn keys_that_are_not_hashes_are_told_apart() {
    let mut disks = Disks::new(with_flash(16, &[2000]));
    let keys = (0..32)
        .map(|at| std::array::from_fn(|n| u8::from(n == at)))
        .chain((0..=255).map(|n| [n; 32]));
    for key in keys {
        let mut block = small(0);
        block.item.key.0 = key;
        assert_eq!(disks.status(Op::Put, &block), Status::Ok);
    }
}

#[test]
fn a_generation_can_be_invalidated_on_a_slow_device() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    let named = small(0).with_generation(disks.run(Op::Put, &small(0)).item.generation);
    disks.fill(1..50);
    disks.pass(2000);
    disks.holds = |io| io.kind == IoKind::Read;
    let reading = disks.offer(Op::Get, &[blank(&small(1))]).unwrap();
    disks.pass(1300);
    disks.resume(&reading).unwrap();
    assert_eq!(disks.status(Op::Invalidate, &named.with_generation(u64::MAX)), Status::Absent);
    assert_eq!(disks.status(Op::Invalidate, &named), Status::Ok);
    disks.holds = |_| false;
    disks.pass(200);
    assert_eq!(disks.present(0..2), [1]);
}

#[test]
fn a_tenant_at_its_cap_waits_for_nothing_that_it_has() {
    let mut config = with_flash(32, &[400]);
    config.tenants[1].cap = u64::from(4 * PAGE);
    let mut disks = Disks::new(config);
    disks.holds = |io| io.kind == IoKind::Write;
    let (other, capped) = (disks.host, disks.rig.connect(1));
    disks.host = capped;
    disks.fill(0..4);
    assert!(disks.offer(Op::Put, &[small(4)]).is_err());
    assert!(disks.loads(&small(0)) && !disks.loads(&small(9)));
    disks.host = other;
    disks.fill(10..12);
}

#[test]
fn padding_reaches_the_device_as_zeroes() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    (0..32).for_each(|name| _ = disks.run(Op::Put, &block_version(name, PAGE, 0)));
    disks.fill(100..101);
    disks.pass(200);
    assert_eq!(disks.images[0][disks.find(&small(100)) + 1000..][..3096], [0; 3096]);
}

#[test]
fn writes_that_hang_on_a_failed_device_hold_up_neither_writers_nor_a_stop() {
    let mut disks = Disks::new(with_flash(32, &[4000, 400]));
    disks.holds = |io| io.device == 0 && io.kind == IoKind::Write;
    disks.fill(0..1);
    disks.pass(100);
    let mut name = 0;
    while disks.held.is_empty() || disks.stat("pinned_bytes") < 12 * 4096 {
        name += 1;
        disks.run(Op::Put, &block_version(name, 12 * PAGE, 0));
        disks.pass(100);
    }
    disks.pass(61_000);
    assert_eq!(disks.rig.shard.poll_failed_device(), Some(0));
    disks.fill(100..200);
    disks.rig.shard.save_all();
    disks.settle();
    assert!(disks.rig.shard.is_saved());
}

#[test]
fn a_block_that_follows_itself_in_a_chain_harms_nothing() {
    let mut disks = Disks::new(with_flash(16, &[200]));
    for name in 0..300 {
        let mut deeper = small(name);
        deeper.item.depth = 1;
        disks.fill(name..name + 1);
        disks.run(Op::Invalidate, &deeper);
        disks.run(Op::Put, &deeper);
    }
    disks.stop_and_start();
    assert_eq!(disks.present(0..300), Vec::from_iter(300 - disks.stat("flash_blocks")..300));
}

#[test]
fn reads_that_queue_for_a_slow_device_give_their_memory_back() {
    let mut disks = Disks::new(with_flash(1024, &[2000]));
    disks.fill(0..200);
    disks.stop_and_start();
    disks.holds = |io| io.kind == IoKind::Read;
    let blocks: Vec<_> = (0..200).map(|name| blank(&small(name))).collect();
    let reading = disks.offer(Op::Get, &blocks).unwrap();
    disks.pass(1300);
    assert_eq!(statuses(&disks.resume(&reading).unwrap()), [Status::Absent; 200]);
    assert_eq!((disks.held.len(), disks.stat("pinned_bytes")), (128, 128 * 4096));
}

#[test]
fn a_load_waits_for_memory_that_other_reads_hold_until_they_are_overdue() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    let blocks = [0, 1].map(|name| block_version(name, 8 * PAGE, 0));
    blocks.iter().for_each(|block| _ = disks.run(Op::Put, block));
    disks.stop_and_start();
    disks.holds = |io| io.kind == IoKind::Read;
    disks.offer(Op::Get, &blocks[..1]).unwrap();
    assert_eq!(disks.offer(Op::Get, &blocks[1..]).err(), Some(Rejected::Backpressure));
    disks.pass(1300);
    let put = block_version(2, 8 * PAGE, 0);
    assert!(disks.offer(Op::Put, &[put]).is_ok());
}
