//! What a start finds on flash.

use kvdock_core::flash::{IoKind, Label, LabelError, Missed};
use kvdock_core::{Invalidation, TenantConfig};
use kvdock_proto::{CacheIdentity, Op, Status};

use crate::disks::{Disks, small, with_flash};
use crate::rig::{Rig, block_version, key, statuses};

fn sealed(count: u64) -> Disks {
    let mut disks = Disks::new(with_flash(16, &[1500]));
    disks.fill(0..count);
    disks.pass(1300);
    disks
}

/// The offsets of each copy of the superblock and the table that have been written.
fn table_pages(disks: &Disks) -> Vec<usize> {
    let pages = disks.images[0].chunks(4096).enumerate();
    pages.filter(|(_, page)| page.starts_with(&[1; 16])).map(|(n, _)| n * 4096).collect()
}

#[test]
fn warm_restart() {
    let mut disks = sealed(500);
    let generation = disks.run(Op::Lookup, &small(7)).item.generation;
    disks.cut_power();
    let (blocks, read) = disks.rig.shard.recovered();
    assert_eq!((blocks, read), (500, disks.asked_for(IoKind::Read).iter().sum()));
    assert!(read <= 20 * 4096, "the start read {read} bytes");
    assert_eq!(disks.asked_for(IoKind::Write), []);
    assert_eq!(disks.run(Op::Lookup, &small(7)).item.generation, generation);
    assert!((0..500).all(|name| disks.loads(&small(name))));
}

#[test]
fn a_stop_saves_every_block_and_restarts_waste_no_room() {
    let mut disks = Disks::new(with_flash(16, &[200]));
    for name in 0..40 {
        disks.fill(name..name + 1);
        disks.stop_and_start();
    }
    assert_eq!(disks.present(0..40).len(), 40);

    // Those that a failed device has left in DRAM alone, too.
    let mut disks = Disks::new(with_flash(16, &[200, 200]));
    disks.fill(0..16);
    disks.pass(1300);
    disks.fails = |io| io.device == 0 && io.kind != IoKind::Read;
    disks.fill(16..20);
    disks.rig.shard.save_all();
    assert!(!disks.rig.shard.is_saved());
    disks.config.flash.as_mut().unwrap().devices[0].id[0] ^= 1;
    disks.settle();
    assert!(
        disks.rig.shard.poll_failed_device() == Some(0) && disks.stat("flash_rewritten_bytes") > 0
    );
    disks.fails = |_| false;
    disks.stop_and_start();
    assert_eq!(disks.present(4..20).len(), 16);
}

#[test]
fn devices_that_have_turned_over_come_back_as_they_were() {
    let mut disks = Disks::new(with_flash(16, &[300, 500]));
    for round in 0..6 {
        disks.fill(round * 400..(round + 1) * 400);
        disks.pass(1300);
        let before = disks.present(0..2400);
        disks.cut_power();
        assert_eq!(disks.present(0..2400), before);
        assert!(before.len() > 350 && before.iter().all(|&name| disks.loads(&small(name))));
    }
}

#[test]
fn an_entry_is_written_only_after_its_block_is_flushed() {
    let mut disks = sealed(0);
    disks.asked.clear();
    disks.fill(0..1);
    disks.pass(1300);
    let kinds: Vec<_> = disks.asked.iter().map(|io| io.kind).collect();
    assert_eq!(kinds, [IoKind::Write, IoKind::Flush].repeat(5));
    assert_eq!(disks.asked[0].offset, disks.find(&small(0)) as u64);
}

#[test]
fn a_power_cut_at_any_step_of_an_invalidation_loses_no_other_block() {
    for steps in 0..5 {
        let mut disks = sealed(100);
        disks.holds = |_| true;
        let invalidation = disks.offer(Op::Invalidate, &[small(3)]).unwrap();
        for _ in 0..steps {
            assert!(disks.resume(&invalidation).is_none());
            let is_write = disks.held[0].kind == IoKind::Write;
            disks.holds = if is_write {
                |io| io.kind == IoKind::Flush
            } else {
                |io| io.kind == IoKind::Write
            };
            disks.settle();
            disks.holds = |_| true;
        }
        let is_acknowledged = disks.resume(&invalidation).is_some();
        assert_eq!(is_acknowledged, steps == 4);
        disks.cut_power();
        let present = disks.present(0..100);
        assert_eq!(
            (present.len(), present.contains(&3)),
            if steps < 2 { (100, true) } else { (99, false) }
        );
    }
}

#[test]
fn damage_to_any_one_table_page_loses_nothing_and_revives_nothing() {
    let mut disks = sealed(200);
    assert_eq!(disks.status(Op::Invalidate, &small(3)), Status::Ok);
    let pages = table_pages(&disks);
    assert!(pages.len() == 8);
    // Each start mends the damage, or that to the other copy would be one too many.
    for page in pages {
        disks.rot(0, page + 70);
        disks.cut_power();
        let present = disks.present(0..200);
        assert!(present.len() == 199 && !present.contains(&3), "page at {page}");
    }
}

#[test]
fn damage_to_both_copies_loses_blocks_and_revives_nothing() {
    let mut disks = sealed(200);
    disks.run(Op::Invalidate, &small(3));
    let is_first_page = |&page: &usize| disks.images[0][page + 16..][..10] == [0; 10];
    let copies: Vec<usize> = table_pages(&disks).into_iter().filter(is_first_page).collect();
    copies.into_iter().for_each(|page| disks.rot(0, page + 70));
    disks.cut_power();
    let present = disks.present(0..200);
    assert!(present.len() == 200 - 84 && !present.contains(&3));
    disks.fill(200..2000);
    disks.stop_and_start();
    assert!((1800..2000).all(|name| disks.loads(&small(name))));
}

