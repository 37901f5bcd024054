//! Many requests in flight on one connection.

use super::*;
use crate::disks::Disks;

/// A connection to a shard that has started on flash with so many blocks, and those devices.
fn on_flash(count: u64) -> (Wire, Disks) {
    let mut disks = Disks::new(with_flash(256, &[2000]));
    disks.fill(0..count);
    disks.stop_and_start();
    let mut wire = Wire::with(disks.config.clone(), 0);
    while serve_flash(&mut wire, &mut disks) > 0 {}
    (wire, disks)
}

/// Carries out the I/O that has been asked for, and gives how much there was.
fn serve_flash(wire: &mut Wire, disks: &mut Disks) -> usize {
    let count = wire.server.with_shard(|shard| {
        let started: Vec<_> = std::iter::from_fn(|| shard.poll_flash(&mut wire.arena)).collect();
        for io in &started {
            disks.carry_out(io, &mut wire.arena);
            shard.handle_flash_end(io.id, true, &mut wire.arena);
        }
        shard.work(&mut wire.arena);
        started.len()
    });
    while let Some(link) = wire.server.poll_woken() {
        wire.server.resume(link, &wire.arena);
    }
    count
}

#[test]
fn flash_reads_for_later_gets_while_the_first_is_sent() {
    let (mut wire, mut disks) = on_flash(8);
    wire.request(Op::Get, &[small(0)]);
    wire.pump();
    wire.takes_replies = false;
    assert_eq!(serve_flash(&mut wire, &mut disks), 1);
    (1..8).for_each(|name| wire.request(Op::Get, &[small(name)]));
    wire.request(Op::Lookup, &[small(9)]);
    wire.pump();
    assert!(wire.wants().write && wire.stat("lookup.absent") == 1);
    assert_eq!(serve_flash(&mut wire, &mut disks), 7);
    wire.takes_replies = true;
    wire.pump();
    (0..8).for_each(|name| assert_eq!(wire.reply(), (vec![Status::Ok], small(name).bytes)));
    assert_eq!(wire.reply().0, [Status::Absent]);
}

#[test]
fn a_host_that_reads_no_reply_pins_an_eighth_of_the_arena() {
    let mut wire = Wire::with(config(64), 0);
    (0..20).for_each(|name| wire.request(Op::Put, &[block(name)]));
    wire.pump();
    wire.takes_replies = false;
    (0..10).for_each(|name| wire.request(Op::Get, &[block(2 * name), block(2 * name + 1)]));
    wire.pump();
    assert!(wire.stat("pinned_bytes") == 8 * 4096 && !wire.wants().read);
}

#[test]
fn an_invalidation_waits_for_the_gets_before_it() {
    let (mut wire, mut disks) = on_flash(1);
    wire.request(Op::Get, &[small(0)]);
    wire.request(Op::Invalidate, &[small(0)]);
    wire.request(Op::Get, &[small(0)]);
    for _ in 0..20 {
        wire.pump();
        serve_flash(&mut wire, &mut disks);
    }
    let replies = [(); 3].map(|()| wire.reply().0).concat();
    assert_eq!(replies, [Status::Ok, Status::Ok, Status::Absent]);
}

#[test]
fn requests_before_the_end_of_input_or_a_bad_frame_are_answered() {
    for (junk, refusal) in [(0, None), (100, Some(RefusalCode::BadFrame))] {
        let (mut wire, mut disks) = on_flash(2);
        (0..2).for_each(|name| wire.request(Op::Get, &[small(name)]));
        wire.to_node.extend(vec![0xff; junk]);
        wire.pump();
        if wire.wants().read {
            wire.server.handle_input_end(wire.link, &wire.arena);
        }
        serve_flash(&mut wire, &mut disks);
        wire.pump();
        (0..2).for_each(|name| assert_eq!(wire.reply().1, small(name).bytes));
        assert_eq!(wire.close(), refusal);
    }
}
