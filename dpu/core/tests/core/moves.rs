//! Blocks that go from one node's shard to another's.

use std::ops::RangeInclusive;
use std::sync::Arc;

use kvdock_core::{Departure, Membership, Rights, TenantConfig};
use kvdock_proto::{
    CacheIdentity, Item, LONGEST_REMOVAL, Layout, Op, RequestHead, Route, Routes, Spans, Status,
};

use crate::disks::{Disks, with_flash};
use crate::erasure::shows;
use crate::rig::{Block, Host, Rig, block, config};

const LOOK_BACK_S: u32 = 600;

/// The node at `position` takes a table in which `owner` has every block, and the other had them.
fn adopt(rig: &mut Rig, position: usize, epoch: u64, owner: usize) {
    adopt_as(rig, Membership { position, term: epoch, shares_purges: false }, owner);
}

fn adopt_as(rig: &mut Rig, membership @ Membership { term: epoch, .. }: Membership, owner: usize) {
    let route = |at: usize| {
        let name = format!("node{at}");
        Route { address: name.clone(), name, weight: (at == owner).into(), is_down: false }
    };
    let weights = [0, 1].map(|at| u32::from(at != owner)).into();
    let past = vec![Layout { spans: Spans::Long, lasts_s: LOOK_BACK_S, weights }];
    let routes = Routes { epoch, nodes: [0, 1].map(route).into(), spans: Spans::Long, past };
    assert!(rig.shard.adopt(Arc::new(routes), Some(membership)));
}

/// Two nodes at epoch 3. The first is drained, and has been given `stored`.
fn drained_with(stored: &Block) -> [(Rig, Host); 2] {
    [0, 1].map(|position| {
        let mut rig = Rig::new(config(16));
        rig.shard.handle_wall_time(1000);
        adopt(&mut rig, position, 2, 0);
        if position == 0 {
            let mut host = rig.connect(0);
            assert_eq!(rig.status(&mut host, Op::Put, stored), Status::Ok);
        }
        adopt(&mut rig, position, 3, 1);
        let host = rig.connect(0);
        (rig, host)
    })
}

/// As a put that gives a placement key.
fn placed(name: u64) -> Block {
    block(name).with_generation(77)
}

/// A node at epoch 2 that has these blocks on flash alone, each with its footer.
fn restarted_with(names: RangeInclusive<u64>) -> Disks {
    let mut disks = Disks::new(with_flash(4, &[200]));
    adopt(&mut disks.rig, 0, 2, 0);
    disks.host = disks.rig.connect(0);
    names.for_each(|name| assert_eq!(disks.status(Op::Put, &placed(name)), Status::Ok));
    disks.stop_and_start();
    disks
}

fn departures(rig: &mut Rig) -> Vec<Departure> {
    rig.shard.poll_departures(&rig.arena)
}

fn arrive(rig: &mut Rig, departure: &Departure) -> Status {
    rig.shard.handle_move(&departure.head, &departure.bytes, &mut rig.arena)
}

#[test]
fn a_drained_node_gives_up_a_block_only_once_its_owner_has_it() {
    let [(mut old, mut at_old), (mut new, mut at_new)] = drained_with(&placed(1));
    let departure = departures(&mut old).remove(0);
    old.shard.handle_moved(departure.ticket, Status::Full);
    assert_eq!((&*departure.to, old.shard.blocks_held()), ("node1", 1));
    assert_eq!([(); 2].map(|()| arrive(&mut new, &departure)), [Status::Ok, Status::Exists]);
    old.shard.handle_moved(departure.ticket, Status::Ok);
    assert_eq!(old.load(&mut at_old, &block(1)), Err(Status::Absent));
    assert_eq!(new.load(&mut at_new, &block(1)), Ok(block(1).bytes));
    assert_eq!((old.stat(0, "moved_out"), new.stat(0, "moved_in")), (1, 1));
}

#[test]
fn a_moved_block_keeps_its_age_and_its_pins() {
    let [(mut old, mut at_old), (mut new, mut at_new)] = drained_with(&placed(1));
    let pin = RequestHead { flag: true, ..at_old.head(Op::Retain) };
    old.send(&at_old, pin, &[block(1).with_generation(5)]);
    new.shard.handle_wall_time(1050);
    new.shard.set_tenant(TenantConfig { max_age: Some(100), ..new.shard.tenants()[0].clone() });
    assert_eq!(arrive(&mut new, &departures(&mut old)[0]), Status::Ok);
    assert_eq!(new.stat(0, "retained_blocks"), 1);
    for (now, status) in [(1099, Status::Ok), (1100, Status::Absent)] {
        new.shard.handle_wall_time(now);
        assert_eq!(new.status(&mut at_new, Op::Lookup, &block(1)), status);
    }
}

#[test]
fn a_moved_block_is_retained_for_the_time_that_was_left() {
    let [(mut old, mut at_old), (mut new, _)] = drained_with(&placed(1));
    let retain = RequestHead { reserve_ms: 5000, ..at_old.head(Op::Retain) };
    old.send(&at_old, retain, &[block(1).with_generation(5)]);
    old.pass(2000);
    assert_eq!(arrive(&mut new, &departures(&mut old)[0]), Status::Ok);
    for (ms, retained) in [(2800, 1), (300, 0)] {
        new.pass(ms);
        assert_eq!(new.stat(0, "retained_blocks"), retained);
    }
}

