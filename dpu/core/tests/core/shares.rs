//! How tenants share flash.

use kvdock_core::flash::IoKind;
use kvdock_proto::Op;

use crate::disks::{Disks, small, with_flash};
use crate::rig::{PAGE, blank};

/// Its index has room for 420 blocks.
fn with_limits(guaranteed: u32, cap: u32) -> Disks {
    let mut config = with_flash(32, &[600]);
    config.tenants[0].guaranteed = u64::from(guaranteed * PAGE);
    config.tenants[1].cap = u64::from(cap * PAGE);
    Disks::new(config)
}

fn flood(disks: &mut Disks, names: std::ops::Range<u64>) -> [u64; 2] {
    disks.host = disks.rig.connect(1);
    disks.fill(names);
    disks.pass(100);
    [0, 1].map(|tenant| disks.rig.stat(tenant, "flash_blocks"))
}

#[test]
fn an_active_tenant_keeps_half_against_a_flood_and_an_idle_one_its_guarantee() {
    for (guaranteed, kept) in [(0, 0), (8, 106)] {
        let mut disks = with_limits(guaranteed, 32);
        disks.fill(0..400);
        disks.stop_and_start();
        assert!(flood(&mut disks, 0..1000).iter().all(|blocks| (200..=215).contains(blocks)));
        disks.pass(601_000);
        assert_eq!(flood(&mut disks, 1000..2000)[0], kept);
    }
}

#[test]
fn a_tenant_has_the_same_part_of_flash_as_its_cap_is_of_dram() {
    let mut disks = with_limits(0, 8);
    disks.fill(0..300);
    assert_eq!(flood(&mut disks, 0..1000), [300, 105]);
}

#[test]
fn tenants_take_turns_at_reading() {
    let mut disks = Disks::new(with_flash(1024, &[2000]));
    let blocks: Vec<_> = (0..200).map(|name| blank(&small(name))).collect();
    disks.fill(0..200);
    disks.host = disks.rig.connect(1);
    disks.fill(500..501);
    disks.stop_and_start();
    disks.holds = |io| io.kind == IoKind::Read;
    disks.offer(Op::Get, &blocks).unwrap();
    disks.settle();
    disks.host = disks.rig.connect(1);
    disks.offer(Op::Get, &[blank(&small(500))]).unwrap();
    let (rig, held) = (&mut disks.rig, disks.held[0].id);
    rig.shard.handle_flash_end(held, true, &mut rig.arena);
    let next = rig.shard.poll_flash(&mut rig.arena).unwrap();
    assert_eq!(next.offset, disks.find(&small(500)) as u64);
}
