//! Who makes way for a new block, and where in the arena it goes.

use kvdock_core::Rejected;
use kvdock_proto::{Op, Status};

use crate::disks::{Disks, small, with_flash};
use crate::rig::{Block, Host, PAGE, Rig, block, block_version, config, statuses};

fn guaranteeing(pages: u16, shares: [u32; 2]) -> (Rig, Host, Host) {
    let mut config = config(pages);
    for (tenant, share) in config.tenants.iter_mut().zip(shares) {
        tenant.guaranteed = u64::from(share * PAGE);
    }
    let (mut rig, first) = Rig::with_host(config);
    let second = rig.connect(1);
    (rig, first, second)
}

fn pages(name: u64, count: u32) -> Block {
    block_version(name, count * PAGE, 0)
}

/// The first page of each extent that a new block gets.
fn placed(rig: &mut Rig, host: &mut Host, block: Block) -> Vec<u64> {
    let put = rig.begin(host, Op::Put, &[block]);
    let starts =
        rig.ranges(&put).iter().map(|range| range.arena.unwrap() / u64::from(PAGE)).collect();
    rig.finish(put);
    starts
}

fn remove(rig: &mut Rig, host: &mut Host, names: impl IntoIterator<Item = u64>) {
    names.into_iter().for_each(|name| _ = rig.run(host, Op::Invalidate, &block(name)));
}

#[test]
fn a_block_takes_the_closest_fit_among_runs_that_have_merged() {
    let (mut rig, mut host) = Rig::with_host(config(64));
    rig.fill(&mut host, 0..64);
    let holes = [1..5, 10..15, 20..26, 30..37, 40..56];
    remove(&mut rig, &mut host, holes.clone().into_iter().flatten().filter(|n| n % 2 == 0));
    remove(&mut rig, &mut host, holes.into_iter().flatten().filter(|n| n % 2 == 1));
    for (count, first) in [(5, 10), (7, 30), (4, 1), (6, 20), (3, 40), (13, 43)] {
        assert_eq!(placed(&mut rig, &mut host, pages(100 + first, count)), [first]);
    }
    assert_eq!(rig.stat(0, "evictions"), 0);
}

#[test]
fn a_little_more_is_evicted_rather_than_split_a_block() {
    // A fiftieth of the arena is 4 pages.
    for (holes, evictions, extents) in [(3, 2, 1), (6, 0, 2), (5, 1, 2)] {
        let (mut rig, mut host) = Rig::with_host(config(200));
        rig.fill(&mut host, 0..200);
        remove(&mut rig, &mut host, (0..holes).map(|n| 100 + 2 * n));
        assert_eq!(placed(&mut rig, &mut host, pages(999, 2)).len(), extents);
        assert_eq!(rig.stat(0, "evictions"), evictions);
    }
    let (mut rig, mut host) = Rig::with_host(config(200));
    rig.run(&mut host, Op::Put, &pages(500, 5));
    rig.fill(&mut host, 0..195);
    remove(&mut rig, &mut host, [100, 102]);
    assert_eq!(placed(&mut rig, &mut host, pages(999, 2)).len(), 2, "a large block went for it");
}

#[test]
fn a_block_that_cannot_fit_evicts_nothing_and_one_that_just_fits_does() {
    let (mut rig, mut owner, mut other) = guaranteeing(16, [12, 1]);
    rig.fill(&mut owner, 0..14);
    rig.fill(&mut other, 0..1);
    assert_eq!(rig.status(&mut other, Op::Put, &pages(50, 5)), Status::Full);
    assert_eq!([0, 1].map(|tenant| rig.stat(tenant, "evictions")), [0, 0]);
    assert_eq!(rig.status(&mut other, Op::Put, &pages(50, 4)), Status::Ok);
    assert_eq!([0, 1].map(|tenant| rig.stat(tenant, "evictions")), [2, 1]);
}