#[test]
fn a_drain_finds_the_blocks_on_flash_after_a_restart_unless_a_footer_is_damaged() {
    let [_, (mut new, mut at_new)] = drained_with(&placed(0));
    let mut old = restarted_with(1..=10);
    old.rot(0, old.find(&block(10)) + 4096);
    adopt(&mut old.rig, 0, 3, 1);
    for _ in 0..50 {
        for departure in departures(&mut old.rig) {
            old.rig.shard.handle_moved(departure.ticket, arrive(&mut new, &departure));
        }
        old.settle();
    }
    (1..10).for_each(|name| assert_eq!(new.load(&mut at_new, &block(name)), Ok(block(name).bytes)));
    old.host = old.rig.connect(0);
    assert!(old.rig.shard.blocks_held() == 1 && old.loads(&block(10)));
}

#[test]
fn bytes_that_a_drain_reads_in_place_of_a_footer_do_not_stay_in_memory() {
    let mut old = restarted_with(1..=1);
    // As when a later block takes the page while the read is under way.
    let (secret, footer) = (block(2), old.find(&block(1)) + 4096);
    old.images[0][footer..][..4096].copy_from_slice(&secret.bytes);
    adopt(&mut old.rig, 0, 3, 1);
    assert!(departures(&mut old.rig).is_empty());
    old.settle();
    assert!(old.asked.iter().any(|io| io.offset == footer as u64));
    assert!(!shows(&old.rig.arena, &secret));
}

#[test]
fn a_footer_has_the_bytes_that_the_manual_gives() {
    let disks = restarted_with(1..=1);
    let identity = CacheIdentity::opaque("a", "model");
    let numbers = [77, 0, 0, 0, 0, 0, 0, 0, 0, 69, 0];
    let key = block(1).item.key.0;
    let mut page = [&key[..], &identity.digest(), &numbers, identity.weights.as_bytes()].concat();
    page.resize(4092, 0);
    page.extend(crc32fast::hash(&page).to_le_bytes());
    assert_eq!(disks.images[0][disks.find(&block(1)) + 4096..][..4096], page);
}

#[test]
fn a_removal_that_has_passed_the_new_node_keeps_the_block_out() {
    let weights = CacheIdentity::opaque("a", "model").weights;
    let tenant = config(16).tenants.remove(0);
    let purges = [
        None,
        Some(TenantConfig { salt: 1, purge_salt: 1, ..tenant.clone() }),
        Some(TenantConfig { model_salts: [(weights, 1)].into(), ..tenant }),
    ];
    for purge in purges {
        let [(mut old, _), (mut new, mut host)] = drained_with(&placed(1));
        match purge {
            None => assert_eq!(new.status(&mut host, Op::Invalidate, &block(1)), Status::Absent),
            Some(purged) => new.shard.set_tenant(purged),
        }
        let departure = departures(&mut old).remove(0);
        assert_eq!(arrive(&mut new, &departure), Status::Cancelled);
        old.shard.handle_moved(departure.ticket, Status::Cancelled);
        assert!(departures(&mut old).is_empty());
        adopt(&mut new, 1, 4, 1);
        assert_eq!(arrive(&mut new, &departure), Status::WrongEpoch);
    }
}

#[test]
fn nodes_that_share_purges_move_a_block_only_while_they_have_had_the_same_ones() {
    let weights = CacheIdentity::opaque("a", "model").weights;
    let tenant = config(16).tenants.remove(0);
    for purged in [
        TenantConfig { salt: 1, purge_salt: 1, ..tenant.clone() },
        TenantConfig { model_salts: [(weights, 1)].into(), ..tenant },
    ] {
        let [(mut old, _), (mut new, _)] = drained_with(&placed(1));
        new.shard.set_tenant(purged.clone());
        // A new term clears the record of removals, as a restart does.
        for (position, rig) in [&mut old, &mut new].into_iter().enumerate() {
            adopt_as(rig, Membership { position, term: 4, shares_purges: true }, 1);
        }
        assert_eq!(arrive(&mut new, &departures(&mut old)[0]), Status::Busy);
        old.shard.set_tenant(purged);
        let mut host = old.connect(0);
        assert_eq!(old.status(&mut host, Op::Put, &placed(2)), Status::Ok);
        let [fresh] = &departures(&mut old)[..] else { panic!("only the new block moves") };
        assert_eq!(arrive(&mut new, fresh), Status::Ok);
    }
}

#[test]
fn after_a_start_a_node_takes_no_block_until_any_forgotten_removal_has_ended() {
    let [(mut old, _), _] = drained_with(&placed(1));
    let (departure, mut new) = (departures(&mut old).remove(0), Rig::new(config(16)));
    adopt(&mut new, 1, 3, 1);
    new.pass(1000 * LONGEST_REMOVAL.as_secs());
    assert_eq!(arrive(&mut new, &departure), Status::Busy);
    new.pass(1000 * LONGEST_REMOVAL.as_secs());
    assert_eq!(arrive(&mut new, &departure), Status::Ok);
}

#[test]
fn a_block_with_no_placement_key_moves_once_a_writer_has_used_it() {
    let [(mut old, mut writer), _] = drained_with(&block(1));
    let mut tenant = old.shard.tenants()[0].clone();
    let mut used = block(1);
    used.item = Item { length: used.item.length, ..Item::new(used.item.key) };
    *used.item.placement_key_in(Op::Get).unwrap() = 77;
    assert!(departures(&mut old).is_empty());
    assert!(old.load(&mut writer, &used).is_ok());
    assert_eq!(departures(&mut old).len(), 1);
    old.pass(1000 * u64::from(LOOK_BACK_S));
    assert!(departures(&mut old).is_empty());

    let [(mut old, _), _] = drained_with(&block(1));
    tenant.credentials[0].rights = Rights { read: true, write: false, invalidate: false };
    old.shard.set_tenant(tenant);
    let mut reader = old.connect(0);
    assert!(old.load(&mut reader, &used).is_ok());
    assert!(departures(&mut old).is_empty());
}
