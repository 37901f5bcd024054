//! One test for each promise that the core keeps, under the promise's name.

use kvdock_core::{Rejected, ShardConfig, TransferEnd};
use kvdock_proto::{CacheIdentity, Message, Op, RefusalCode, RequestHead, Status};

use crate::rig::{
    Block, PAGE, Rig, blank, block, block_version, config, credential, statuses, table,
};

#[test]
fn whole_or_miss() {
    let (mut rig, mut writer) = Rig::with_host(config(8));
    let mut reader = rig.connect(0);
    let mut writing = rig.begin(&mut writer, Op::Put, &[block(1)]);
    rig.move_bytes(&mut writing);
    assert_eq!(rig.status(&mut reader, Op::Lookup, &block(1)), Status::Absent);
    assert_eq!(rig.load(&mut reader, &block(1)), Err(Status::Absent));
    assert_eq!(statuses(&rig.end(writing, TransferEnd::Failed).unwrap()), [Status::Aborted]);
    assert_eq!(rig.load(&mut reader, &block(1)), Err(Status::Absent));

    rig.fill(&mut writer, 1..2);
    assert_eq!(rig.load(&mut reader, &block(1)), Ok(block(1).bytes));
}

#[test]
fn reply_budget() {
    let (mut rig, mut host) = Rig::with_host(config(4));
    assert_eq!(host.welcome.limits.max_payload, 2 * PAGE);
    rig.fill(&mut host, 0..3);
    let reading = rig.begin(&mut host, Op::Get, &[block(0), block(1), block(2)]);
    assert_eq!(rig.stat(0, "pinned_bytes"), u64::from(2 * PAGE));
    assert_eq!(statuses(&rig.finish(reading)), [Status::Ok, Status::Ok, Status::OverBudget]);
}

#[test]
fn drain_before_reuse() {
    let (mut rig, mut slow) = Rig::with_host(config(4));
    let late = rig.begin(&mut slow, Op::Put, &[block(0)]);
    rig.pass(2200);
    assert_eq!(rig.closed(&slow), Some(RefusalCode::TimedOut));
    assert_eq!(rig.stat(0, "quarantined_bytes"), u64::from(PAGE));
    assert_eq!(rig.stat(0, "used_bytes"), u64::from(PAGE));

    let mut host = rig.connect(0);
    rig.fill(&mut host, 1..20);
    assert!(rig.end(late, TransferEnd::Complete).is_none());
    for name in 17..20 {
        assert_eq!(rig.load(&mut host, &block(name)), Ok(block(name).bytes));
    }
    assert_eq!(rig.load(&mut host, &block(0)), Err(Status::Absent));
    rig.assert_at_rest(0);
}

#[test]
fn no_future_slots() {
    let (mut rig, mut host) = Rig::with_host(config(2));
    let first = rig.run(&mut host, Op::Put, &block(0)).generation;
    rig.run(&mut host, Op::Invalidate, &block(0));
    let rewritten = block_version(0, PAGE, 1);
    let second = rig.run(&mut host, Op::Put, &rewritten).generation;
    assert_eq!(rig.load(&mut host, &block(0).with_generation(first)), Err(Status::Absent));
    assert_eq!(rig.load(&mut host, &block(0).with_generation(second + 1)), Err(Status::Absent));
    assert_eq!(rig.load(&mut host, &block(0).with_generation(second)), Ok(rewritten.bytes));
}

#[test]
fn pins_hold() {
    let (mut rig, mut reader) = Rig::with_host(config(4));
    let mut other = rig.connect(0);
    rig.fill(&mut other, 0..2);
    let reading = rig.begin(&mut reader, Op::Get, &[blank(&block(0)), blank(&block(1))]);
    assert_eq!(rig.status(&mut other, Op::Invalidate, &block(0)), Status::Ok);
    rig.fill(&mut other, 2..20);
    let read = rig.finish(reading);
    assert_eq!((&read[0].bytes, &read[1].bytes), (&block(0).bytes, &block(1).bytes));
    assert_eq!(rig.load(&mut other, &block(0)), Err(Status::Absent));
    rig.assert_at_rest(0);
}

