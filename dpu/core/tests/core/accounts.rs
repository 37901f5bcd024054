//! Sizes, gauges and lifetimes, to the byte and the tick.

use kvdock_core::{Cursor, MemoryPlan, ShardConfig, Usage};
use kvdock_proto::{CacheIdentity, MAX_BLOCK, Message, Op, RefusalCode, RequestHead, Status};

use crate::rig::{PAGE, Rig, blank, block, block_version, config, statuses};

#[test]
fn a_plan_leaves_its_tables_their_share() {
    let arena = |memory| MemoryPlan::within(memory).map(MemoryPlan::arena_bytes);
    assert_eq!(arena(1 << 20), Some(241 * 4096));
    assert_eq!(arena(512 << 30), Some((512 << 30) / (4096 + 245) * 4096));
    assert_eq!([arena((1 << 20) - 1), arena((512 << 30) + 1)], [None, None]);
    let limits = |pages| MemoryPlan::of_pages(pages).limits();
    assert_eq!((limits(3).max_block, limits(3).max_payload), (6144, 6144));
    assert_eq!(limits(1 << 20).max_block, MAX_BLOCK);
}

#[test]
fn gauges_and_totals_follow_the_blocks() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let (short, long) = (block_version(1, 10, 0), block_version(2, 5000, 0));
    [&short, &long, &long].into_iter().for_each(|block| _ = rig.run(&mut host, Op::Put, block));
    [&short, &short, &block(3)].into_iter().for_each(|block| _ = rig.load(&mut host, block));
    rig.pin(&mut host, &long);
    let names = ["bytes_stored", "bytes_served", "block_bytes", "used_bytes", "pinned_bytes"];
    assert_eq!(names.map(|name| rig.stat(0, name)), [5010, 20, 5010, 9216, 5120]);
    assert_eq!(
        rig.shard.usage(0),
        Usage { blocks: 2, used_bytes: 9216, evictions: 0, received: 7 }
    );
    rig.run(&mut host, Op::Invalidate, &short);
    rig.connect(0);
    assert_eq!(["block_bytes", "sessions"].map(|name| rig.stat(0, name)), [5000, 2]);
    assert!(rig.stats(1).iter().all(|(name, &value)| value == 0 || name == "capacity_bytes"));
    let Some(Message::Stats { id: 9, counters, .. }) = rig.shard.stats_reply(host.handle, 9) else {
        panic!("no stats");
    };
    assert_eq!(counters, rig.shard.stats(0));
}

#[test]
fn a_namespace_lasts_while_a_block_or_a_link_uses_it() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    rig.fill(&mut host, 0..1);
    rig.shard.handle_register(host.handle, 1, &CacheIdentity::opaque("a", "another"));
    assert_eq!(rig.stat(0, "namespaces"), 2);
    rig.shard.handle_link_down(host.handle, None);
    assert_eq!(rig.stat(0, "namespaces"), 1);
    let mut host = rig.connect(0);
    rig.run(&mut host, Op::Invalidate, &block(0));
    rig.shard.handle_goodbye(host.handle);
    assert_eq!(["namespaces", "sessions"].map(|name| rig.stat(0, name)), [0, 1]);
}

#[test]
fn reservations_transfers_and_sessions_last_their_time_and_one_tick_more() {
    let (mut rig, mut host) = Rig::with_host(ShardConfig { resume_ms: 3000, ..config(8) });
    let mut slow = rig.connect(1);
    rig.fill(&mut host, 0..1);
    rig.pass(500);
    rig.reserve(&mut host, &block(9), 1000);
    rig.begin(&mut slow, Op::Put, &[block(1)]);
    rig.shard.handle_link_down(host.handle, None);
    let mut standing = |ms| {
        rig.pass(ms);
        (rig.stat(0, "holds"), rig.closed(&slow), rig.stat(0, "sessions"))
    };
    let late = Some(RefusalCode::TimedOut);
    assert_eq!([1000, 100].map(&mut standing), [(1, None, 1), (0, None, 1)]);
    assert_eq!([900, 100].map(&mut standing), [(0, None, 1), (0, late, 1)]);
    assert_eq!([900, 100].map(&mut standing), [(0, late, 1), (0, late, 0)]);
}

