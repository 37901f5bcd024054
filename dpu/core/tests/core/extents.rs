//! Where blocks go on a device, and how much of it they fill.

use kvdock_core::flash::IoKind;
use kvdock_proto::{Op, RequestHead, Status};

use crate::disks::{Disks, small, with_flash};
use crate::rig::{Block, PAGE, blank, block_version};

/// The same for a name every time, from one page to 64 and mostly small.
fn mixed(name: u64) -> Block {
    let mut rng = fastrand::Rng::with_seed(name);
    let most = PAGE << rng.u32(1..=6);
    block_version(name, rng.u32(PAGE..most), 0)
}

#[test]
fn blocks_of_any_sizes_fill_a_device_however_they_are_used() {
    let (mut disks, mut rng) = (Disks::new(with_flash(256, &[4000])), fastrand::Rng::with_seed(1));
    for name in 0..2000_u64 {
        assert_eq!(disks.status(Op::Put, &mixed(name)), Status::Ok);
        disks.loads(&mixed(rng.u64(name.saturating_sub(300)..=name)));
        if name >= 500 && name % 100 == 0 {
            disks.pass(100);
            let used = disks.stat("flash_used_bytes");
            assert!(used * 100 >= 4000 * 4096 * 95, "{used} bytes are in use after {name}");
        }
    }
    assert_eq!((disks.stat("flash_skipped"), disks.stat("flash_bad_records")), (0, 0));
}

#[test]
fn a_block_that_is_split_is_read_in_pieces_and_comes_back_whole() {
    let mut disks = Disks::new(with_flash(64, &[800]));
    let filler = |name| block_version(name, 4 * PAGE, 0);
    (0..192).for_each(|name| _ = disks.run(Op::Put, &filler(name)));
    disks.pass(100);
    (0..20).for_each(|name| _ = disks.run(Op::Invalidate, &filler(2 * name)));
    let long = block_version(999, 30 * PAGE - 7, 0);
    disks.run(Op::Put, &long);
    disks.stop_and_start();
    disks.asked.clear();
    assert!(disks.loads(&long) && disks.asked_for(IoKind::Read).len() > 3);
    assert_eq!(disks.stat("flash_blocks"), 173);
    disks.run(Op::Invalidate, &long);
    disks.cut_power();
    assert_eq!(disks.stat("flash_used_bytes"), 172 * 4 * 4096);
}

/// Room is used again only once its tombstone is durable, so no entry outlives its bytes.
#[test]
fn after_a_power_cut_at_any_moment_every_block_that_is_found_loads() {
    let (mut disks, mut rng) = (Disks::new(with_flash(256, &[1000])), fastrand::Rng::with_seed(2));
    let stops: [fn(&kvdock_core::flash::FlashIo) -> bool; 3] =
        [|_| false, |io| io.kind == IoKind::Flush, |io| io.kind == IoKind::Write];
    for round in 1..40 {
        (20 * round..20 * round + 19).for_each(|name| _ = disks.run(Op::Put, &mixed(name)));
        disks.holds = stops[rng.usize(..3)];
        disks
            .offer(Op::Put, &[mixed(20 * round + 19)])
            .iter()
            .for_each(|put| drop(disks.resume(put)));
        disks.pass(rng.u64(..1500));
        disks.holds = |_| false;
        if rng.bool() {
            disks.cut_power()
        } else {
            disks.restart()
        }
        let found = disks.present(0..20 * round + 20);
        assert!(found.iter().all(|&name| disks.loads(&mixed(name))), "round {round}");
        assert!(round < 10 || found.len() > 30);
    }
}

#[test]
fn room_that_is_being_read_is_not_written_to() {
    let mut disks = Disks::new(with_flash(16, &[200]));
    let block = |name| block_version(name, 2 * PAGE, 0);
    (0..50).for_each(|name| _ = disks.run(Op::Put, &block(name)));
    disks.holds = |io| io.kind == IoKind::Read;
    let reading = disks.offer(Op::Get, &[blank(&block(0))]).unwrap();
    (50..300).for_each(|name| _ = disks.run(Op::Put, &block(name)));
    disks.holds = |_| false;
    assert!(disks.resume(&reading).unwrap()[0].bytes == block(0).bytes);
}