#[test]
fn monotonic_ids() {
    let nearly_spent = u64::MAX - 2..u64::MAX;
    let (generations, session_ids) = (nearly_spent.clone(), nearly_spent);
    let (mut rig, mut host) = Rig::with_host(ShardConfig { generations, session_ids, ..config(8) });
    let stored = [0, 1, 2].map(|name| rig.run(&mut host, Op::Put, &block(name)));
    assert_eq!((stored[0].generation, stored[1].generation), (u64::MAX - 2, u64::MAX - 1));
    assert_eq!(stored[2].status, Status::Exhausted);
    assert_eq!(rig.load(&mut host, &block(1)), Ok(block(1).bytes));

    rig.shard.handle_goodbye(host.handle);
    assert!(rig.connect(0).welcome.session > host.welcome.session);
    assert_eq!(rig.try_connect(0, None).unwrap_err().code, RefusalCode::Exhausted);
    assert!(!rig.shard.adopt(table(host.welcome.epoch), Some(Default::default())));
}

#[test]
fn replay_records_live() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let put = host.head(Op::Put);
    let first = rig.send(&host, put, &[block(1)])[0].item;
    let mut other = rig.connect(0);
    rig.run(&mut other, Op::Invalidate, &block(1));

    // Neither a full window, a lost link nor a clock that jumps takes the record away.
    for _ in 1..host.welcome.limits.window {
        let head = RequestHead { ack_watermark: put.id, ..host.head(Op::Invalidate) };
        assert_eq!(statuses(&rig.send(&host, head, &[block(2)])), [Status::Absent]);
    }
    let beyond = RequestHead { ack_watermark: put.id, ..host.head(Op::Put) };
    assert_eq!(statuses(&rig.send(&host, beyond, &[block(3)])), [Status::OutsideWindow]);
    rig.shard.handle_link_down(host.handle, None);
    rig.shard.handle_time(u64::MAX / 2);
    rig.shard.handle_time(5);
    assert!(!rig.try_connect(1, Some(&host)).unwrap().welcome.resumed);
    let mut host = rig.resume(&host);
    assert!(host.welcome.resumed);

    assert_eq!(rig.send(&host, put, &[block(1)])[0].item, first);
    assert_eq!(rig.load(&mut other, &block(1)), Err(Status::Absent));
    assert_eq!(statuses(&rig.send(&host, put, &[block(4)])), [Status::Conflict]);
    rig.run(&mut host, Op::Lookup, &block(1));
    assert_eq!(statuses(&rig.send(&host, put, &[block(1)])), [Status::OutsideWindow]);
}

#[test]
fn a_put_cut_off_with_its_link_runs_again_after_a_resume() {
    let (mut rig, mut old) = Rig::with_host(config(8));
    let put = old.head(Op::Put);
    let cut = rig.start(&old, put, &[block(1)]);
    assert_eq!(statuses(&rig.send(&old, put, &[block(1)])), [Status::InProgress]);
    let mut host = rig.resume(&old);
    assert_eq!(rig.closed(&old), Some(RefusalCode::Superseded));
    assert_eq!(statuses(&rig.send(&host, put, &[block(1)])), [Status::Ok]);
    assert!(rig.end(cut, TransferEnd::Failed).is_none());
    assert_eq!(rig.load(&mut host, &block(1)), Ok(block(1).bytes));
    rig.assert_at_rest(0);
}