#[test]
fn things_lapse_between_ticks_too() {
    let (mut rig, mut host) = Rig::with_host(ShardConfig { resume_ms: 150, ..config(8) });
    let mut slow = rig.connect(1);
    rig.fill(&mut host, 0..1);
    rig.reserve(&mut host, &block(9), 50);
    let head = RequestHead { budget_ms: 50, ..slow.head(Op::Put) };
    rig.start(&slow, head, &[block(1)]);
    rig.pass(100);
    assert_eq!((rig.stat(0, "holds"), rig.closed(&slow)), (0, Some(RefusalCode::TimedOut)));
    rig.pass(200);
    assert_eq!(rig.stat(1, "sessions"), 0);
}

#[test]
fn a_session_with_a_reservation_is_not_dropped_for_room_and_takes_only_its_own_along() {
    let (mut rig, mut holder) = Rig::with_host(ShardConfig { max_sessions: 2, ..config(8) });
    rig.fill(&mut holder, 0..1);
    rig.reserve(&mut holder, &block(9), 5000);
    // This moves the ack watermark past every record.
    rig.run(&mut holder, Op::Lookup, &block(0));
    let idle = rig.connect(0);
    [holder, idle].into_iter().for_each(|host| rig.shard.handle_link_down(host.handle, None));
    let newcomer = rig.connect(0);
    rig.shard.handle_goodbye(newcomer.handle);
    assert!(rig.resume(&holder).welcome.resumed && rig.stat(0, "holds") == 1);
}

#[test]
fn a_block_in_several_extents_moves_whole_in_ranges_of_any_length() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    rig.fill(&mut host, 0..8);
    [1, 3, 6].into_iter().for_each(|name| _ = rig.run(&mut host, Op::Invalidate, &block(name)));
    let split = block_version(9, 3 * PAGE - 100, 0);
    assert_eq!(rig.status(&mut host, Op::Put, &split), Status::Ok);
    assert_eq!(rig.stat(0, "evictions"), 0);
    let reading = rig.begin(&mut host, Op::Get, &[blank(&split)]);
    assert_eq!(rig.ranges(&reading).len(), 3);
    for limit in [1000, 2048, PAGE, 5000] {
        let (mut cursor, mut bytes) = (Cursor::default(), Vec::<u8>::new());
        while let Some(range) = rig.shard.next_range(reading.in_flight(), &mut cursor, limit) {
            assert!((1..=limit).contains(&range.length) && range.offset as usize == bytes.len());
            assert_eq!(rig.shard.item(reading.in_flight(), &range).key, split.item.key);
            let start = usize::try_from(range.arena.unwrap()).unwrap();
            bytes.extend(&rig.arena[start..][..range.length as usize]);
        }
        assert!(bytes == split.bytes);
    }
    assert_eq!(statuses(&rig.finish(reading)), [Status::Ok]);
    assert_eq!(rig.status(&mut host, Op::Recheck, &split), Status::Ok);
}

#[test]
fn a_repeat_gets_the_generations_of_its_first_run() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    for (op, reserve_ms) in [(Op::Put, 0), (Op::Reserve, 500)] {
        let names = if op == Op::Reserve { [3, 0, 4] } else { [0, 0, 1] };
        let (head, blocks) = (RequestHead { reserve_ms, ..host.head(op) }, names.map(block));
        let mut answer = || -> Vec<_> {
            rig.send(&host, head, &blocks)
                .iter()
                .map(|b| (b.item.status, b.item.generation))
                .collect()
        };
        let first = answer();
        assert!(first[2].1 == first[0].1 + 2 && answer() == first, "{op:?}");
    }
    assert_eq!(rig.stat(0, "holds"), 2);
}