#[test]
fn a_tenant_at_its_guarantee_replaces_its_own_oldest() {
    let (mut rig, mut owner, mut other) = guaranteeing(8, [4, 0]);
    rig.fill(&mut owner, 0..4);
    rig.fill(&mut other, 0..4);
    rig.fill(&mut owner, 4..5);
    assert_eq!([0, 1].map(|tenant| rig.stat(tenant, "evictions")), [1, 0]);
}

#[test]
fn past_its_guarantee_a_tenant_pays_for_anothers_pins() {
    let (mut rig, mut owner, mut other) = guaranteeing(8, [2, 0]);
    rig.fill(&mut owner, 0..2);
    rig.fill(&mut other, 0..6);
    (0..6).for_each(|name| _ = rig.pin(&mut other, &block(name)));
    rig.fill(&mut owner, 2..4);
    assert_eq!(rig.stat(0, "evictions"), 2);
}

#[test]
fn blocks_far_apart_in_time_or_still_pinned_are_not_one_chain() {
    for (pause, survivor) in [(1000, 0), (1100, 1)] {
        let (mut rig, mut host) = Rig::with_host(config(4));
        let mut deeper = block(1);
        deeper.item.depth = 1;
        rig.pass(2000);
        rig.fill(&mut host, 0..1);
        rig.pass(pause);
        rig.run(&mut host, Op::Put, &deeper);
        rig.fill(&mut host, 2..5);
        assert_eq!(rig.status(&mut host, Op::Lookup, &block(survivor)), Status::Ok);
    }
    for pinned in [0, 1] {
        let (mut rig, mut host) = Rig::with_host(config(4));
        let mut deeper = block(1);
        deeper.item.depth = 1;
        rig.fill(&mut host, 0..2);
        rig.pin(&mut host, &block(pinned));
        [&block(0), &deeper].into_iter().for_each(|block| _ = rig.load(&mut host, block));
        rig.fill(&mut host, 2..20);
        assert_eq!(rig.load(&mut host, &block(pinned)), Ok(block(pinned).bytes));
        assert_eq!(rig.stat(0, "blocks"), 4);
    }
}

#[test]
fn a_link_that_goes_takes_only_its_own_transfers_and_its_handle_stays_dead() {
    let (mut rig, mut host) = Rig::with_host(config(8));
    let (leaver, writing) = (rig.connect(0), rig.begin(&mut host, Op::Put, &[block(1)]));
    rig.shard.handle_link_down(leaver.handle, None);
    assert_eq!(statuses(&rig.finish(writing)), [Status::Ok]);
    rig.resume(&host);
    let refused = rig.shard.handle_request(host.handle, host.head(Op::Get), &[]);
    assert_eq!(refused, Err(Rejected::Detached));
}

#[test]
fn a_load_from_flash_waits_for_memory_that_is_coming_free() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    let long = pages(100, 8);
    disks.run(Op::Put, &long);
    disks.fill(0..40);
    disks.pass(2000);
    disks.holds = |_| true;
    disks.fill(40..44);
    let three = [44, 45, 46].map(small);
    disks.offer(Op::Put, &three).iter().for_each(|put| drop(disks.resume(put)));
    assert_eq!(
        disks.offer(Op::Get, std::slice::from_ref(&long)).err(),
        Some(Rejected::Backpressure)
    );
    assert_eq!(disks.status(Op::Put, &small(0)), Status::Exists);
    disks.holds = |_| false;
    assert!(disks.loads(&long));
}

#[test]
fn an_invalidation_cut_off_in_its_wait_is_not_durable_when_repeated() {
    let mut disks = Disks::new(with_flash(16, &[400]));
    disks.fill(0..1);
    disks.pass(2000);
    let head = disks.host.head(Op::Invalidate);
    disks.rig.start(&disks.host, head, &[small(0)]);
    let host = disks.rig.resume(&disks.host);
    assert_eq!(statuses(&disks.rig.send(&host, head, &[small(0)])), [Status::NotDurable]);
}
