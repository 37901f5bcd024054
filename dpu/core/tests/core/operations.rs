//! What each operation does when nothing goes wrong around it.

use kvdock_core::ShardConfig;
use kvdock_proto::{CacheIdentity, Checksum, Item, Op, RequestHead, Status};

use crate::rig::{Block, PAGE, Rig, block, block_version, config, statuses};

#[test]
fn the_first_commit_wins() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let (first, second) = (block_version(1, PAGE, 0), block_version(1, PAGE, 1));
    let writing = rig.begin(&mut host, Op::Put, std::slice::from_ref(&first));
    let mut rival = rig.connect(0);
    assert_eq!(rig.status(&mut rival, Op::Put, &second), Status::Busy);
    rig.finish(writing);
    assert_eq!(rig.status(&mut rival, Op::Put, &second), Status::Exists);
    assert_eq!(rig.status(&mut rival, Op::Reserve, &second), Status::Exists);
    assert_eq!(rig.load(&mut rival, &first), Ok(first.bytes));
}

#[test]
fn a_reserved_key_is_busy_until_it_is_invalidated_or_lapses() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    (1..=2)
        .for_each(|name| assert_eq!(rig.reserve(&mut host, &block(name), 5000).status, Status::Ok));
    for op in [Op::Lookup, Op::Put, Op::Reserve] {
        assert_eq!(rig.status(&mut host, op, &block(1)), Status::Busy);
    }
    assert_eq!(rig.status(&mut host, Op::Invalidate, &block(1)), Status::Ok);
    assert_eq!((rig.stat(0, "used_bytes"), rig.stat(0, "holds")), (u64::from(PAGE), 1));
    rig.pass(5200);
    assert_eq!((rig.stat(0, "used_bytes"), rig.stat(0, "lapsed_holds")), (0, 1));
    rig.fill(&mut host, 1..3);
    rig.assert_at_rest(0);
}

#[test]
fn invalidation_stops_a_write_in_progress() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let writing = rig.begin(&mut host, Op::Put, &[block(1)]);
    let mut other = rig.connect(0);
    assert_eq!(rig.status(&mut other, Op::Invalidate, &block(1)), Status::Ok);
    assert_eq!(statuses(&rig.finish(writing)), [Status::Cancelled]);
    assert_eq!(rig.status(&mut other, Op::Invalidate, &block(1)), Status::Absent);
    assert_eq!(rig.stat(0, "used_bytes"), 0);
}

#[test]
fn a_handover_does_not_have_an_invalidated_write_sent_again() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let writing = rig.begin(&mut host, Op::Put, &[block(1), block(2)]);
    let mut other = rig.connect(0);
    assert_eq!(rig.status(&mut other, Op::Invalidate, &block(1)), Status::Ok);
    rig.shard.begin_handover(1000);
    assert_eq!(statuses(&rig.finish(writing)), [Status::Cancelled, Status::Aborted]);
}

#[test]
fn recheck_drops_only_a_bad_copy() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    rig.fill(&mut host, 0..2);
    rig.arena[100] ^= 1;
    let head = host.head(Op::Recheck);
    let checked = rig.send(&host, head, &[block(0), block(1)]);
    assert_eq!(statuses(&checked), [Status::Corrupt, Status::Ok]);
    assert_eq!(rig.load(&mut host, &block(0)), Err(Status::Absent));
    assert_eq!(rig.load(&mut host, &block(1)), Ok(block(1).bytes));
}

#[test]
fn a_chains_tail_is_evicted_before_its_head() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let mut chain: Vec<Block> = (0..4).map(block).collect();
    (0..).zip(&mut chain).for_each(|(depth, block)| block.item.depth = depth);
    for (op, part) in [(Op::Put, 0..2), (Op::Get, 0..1), (Op::Get, 1..2), (Op::Put, 2..4)] {
        let head = host.head(op);
        rig.send(&host, head, &chain[part]);
    }
    rig.fill(&mut host, 10..16);
    let head = host.head(Op::Lookup);
    let found = rig.send(&host, head, &chain);
    assert_eq!(statuses(&found), [Status::Ok, Status::Ok, Status::Absent, Status::Absent]);
}

#[test]
fn items_that_cannot_be_served_are_refused_by_cause() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    rig.fill(&mut host, 0..1);
    assert_eq!(rig.load(&mut host, &block_version(0, PAGE - 1, 0)), Err(Status::WrongLength));
    assert_eq!(
        rig.status(&mut host, Op::Reserve, &block_version(1, 5 * PAGE, 0)),
        Status::TooLarge
    );
    let unsummed = Item { checksum: Checksum::default(), ..block(1).item };
    let unsummed = Block { item: unsummed, ..block(1) };
    assert_eq!(rig.status(&mut host, Op::Put, &unsummed), Status::UnknownChecksum);
    let unregistered = RequestHead { namespace: 9, ..host.head(Op::Get) };
    assert_eq!(statuses(&rig.send(&host, unregistered, &[block(0)])), [Status::UnknownNamespace]);

    let (mut rig, mut host) = Rig::with_host(ShardConfig { shards: 2, ..config(8) });
    let foreign = (0..).map(block).find(|block| block.item.key.shard(2) == 1).unwrap();
    assert_eq!(rig.status(&mut host, Op::Put, &foreign), Status::WrongShard);
}

#[test]
fn equal_keys_in_two_namespaces_are_two_blocks() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    rig.fill(&mut host, 0..1);
    rig.shard.handle_register(host.handle, 1, &CacheIdentity::opaque("a", "another model"));
    let head = RequestHead { namespace: 1, ..host.head(Op::Lookup) };
    assert_eq!(statuses(&rig.send(&host, head, &[block(0)])), [Status::Absent]);
}
