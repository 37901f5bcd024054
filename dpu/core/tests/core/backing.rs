//! What a shard tells the cold tier, and takes from it.

use kvdock_core::{
    Action, Address, Backing, Export, ModelTag, Notice, Provenance, Rejected, ShardConfig, Wiped,
};
use kvdock_proto::{CacheIdentity, Item, Op, Status};

use crate::disks::{Disks, small, with_flash};
use crate::rig::{Host, PAGE, Rig, Started, block, block_version, config, key};

fn with(backing: Backing) -> (Rig, Host) {
    Rig::with_host(ShardConfig { backing, ..config(16) })
}

fn address(name: u64) -> Address {
    Address { tenant: 0, identity: CacheIdentity::opaque("a", "model").digest(), key: key(name) }
}

fn provenance() -> Provenance {
    Provenance { model: ModelTag::of(&CacheIdentity::opaque("a", "model").weights), stored: 0 }
}

fn notices(rig: &mut Rig) -> Vec<Notice> {
    std::iter::from_fn(|| rig.shard.poll_notice()).collect()
}

#[test]
fn misses_and_blocks_worth_keeping_are_told_to_a_cold_tier_alone() {
    let (missed, admitted) =
        (Notice::Missed(address(2)), Notice::Admit { address: address(1), length: PAGE, depth: 0 });
    for (backing, told) in [
        (Backing::Nothing, vec![]),
        (Backing::Journal, vec![]),
        (Backing::Cold { keeps_all: false }, vec![admitted, missed]),
        (Backing::Cold { keeps_all: true }, vec![admitted, admitted, missed]),
    ] {
        let (mut rig, mut host) = with(backing);
        rig.fill(&mut host, 1..2);
        rig.run(&mut host, Op::Lookup, &block(2));
        rig.load(&mut host, &block(1)).unwrap();
        assert_eq!(notices(&mut rig), told);
    }
}

#[test]
fn only_a_committed_block_is_exported() {
    let ((mut rig, mut host), odd) =
        (with(Backing::Cold { keeps_all: true }), block_version(1, 5001, 0));
    let put = rig.begin(&mut host, Op::Put, std::slice::from_ref(&odd));
    assert_eq!(rig.shard.export(&address(1), &rig.arena), Export::Absent);
    rig.finish(put);
    assert_eq!(
        rig.shard.export(&address(1), &rig.arena),
        Export::Copied(odd.item.checksum, provenance(), Wiped(odd.bytes))
    );
    assert_eq!(rig.shard.export(&Address { tenant: 1, ..address(1) }, &rig.arena), Export::Absent);
}

#[test]
fn an_invalidation_waits_for_the_outer_tiers_and_voids_restores_under_way() {
    let (mut rig, mut host) = with(Backing::Cold { keeps_all: false });
    let started = rig.begin(&mut host, Op::Invalidate, &[block(1)]);
    assert!(matches!(started.action, Action::Wait(_)));
    assert_eq!(notices(&mut rig), [Notice::Invalidate(address(1), 1)]);
    rig.shard.handle_invalidated(1);
    let action = rig.next_action().unwrap();
    assert_eq!(rig.finish(Started { action, ..started })[0].item.status, Status::Absent);

    let whole = block(1);
    for (invalidations, loaded) in [(0, Err(Status::Absent)), (1, Ok(whole.bytes.clone()))] {
        let restored = (whole.item.checksum, provenance(), &whole.bytes[..]);
        assert!(rig.shard.restore(&address(1), restored, invalidations, &mut rig.arena));
        assert_eq!(rig.load(&mut host, &whole), loaded);
    }
    let other = block_version(1, PAGE, 9);
    rig.shard.restore(
        &address(1),
        (other.item.checksum, provenance(), &other.bytes),
        1,
        &mut rig.arena,
    );
    assert_eq!((rig.load(&mut host, &whole), rig.stat(0, "cold_restored")), (Ok(whole.bytes), 1));
    rig.assert_at_rest(0);
}

#[test]
fn notices_that_nobody_takes_are_bounded() {
    let (mut rig, mut host) = with(Backing::Cold { keeps_all: true });
    let blocks = vec![block_version(1, 0, 0); 256];
    for _ in 0..70 {
        let head = host.head(Op::Lookup);
        rig.send(&host, head, &blocks);
    }
    rig.fill(&mut host, 2..3);
    assert_eq!(notices(&mut rig).len(), 16_384);
    (0..64).for_each(|_| drop(rig.begin(&mut host, Op::Invalidate, &blocks)));
    let refused =
        rig.shard.handle_request(host.handle, host.head(Op::Invalidate), &[block(1).item]);
    assert_eq!(refused, Err(Rejected::Backpressure));
    rig.shard.handle_invalidated(1);
    rig.begin(&mut host, Op::Invalidate, &blocks);
}