fn chain_of(length: u64) -> Vec<Block> {
    let mut chain: Vec<Block> = (0..length).map(small).collect();
    chain.iter_mut().zip(0..).for_each(|(block, depth)| block.item.depth = depth);
    chain
}

#[test]
fn a_chain_leaves_flash_tail_first_and_a_refresh_keeps_it() {
    for refreshes in [false, true] {
        let mut disks = Disks::new(with_flash(16, &[400]));
        let chain = chain_of(100);
        chain.iter().for_each(|block| _ = disks.run(Op::Put, block));
        disks.fill(100..300);
        let head = RequestHead { flag: refreshes, ..disks.host.head(Op::Lookup) };
        disks.rig.send(&disks.host, head, &chain);
        disks.fill(300..400);
        disks.pass(100);
        let present = disks.present(0..100);
        assert_eq!(present, Vec::from_iter(0..present.len() as u64));
        assert!(if refreshes { present.len() == 100 } else { (20..50).contains(&present.len()) });
    }
}

#[test]
fn a_chain_that_came_on_several_sessions_leaves_flash_tail_first_once_it_is_reordered() {
    for reorders in [false, true] {
        let mut disks = Disks::new(with_flash(16, &[400]));
        let chain = chain_of(100);
        let mut lanes = [(); 4].map(|()| disks.rig.connect(0));
        for (batch, lane) in chain.chunks(5).zip((0..4).cycle()) {
            std::mem::swap(&mut disks.host, &mut lanes[lane]);
            batch.iter().for_each(|block| _ = disks.run(Op::Put, block));
            std::mem::swap(&mut disks.host, &mut lanes[lane]);
        }
        let head = RequestHead { reserve_ms: reorders.into(), ..disks.host.head(Op::Lookup) };
        disks.rig.send(&disks.host, head, &chain);
        disks.fill(100..400);
        disks.pass(100);
        let present = disks.present(0..100);
        let prefix = present.iter().zip(0..).take_while(|(name, at)| *name == at).count();
        assert!((20..50).contains(&present.len()), "{present:?}");
        assert_eq!(prefix, if reorders { present.len() } else { 0 }, "{present:?}");
    }
}

#[test]
fn a_large_block_is_not_spread_over_single_free_pages() {
    let mut disks = Disks::new(with_flash(128, &[1000]));
    let sized = |name| block_version(name, if name % 2 == 0 { 8 * PAGE } else { 1000 }, 0);
    (0..214).for_each(|name| _ = disks.run(Op::Put, &sized(name)));
    disks.pass(100);
    (0..107).for_each(|name| _ = disks.run(Op::Invalidate, &sized(2 * name + 1)));
    let long = block_version(999, 60 * PAGE, 0);
    disks.run(Op::Put, &long);
    disks.stop_and_start();
    disks.asked.clear();
    assert!(disks.loads(&long) && disks.asked_for(IoKind::Read).len() <= 2);
}

#[test]
fn a_split_block_with_a_piece_that_is_not_its_own_is_dropped_at_a_start() {
    let mut disks = Disks::new(with_flash(64, &[800]));
    let filler = |name| block_version(name, 4 * PAGE, 0);
    (0..192).for_each(|name| _ = disks.run(Op::Put, &filler(name)));
    disks.pass(100);
    (0..20).for_each(|name| _ = disks.run(Op::Invalidate, &filler(2 * name)));
    let long = block_version(999, 30 * PAGE, 0);
    disks.run(Op::Put, &long);
    disks.stop_and_start();
    // Each piece gets another generation, in both copies of the table.
    let pages = disks.images[0].chunks_mut(4096);
    for page in pages.filter(|page| page.starts_with(&[1; 16]) && page[16] != 0xff) {
        let pieces = page[60..].chunks_exact_mut(48).filter(|entry| entry[34] & 3 == 3);
        pieces.for_each(|entry| entry[18] ^= 1);
        let crc = crc32fast::hash(&page[..4092]);
        page[4092..].copy_from_slice(&crc.to_le_bytes());
    }
    disks.restart();
    assert_eq!(
        (disks.status(Op::Lookup, &long), disks.stat("flash_blocks")),
        (Status::Absent, 172)
    );
    assert_eq!(disks.status(Op::Put, &long), Status::Ok);
    disks.pass(100);
    assert_eq!((disks.stat("flash_blocks"), disks.stat("flash_evictions")), (173, 0));
}