#[test]
fn tenant_scope() {
    let mut config = config(16);
    config.tenants[0].guaranteed = u64::from(4 * PAGE);
    let (mut rig, mut owner) = Rig::with_host(config);
    rig.fill(&mut owner, 0..8);

    let mut other = rig.connect(1);
    for op in [Op::Lookup, Op::Get, Op::Invalidate, Op::Recheck] {
        assert_eq!(rig.status(&mut other, op, &block(7)), Status::Absent);
    }
    rig.shard.handle_register(other.handle, 1, &CacheIdentity::opaque("a", "model"));
    let disguised = RequestHead { namespace: 1, ..other.head(Op::Get) };
    assert_eq!(statuses(&rig.send(&other, disguised, &[block(7)])), [Status::WrongTenant]);

    // It keeps its fair share while it is active, and then its guarantee.
    rig.fill(&mut other, 0..100);
    assert_eq!((rig.stat(0, "blocks"), rig.stat(1, "blocks")), (8, 8));
    rig.pass(601_000);
    rig.fill(&mut other, 100..200);
    assert_eq!((rig.stat(0, "blocks"), rig.stat(1, "blocks")), (4, 12));
    assert_eq!(rig.load(&mut owner, &block(7)), Ok(block(7).bytes));
}

#[test]
fn a_tenant_at_its_cap_evicts_only_its_own() {
    let mut config = config(16);
    config.tenants[1].cap = u64::from(2 * PAGE);
    let (mut rig, mut owner) = Rig::with_host(config);
    rig.fill(&mut owner, 0..14);
    let mut capped = rig.connect(1);
    rig.fill(&mut capped, 0..50);
    assert_eq!((rig.stat(0, "blocks"), rig.stat(1, "blocks")), (14, 2));
    assert_eq!(capped.welcome.limits.max_block, 2 * PAGE);
    rig.pin(&mut capped, &block(49));
    let too_big = block_version(99, 2 * PAGE, 0);
    assert_eq!(rig.status(&mut capped, Op::Put, &too_big), Status::OverQuota);
    assert_eq!(rig.stat(1, "blocks"), 2);
}

#[test]
fn another_tenants_pins_cost_no_guaranteed_block() {
    let mut config = config(16);
    config.tenants[0].guaranteed = u64::from(8 * PAGE);
    let (mut rig, mut owner) = Rig::with_host(config);
    rig.fill(&mut owner, 0..2);
    let mut other = rig.connect(1);
    let mut reads = Vec::new();
    for name in 0..14 {
        rig.fill(&mut other, name..name + 1);
        reads.push(rig.pin(&mut other, &block(name)));
    }
    assert_eq!(rig.status(&mut owner, Op::Put, &block(2)), Status::Full);
    reads.into_iter().for_each(|read| drop(rig.finish(read)));
    rig.fill(&mut owner, 2..8);
    assert_eq!(rig.stat(0, "blocks"), 8);
}

#[test]
fn writers_that_stall_leave_room_for_others() {
    let (mut rig, mut host) = Rig::with_host(config(32));
    rig.fill(&mut host, 0..8);
    for name in 100..104 {
        let mut staller = rig.connect(0);
        let put = rig.begin(&mut staller, Op::Put, &[block_version(name, 16 * PAGE, 0)]);
        assert_eq!(rig.ranges(&put).is_empty(), name > 100);
    }
    rig.fill(&mut host, 8..10);
    assert_eq!(rig.stat(0, "blocks"), 10);
}

#[test]
fn a_session_with_nothing_to_resume_is_kept_only_while_there_is_room() {
    let (mut rig, mut writer) = Rig::with_host(ShardConfig { max_sessions: 2, ..config(8) });
    let reader = rig.connect(0);
    rig.fill(&mut writer, 0..1);
    rig.shard.handle_link_down(writer.handle, None);
    rig.shard.handle_link_down(reader.handle, None);
    let reader = rig.resume(&reader);
    assert!(reader.welcome.resumed);
    rig.shard.handle_link_down(reader.handle, None);
    rig.connect(1);
    assert!(rig.try_connect(1, None).is_err() && rig.resume(&writer).welcome.resumed);
}