#[test]
fn a_block_that_is_stored_again_after_its_eviction_counts_as_reused() {
    let (mut rig, mut host) = with(Backing::Cold { keeps_all: false });
    rig.fill(&mut host, 0..40);
    assert_eq!(notices(&mut rig), []);
    rig.fill(&mut host, 3..4);
    assert_eq!(notices(&mut rig), [Notice::Admit { address: address(3), length: PAGE, depth: 0 }]);
}

#[test]
fn a_block_in_several_extents_is_restored_and_exported_whole() {
    let (mut rig, mut host) = with(Backing::Cold { keeps_all: false });
    rig.fill(&mut host, 0..16);
    let mut other = rig.connect(1);
    [1, 3, 5]
        .into_iter()
        .for_each(|name| drop(rig.begin(&mut host, Op::Invalidate, &[block(name)])));
    let [fits, too_long] = [3 * PAGE - 9, 8 * PAGE + 1].map(|length| block_version(20, length, 0));
    for block in [&too_long, &fits] {
        rig.shard.restore(
            &address(20),
            (block.item.checksum, provenance(), &block.bytes),
            3,
            &mut rig.arena,
        );
    }
    assert_eq!(rig.load(&mut other, &fits), Err(Status::Absent));
    assert_eq!(
        rig.shard.export(&address(20), &rig.arena),
        Export::Copied(fits.item.checksum, provenance(), Wiped(fits.bytes))
    );
}

#[test]
fn a_block_that_is_being_written_is_not_asked_of_the_cold_tier() {
    let (mut rig, mut host) = with(Backing::Cold { keeps_all: false });
    rig.begin(&mut host, Op::Put, &[block(1)]);
    let lookup = rig.begin(&mut host, Op::Lookup, &[block(1)]);
    assert!(matches!(lookup.action, Action::Reply(_)) && notices(&mut rig).is_empty());
}

#[test]
fn a_hit_on_flash_is_offered_to_the_cold_tier_and_copied_from_there() {
    let backing = Backing::Cold { keeps_all: false };
    let mut disks = Disks::new(ShardConfig { backing, ..with_flash(16, &[400]) });
    let mut deep = small(0);
    deep.item.depth = 7;
    disks.fill(0..25);
    assert!(disks.loads(&deep));
    let admitted = Notice::Admit { address: address(0), length: 1000, depth: 7 };
    assert_eq!(notices(&mut disks.rig), [admitted]);
    disks.fill(25..300);
    assert_eq!(disks.rig.shard.export(&address(0), &disks.rig.arena), Export::Later);
    disks.settle();
    let copied = Export::Copied(small(0).item.checksum, provenance(), Wiped(small(0).bytes));
    assert_eq!(disks.rig.shard.export(&address(0), &disks.rig.arena), copied);
}

#[test]
fn a_lookup_says_that_an_archived_block_is_on_its_way_until_that_is_overdue() {
    let (mut rig, mut host) = with(Backing::Cold { keeps_all: false });
    (1..=4).for_each(|name| rig.shard.handle_archived(&address(name), true));
    rig.shard.handle_archived(&address(3), false);
    let Address { identity, key, .. } = address(4);
    rig.shard.invalidate(0, ("model", identity), key);
    let mut coming = |rig: &mut Rig| {
        let found = [1, 2, 3, 4].map(|name| rig.run(&mut host, Op::Lookup, &block(name)));
        found.map(|item| (item.status, item.generation) == (Status::Absent, Item::ON_ITS_WAY))
    };
    assert_eq!(coming(&mut rig), [true, true, false, false]);
    rig.pass(5100);
    assert_eq!(coming(&mut rig), [false; 4]);
    assert!(rig.shard.restore(
        &address(1),
        (block(1).item.checksum, provenance(), &block(1).bytes),
        1,
        &mut rig.arena
    ));
    assert_eq!(coming(&mut rig), [false, true, false, false]);
}

#[test]
fn one_tenants_erase_holds_up_no_restore_of_another() {
    let backing = Backing::Cold { keeps_all: false };
    let mut disks = Disks::new(ShardConfig { backing, ..with_flash(4, &[200]) });
    disks.holds = |io| io.kind == kvdock_core::flash::IoKind::Flush;
    let mut other = disks.rig.connect(1);
    crate::erasure::begin_erase(&mut disks.rig, &mut other, "ann");
    let wanted = small(1);
    assert_eq!(disks.status(Op::Lookup, &wanted), Status::Absent);
    assert_eq!(notices(&mut disks.rig), [Notice::Missed(address(1))]);
    let restored = (wanted.item.checksum, provenance(), &wanted.bytes[..]);
    assert!(disks.rig.shard.restore(&address(1), restored, 0, &mut disks.rig.arena));
    assert!(disks.loads(&wanted));
}
