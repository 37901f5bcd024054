//! Erases, purges and the maximum age, down to the raw bytes.

use std::sync::atomic::{AtomicUsize, Ordering};

use kvdock_core::flash::{IoKind, PAGE as FLASH_PAGE};
use kvdock_core::{Action, ShardConfig, TenantConfig, TransferEnd};
use kvdock_proto::counters::Tier;
use kvdock_proto::{CacheIdentity, Op, RequestHead, Status};

use crate::disks::{Disks, small, with_flash};
use crate::rig::{Block, Host, PAGE, Rig, Started, block, block_version, config};

pub fn begin_erase(rig: &mut Rig, host: &mut Host, cache_salt: &str) -> Started {
    let tenant = rig.shard.tenants()[host.tenant].name.clone();
    rig.shard.handle_register(host.handle, 1, &CacheIdentity::of_erase(&tenant));
    let head = RequestHead { namespace: 1, ..host.head(Op::Erase) };
    rig.start(host, head, &[block_version(0, 0, 0).with_salt(cache_salt)])
}

fn erase(disks: &mut Disks, cache_salt: &str) {
    let started = begin_erase(&mut disks.rig, &mut disks.host, cache_salt);
    assert_eq!(disks.resume(&started).unwrap()[0].item.status, Status::Ok);
}

fn is_scrubbed(rig: &Rig, tier: Tier) -> bool {
    rig.shard.has_scrubbed(tier, rig.shard.erasures_begun())
}

/// Whether any part of the block is there.
pub fn shows(raw: &[u8], block: &Block) -> bool {
    let samples: Vec<_> = block.bytes.chunks_exact(512).map(|unit| &unit[..16]).collect();
    raw.chunks_exact(512).any(|unit| samples.contains(&&unit[..16]))
}

fn change_tenant(disks: &mut Disks, change: impl FnOnce(&mut TenantConfig)) {
    change(&mut disks.config.tenants[0]);
    disks.rig.shard.set_tenant(disks.config.tenants[0].clone());
}

#[test]
fn an_erase_takes_one_salt_of_one_tenant() {
    let (mut rig, mut host) = Rig::with_host(config(16));
    let mut other = rig.connect(1);
    let [ann, bob, plain] = [block(1).with_salt("ann"), block(2).with_salt("bob"), block(3)];
    let neighbours = block(4).with_salt("ann");
    for own in [&ann, &bob, &plain] {
        rig.run(&mut host, Op::Put, own);
    }
    rig.run(&mut other, Op::Put, &neighbours);
    let erase = begin_erase(&mut rig, &mut host, "ann");
    rig.finish(erase);
    assert_eq!(rig.load(&mut host, &ann), Err(Status::Absent));
    // What the user stores next is not part of the erase, though its scan has not run yet.
    let again = block_version(1, PAGE, 1).with_salt("ann");
    assert_eq!(rig.status(&mut host, Op::Put, &again), Status::Ok);
    rig.work();
    assert!(is_scrubbed(&rig, Tier::Dram) && !shows(&rig.arena, &ann));
    for own in [&again, &bob, &plain] {
        assert_eq!(rig.load(&mut host, own).as_ref(), Ok(&own.bytes));
    }
    assert_eq!(rig.load(&mut other, &neighbours), Ok(neighbours.bytes));
    assert_eq!((rig.stat(0, "erased"), rig.stat(1, "erased")), (1, 0));
}

#[test]
fn only_the_identity_of_an_erase_can_erase_and_it_has_no_blocks() {
    let (mut rig, mut host) = Rig::with_host(config(16));
    assert_eq!(rig.status(&mut host, Op::Erase, &block(1)), Status::Denied);
    rig.shard.handle_register(host.handle, 0, &CacheIdentity::of_erase("a"));
    assert_eq!(rig.status(&mut host, Op::Put, &block(1)), Status::Denied);
}

#[test]
fn bytes_under_a_shorter_block_or_a_stalled_write_leave_memory_too() {
    let (mut rig, mut host) = Rig::with_host(config(4));
    let secrets: Vec<_> = (0..4).map(|name| block(name).with_salt("ann")).collect();
    for secret in &secrets {
        rig.run(&mut host, Op::Put, secret);
    }
    rig.run(&mut host, Op::Put, &block_version(10, 100, 0));
    let stalled = rig.begin(&mut host, Op::Put, &[block(11)]);
    let mut second = rig.connect(0);
    let erase = begin_erase(&mut rig, &mut second, "ann");
    rig.finish(erase);
    rig.work();
    assert!(!is_scrubbed(&rig, Tier::Dram));
    rig.shard.handle_transfer_end(stalled.in_flight(), TransferEnd::Failed);
    rig.work();
    assert!(is_scrubbed(&rig, Tier::Dram));
    assert!(secrets.iter().all(|secret| !shows(&rig.arena, secret)));
}

