//! Long work is done a slice in each turn.

use kvdock_core::TenantConfig;
use kvdock_proto::{Op, Status};

use crate::disks::{Disks, small, with_flash};
use crate::rig::{PAGE, Rig, blank, block_version, config};

/// The gauge after each turn, until the work is done.
fn by_turn(rig: &mut Rig, gauge: &str) -> Vec<u64> {
    let mut values = vec![rig.stat(0, gauge)];
    while rig.shard.has_work() {
        rig.shard.work(&mut rig.arena);
        values.push(rig.stat(0, gauge));
    }
    values
}

#[test]
fn a_purge_hides_its_blocks_at_once_and_frees_them_in_slices() {
    let mut disks = Disks::new(with_flash(4096, &[12_000]));
    disks.fill(0..5000);
    disks.pass(100);
    disks.rig.shard.set_tenant(TenantConfig { salt: 1, ..disks.config.tenants[0].clone() });
    assert_eq!(disks.rig.status(&mut disks.host, Op::Lookup, &small(4999)), Status::Absent);
    assert_eq!(disks.rig.status(&mut disks.host, Op::Put, &small(0)), Status::Ok);
    let left = by_turn(&mut disks.rig, "flash_blocks");
    assert!(left.len() >= 4 && left[0] >= 5000 - 2048, "{left:?}");
    disks.pass(100);
    assert_eq!((disks.stat("blocks"), disks.stat("flash_blocks")), (1, 1));
}

#[test]
fn a_lower_cap_is_reached_in_slices() {
    let (mut rig, mut host) = Rig::with_host(config(5000));
    rig.fill(&mut host, 0..5000);
    rig.shard
        .set_tenant(TenantConfig { cap: (10 * PAGE).into(), ..rig.shard.tenants()[0].clone() });
    rig.fill(&mut host, 5000..5001);
    assert_eq!(by_turn(&mut rig, "blocks"), [5000 - 2048, 5000 - 4096, 10]);
}

#[test]
fn a_large_block_is_read_in_parts_and_verified_over_several_turns() {
    let mut disks = Disks::new(with_flash(12_000, &[12_000]));
    let large = block_version(0, (18 << 20) + 5, 0);
    disks.run(Op::Put, &large);
    disks.stop_and_start();
    let reading = disks.offer(Op::Get, &[blank(&large)]).unwrap();
    let mut arena = std::mem::take(&mut disks.rig.arena);
    while let Some(io) = disks.rig.shard.poll_flash(&mut arena) {
        assert!(crate::disks::bytes_of(&io) <= 4 << 20);
        disks.carry_out(&io, &mut arena);
        disks.rig.shard.handle_flash_end(io.id, true, &mut arena);
    }
    disks.rig.arena = arena;
    assert_eq!(by_turn(&mut disks.rig, "blocks"), [0, 0, 0, 1]);
    assert!(disks.resume(&reading).unwrap()[0].bytes == large.bytes);
}