#[test]
fn credentials_retire() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let mut bystander = rig.connect(1);
    rig.run(&mut host, Op::Reserve, &block(1));
    let writing = rig.begin(&mut host, Op::Put, &[block(2)]);
    rig.shard.retire_credential(credential(0));
    assert_eq!(rig.closed(&host), Some(RefusalCode::CredentialRetired));
    assert!(rig.end(writing, TransferEnd::Complete).is_none());
    assert_eq!(rig.stat(0, "used_bytes"), 0);
    assert_eq!(
        rig.shard.handle_request(host.handle, host.head(Op::Get), &[]),
        Err(Rejected::Detached)
    );
    assert_eq!(rig.try_connect(0, Some(&host)).unwrap_err().code, RefusalCode::BadToken);
    rig.fill(&mut bystander, 0..1);
}

#[test]
fn epoch_fence() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let pending = rig.begin(&mut host, Op::Put, &[block(1)]);
    assert!(rig.shard.adopt(table(2), Some(Default::default())));
    assert_eq!(statuses(&rig.finish(pending)), [Status::Aborted]);

    let stale = rig.begin(&mut host, Op::Put, &[block(1)]);
    assert!(
        matches!(rig.shard.reply(stale.in_flight()), Message::Reply(head, _) if head.epoch == 2)
    );
    assert_eq!(statuses(&rig.finish(stale)), [Status::WrongEpoch]);

    // The session itself goes on.
    host.welcome.epoch = 2;
    assert_eq!((rig.closed(&host), rig.load(&mut host, &block(1))), (None, Err(Status::Absent)));
    rig.assert_at_rest(0);
}

#[test]
fn faults_add_up() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let put = host.head(Op::Put);
    rig.send(&host, put, &[block(1), block(1)]);
    rig.send(&host, put, &[block(1), block(1)]);
    rig.load(&mut host, &block(2)).unwrap_err();
    let cut = rig.begin(&mut host, Op::Put, &[block(1), block(3)]);
    rig.assert_counts_add_up(0);
    rig.shard.handle_link_down(host.handle, Some(RefusalCode::Stalled));
    rig.end(cut, TransferEnd::Failed);

    let by_cause = rig.stats(0).into_iter().filter(|(name, _)| name.contains('.'));
    let names = ["closed.stalled", "get.absent", "put.aborted", "put.busy", "put.exists", "put.ok"];
    assert_eq!(by_cause.collect::<Vec<_>>(), names.map(|name| (name.to_string(), 1)));
    assert_eq!(rig.stat(0, "items_replayed"), 2);
    rig.assert_at_rest(0);
}

#[test]
fn bounded() {
    let (mut rig, mut host) = Rig::with_host(ShardConfig {
        max_sessions: 1,
        max_in_flight: 2,
        reservations_per_tenant: 1,
        ..config(4)
    });
    assert_eq!(rig.try_connect(0, None).unwrap_err().code, RefusalCode::Overloaded);
    let head = host.head(Op::Reserve);
    let reserved = rig.send(&host, head, &[block(0), block(1)]);
    assert_eq!(statuses(&reserved), [Status::Ok, Status::TableFull]);

    let oversized: Vec<_> = (0..3).map(|name| block(name).item).collect();
    let refused = rig.shard.handle_request(host.handle, host.head(Op::Put), &oversized);
    assert!(matches!(refused, Err(Rejected::OverLimit(_))));

    let pair = |name| -> [Block; 2] { [block(name), block(name + 1)] };
    let _first = rig.begin(&mut host, Op::Put, &pair(10));
    let second = rig.begin(&mut host, Op::Put, &pair(20));
    let third = rig.shard.handle_request(host.handle, host.head(Op::Lookup), &[]);
    assert_eq!(third, Err(Rejected::Backpressure));
    assert_eq!(statuses(&rig.finish(second)), [Status::Ok, Status::Full]);
}