#[test]
fn an_erase_outlasts_a_power_cut_and_its_scrub_goes_on() {
    let mut disks = Disks::new(with_flash(4, &[200]));
    let [gone, invalidated, kept] =
        [small(1).with_salt("ann"), small(2).with_salt("ann"), small(3)];
    for own in [&gone, &invalidated, &kept] {
        disks.run(Op::Put, own);
    }
    disks.pass(1200);
    disks.run(Op::Invalidate, &invalidated);
    assert!(shows(&disks.images[0], &gone) && shows(&disks.images[0], &invalidated));
    // The tables come first on a device, so this holds back only the zeroes.
    disks.holds = |io| io.kind == IoKind::Write && io.offset >= 10 * FLASH_PAGE;
    erase(&mut disks, "ann");
    assert!(!is_scrubbed(&disks.rig, Tier::Flash));
    disks.cut_power();
    assert!(is_scrubbed(&disks.rig, Tier::Flash));
    disks.cut_power();
    assert!(!shows(&disks.images[0], &gone) && !shows(&disks.images[0], &invalidated));
    assert!(!disks.loads(&gone) && disks.loads(&kept));
    assert!(disks.asked_for(IoKind::Write).is_empty());
}

#[test]
fn bytes_that_a_drive_gives_in_place_of_a_table_do_not_stay_in_memory() {
    let secret = block(1).with_salt("ann");
    // The tables come first on a device, after its label.
    for page in 2..10 {
        let mut disks = Disks::new(with_flash(4, &[200]));
        disks.fill(2..3);
        disks.stop_and_start();
        disks.images[0].chunks_mut(PAGE as usize).nth(page).unwrap().copy_from_slice(&secret.bytes);
        disks.restart();
        erase(&mut disks, "ann");
        assert!(is_scrubbed(&disks.rig, Tier::Dram) && !shows(&disks.rig.arena, &secret), "{page}");
    }
}

#[test]
fn an_erase_is_not_answered_before_flash_has_it() {
    let mut disks = Disks::new(with_flash(4, &[200]));
    disks.run(Op::Put, &small(1).with_salt("ann"));
    disks.pass(1200);
    disks.holds = |io| io.kind == IoKind::Flush;
    let started = begin_erase(&mut disks.rig, &mut disks.host, "ann");
    assert!(matches!(started.action, Action::Wait(_)) && disks.resume(&started).is_none());
    disks.pass(1200);
    assert_eq!(disks.resume(&started).unwrap()[0].item.status, Status::NotDurable);
}

#[test]
fn a_models_purge_finds_its_bytes_after_a_restart() {
    let mut disks = Disks::new(with_flash(4, &[200]));
    disks.fill(0..3);
    let other = CacheIdentity::opaque("a", "other");
    disks.rig.shard.handle_register(disks.host.handle, 0, &other);
    disks.fill(3..6);
    disks.stop_and_start();
    change_tenant(&mut disks, |tenant| _ = tenant.model_salts.insert(other.weights, 7));
    disks.settle();
    assert!(is_scrubbed(&disks.rig, Tier::Flash));
    let left: Vec<_> = (0..6).filter(|&name| shows(&disks.images[0], &small(name))).collect();
    assert_eq!((left, disks.present(0..3)), (vec![0, 1, 2], vec![0, 1, 2]));
}

#[test]
fn an_age_counts_from_the_first_store_through_uses_and_restarts() {
    let mut disks = Disks::new(with_flash(4, &[200]));
    disks.rig.shard.handle_wall_time(1000);
    disks.fill(0..1);
    disks.rig.shard.handle_wall_time(1050);
    disks.fill(1..2);
    disks.stop_and_start();
    disks.rig.shard.handle_wall_time(1099);
    change_tenant(&mut disks, |tenant| tenant.max_age = Some(100));
    assert!(disks.loads(&small(0)));
    assert_eq!(disks.status(Op::Put, &small(0)), Status::Exists);
    disks.rig.shard.handle_wall_time(1100);
    assert_eq!(disks.present(0..2), [1]);
    disks.pass(100_000 / 16 + 200);
    assert!(!shows(&disks.images[0], &small(0)) && !shows(&disks.rig.arena, &small(0)));
    assert!(disks.loads(&small(1)));
    // An expired block makes way for a new one at once, and a clock set back keeps nothing.
    disks.rig.shard.handle_wall_time(1150);
    assert_eq!(disks.status(Op::Put, &small(1)), Status::Ok);
    disks.rig.shard.handle_wall_time(900);
    assert_eq!(disks.present(0..2), []);
}