#[test]
fn a_replaced_block_comes_back_as_its_replacement() {
    let mut disks = sealed(100);
    for version in 1..200 {
        assert_eq!(disks.status(Op::Invalidate, &small(3)), Status::Ok);
        assert_eq!(disks.status(Op::Put, &block_version(3, 1000, version)), Status::Ok);
        disks.pass(version % 3 * 100);
    }
    disks.stop_and_start();
    assert!(disks.loads(&block_version(3, 1000, 199)) && disks.stat("flash_blocks") == 100);

    disks.asked.clear();
    assert_eq!(disks.status(Op::Invalidate, &small(5000)), Status::Absent);
    assert!(disks.asked.is_empty(), "a block that flash never had got a tombstone");
}

#[test]
fn an_invalidation_that_flash_is_too_slow_for_says_so() {
    let mut disks = sealed(100);
    disks.holds = |io| io.kind == IoKind::Flush;
    let invalidation = disks.offer(Op::Invalidate, &[small(3)]).unwrap();
    disks.pass(1200);
    assert_eq!(statuses(&disks.resume(&invalidation).unwrap()), [Status::NotDurable]);
    assert!(!disks.loads(&small(3)));
    let again = disks.offer(Op::Invalidate, &[small(3)]).unwrap();
    assert!(disks.resume(&again).is_none());
    disks.holds = |_| false;
    assert_eq!(statuses(&disks.resume(&again).unwrap()), [Status::Absent]);
}

#[test]
fn a_smaller_index_drops_what_lies_beyond_it_for_good() {
    let mut disks = sealed(500);
    disks.config.flash.as_mut().unwrap().index_bytes = 100 * 64;
    disks.cut_power();
    let present = disks.present(0..500);
    assert_eq!(present.len(), 2 * 84);
    disks.config.flash.as_mut().unwrap().index_bytes = 1 << 20;
    disks.cut_power();
    assert_eq!(disks.present(0..500), present);
}

#[test]
fn tenants_are_known_by_name_and_can_be_purged() {
    let mut disks = sealed(100);
    disks.host = disks.rig.connect(1);
    disks.fill(100..110);
    disks.config.tenants.swap(0, 1);
    disks.stop_and_start();
    assert_eq!(disks.present(0..110).len(), 100);
    disks.config.tenants[1].name = "someone else".into();
    let purge = Invalidation { tenant: "a".into(), block: None, before: u64::MAX };
    disks.config.flash.as_mut().unwrap().missed = Missed::new(&[purge]);
    disks.cut_power();
    disks.config.tenants[1].name = "a".into();
    disks.config.flash.as_mut().unwrap().missed = Missed::default();
    disks.cut_power();
    assert_eq!(disks.present(0..110), []);
    disks.host = disks.rig.connect(1);
    assert_eq!(disks.present(0..110).len(), 10);
}

#[test]
fn a_new_label_leaves_nothing_valid() {
    let mut disks = sealed(100);
    disks.config.flash.as_mut().unwrap().devices[0].id[0] ^= 1;
    disks.cut_power();
    assert_eq!(disks.present(0..100), []);
}

#[test]
fn a_label_is_whole_or_says_why_not() {
    let (label, mut page) = (Label { start: 7, ..Label::new([9; 16], 1 << 40, 16) }, [0; 4096]);
    assert_eq!(Label::decode(&page), Err(LabelError::Foreign));
    label.encode(b"note", &mut page);
    assert_eq!(Label::decode(&page), Ok((label, &b"note"[..])));
    page[8] = 4;
    assert_eq!(Label::decode(&page), Err(LabelError::Damaged));
    let crc = crc32fast::hash(&page[..4092]);
    page[4092..].copy_from_slice(&crc.to_le_bytes());
    assert_eq!(Label::decode(&page), Err(LabelError::Version(4)));
}

#[test]
fn a_start_knows_which_blocks_were_used_last() {
    for is_clean_stop in [true, false] {
        let mut disks = Disks::new(with_flash(16, &[400]));
        disks.fill(0..200);
        disks.pass(1300);
        assert!((0..50).all(|name| disks.loads(&small(name))));
        if is_clean_stop {
            disks.stop_and_start();
        } else {
            disks.pass(12_000);
            disks.cut_power();
        }
        disks.fill(200..400);
        assert_eq!(disks.present(0..100), Vec::from_iter(0..50));
    }
}

#[test]
fn a_tenant_that_is_added_after_a_start_finds_its_blocks() {
    let mut disks = sealed(0);
    disks.host = disks.rig.connect(1);
    disks.fill(0..10);
    let absent = disks.config.tenants.pop().unwrap();
    disks.stop_and_start();
    disks.fill(0..10);
    disks.stop_and_start();
    disks.rig.shard.set_tenant(absent);
    disks.host = disks.rig.connect(1);
    assert!((0..10).all(|name| disks.loads(&small(name))));
}

#[test]
fn an_invalidation_and_a_purge_that_come_during_a_start_hold() {
    let mut disks = sealed(10);
    disks.host = disks.rig.connect(1);
    disks.fill(0..10);
    disks.stop_and_start();
    (disks.rig, disks.host) = Rig::with_host(disks.config.clone());
    let identity = CacheIdentity::opaque("a", "model").digest();
    disks.rig.shard.invalidate(0, ("model", identity), key(3));
    disks.rig.shard.set_tenant(TenantConfig { salt: 1, ..disks.config.tenants[1].clone() });
    disks.settle();
    assert_eq!([0, 1].map(|tenant| disks.rig.stat(tenant, "flash_blocks")), [9, 0]);
}