#[test]
fn a_block_that_has_expired_stays_gone_though_the_limit_is_lifted_while_the_node_is_down() {
    let mut disks = Disks::new(with_flash(4, &[200]));
    for (now, name) in [(1000, 0), (1001, 1)] {
        disks.rig.shard.handle_wall_time(now);
        disks.fill(name..name + 1);
    }
    disks.config.tenants[0].expired_through = Some(1000);
    disks.stop_and_start();
    assert_eq!(disks.present(0..2), [1]);
    disks.pass(1200);
    assert!(!shows(&disks.images[0], &small(0)) && disks.loads(&small(1)));
}

#[test]
fn an_erase_spends_no_writes_on_what_another_tenant_has_left() {
    let mut disks = Disks::new(with_flash(4, &[200]));
    erase(&mut disks, "what the start has found");
    disks.fill(0..1);
    disks.pass(1200);
    disks.run(Op::Invalidate, &small(0));
    let mut other = disks.rig.connect(1);
    begin_erase(&mut disks.rig, &mut other, "ann");
    disks.pass(1200);
    assert!(is_scrubbed(&disks.rig, Tier::Flash) && shows(&disks.images[0], &small(0)));
    while disks.rig.next_action().is_some() {}
    erase(&mut disks, "ann");
    assert!(is_scrubbed(&disks.rig, Tier::Flash) && !shows(&disks.images[0], &small(0)));
}

#[test]
fn an_erase_is_not_done_while_another_tenants_dead_block_has_yet_to_cover_its_bytes() {
    static PLACE: AtomicUsize = AtomicUsize::new(0);
    let mut disks = Disks::new(with_flash(4, &[200]));
    erase(&mut disks, "what the start has found");
    disks.fill(0..2);
    disks.pass(1200);
    PLACE.store(disks.find(&small(0)), Ordering::Relaxed);
    disks.run(Op::Invalidate, &small(0));
    disks.pass(2400);
    disks.holds = |io| io.offset == PLACE.load(Ordering::Relaxed) as u64;
    let first = std::mem::replace(&mut disks.host, disks.rig.connect(1));
    disks.fill(2..3);
    disks.pass(1200);
    assert_eq!(disks.held.len(), 1);
    disks.run(Op::Invalidate, &small(2));
    disks.host = first;
    erase(&mut disks, "ann");
    disks.pass(1200);
    assert!(shows(&disks.images[0], &small(0)) && !is_scrubbed(&disks.rig, Tier::Flash));
    disks.holds = |_| false;
    disks.pass(2400);
    assert!(!shows(&disks.images[0], &small(0)) && is_scrubbed(&disks.rig, Tier::Flash));
}

#[test]
fn a_scrub_leaves_alone_what_a_blank_device_has_never_held() {
    const GIB: u64 = 1 << 30;
    let mut config: ShardConfig = with_flash(4, &[GIB / FLASH_PAGE]);
    config.flash.as_mut().unwrap().blank = vec![[1; 16]];
    // Only the tables and the first data are read and written, and a zeroed vector costs nothing.
    let (mut rig, mut host) = Rig::with_host(config.clone());
    let mut image = vec![0u8; usize::try_from(GIB).unwrap()];
    let mut settle = |rig: &mut Rig| {
        let mut zeroed = 0;
        while let Some(io) = {
            rig.work();
            rig.shard.poll_flash(&mut rig.arena)
        } {
            let is_table = io.offset < 16 << 20 && io.pieces.len() == 1;
            let bytes = crate::disks::bytes_of(&io);
            if is_table {
                let at = crate::rig::as_usize(io.offset..io.offset + bytes);
                let memory = &mut rig.arena[crate::rig::as_usize(io.pieces[0].clone())];
                match io.kind {
                    IoKind::Read => memory.copy_from_slice(&image[at]),
                    _ => image[at].copy_from_slice(memory),
                }
            } else {
                zeroed += bytes;
            }
            rig.shard.handle_flash_end(io.id, true, &mut rig.arena);
        }
        zeroed
    };
    let mut zeroed_by_erase = |rig: &mut Rig, host: &mut Host| {
        settle(rig);
        begin_erase(rig, host, "ann");
        let zeroed = settle(rig);
        assert!(is_scrubbed(rig, Tier::Flash));
        zeroed
    };
    assert_eq!(zeroed_by_erase(&mut rig, &mut host), 0);
    config.flash.as_mut().unwrap().blank.clear();
    (rig, host) = Rig::with_host(config);
    assert_eq!(zeroed_by_erase(&mut rig, &mut host), 256 << 20);
}
