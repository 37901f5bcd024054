//! Flash of format 1 opens whole.
//!
//! The image is the last release's, after its logs had wrapped, one block had been moved from one to
//! the other, and every fiftieth from 700 on had been invalidated.

use std::io;

use kvdock_core::ShardConfig;
use kvdock_core::flash::{Device, Label, PAGE_LEN, Page, migrate, table_pages_in_use};
use kvdock_proto::Op;

use crate::disks::{Disks, with_flash};
use crate::rig::{Block, block_version};

const IMAGE: &[u8] = include_bytes!("../../../../tests/golden/v1/wrapped-flash");

fn stored(name: u64) -> Block {
    let length = match name {
        907 => 4000,
        908 => 0,
        _ => 100,
    };
    block_version(name, length, 0)
}

/// What that release found in it.
fn held() -> Vec<u64> {
    let names = [0..1, 658..660, 671..682, 688..1000].into_iter().flatten();
    names.filter(|name| *name < 700 || name % 50 != 0).collect()
}

fn config() -> (ShardConfig, Label) {
    let mut config = ShardConfig { generations: 1 << 40..u64::MAX, ..with_flash(16, &[500]) };
    let label = &mut config.flash.as_mut().unwrap().devices[0];
    label.zones = 2;
    let label = *label;
    (config, label)
}

/// It loses power in the write after so many, of which each page is kept, torn or lost.
struct Failing {
    image: Vec<u8>,
    writes_left: usize,
    rng: fastrand::Rng,
}

impl Device for Failing {
    fn read(&mut self, offsets: &[u64]) -> io::Result<Vec<Option<Page>>> {
        let page =
            |&offset: &u64| self.image.get(offset.try_into().unwrap()..)?.first_chunk().copied();
        Ok(offsets.iter().map(page).collect())
    }

    fn write(&mut self, pages: &[(u64, Page)]) -> io::Result<()> {
        for (offset, page) in pages {
            let kept =
                [0, 100, PAGE_LEN][if self.writes_left == 0 { self.rng.usize(..3) } else { 2 }];
            self.image[(*offset).try_into().unwrap()..][..kept].copy_from_slice(&page[..kept]);
        }
        self.writes_left = self.writes_left.checked_sub(1).ok_or(io::ErrorKind::Other)?;
        Ok(())
    }
}

#[test]
fn every_block_survives_power_cuts_at_any_steps_of_the_migration() {
    let ((config, label), mut cuts) = (config(), 0);
    for seed in 0..60 {
        let mut device =
            Failing { image: IMAGE.into(), writes_left: 0, rng: fastrand::Rng::with_seed(seed) };
        let pages = table_pages_in_use(&mut device, &label).unwrap();
        while {
            device.writes_left = device.rng.usize(..10);
            migrate(&mut device, &label).is_err()
        } {
            cuts += 1;
        }
        assert_eq!(table_pages_in_use(&mut device, &label).unwrap(), pages);
        let mut disks = Disks::with_images(config.clone(), vec![device.image]);
        assert_eq!(disks.present(0..1000), held(), "seed {seed}");
        assert!(held().into_iter().all(|name| disks.loads(&stored(name))));
    }
    assert!(cuts > 60);
}

#[test]
fn a_migrated_device_needs_no_larger_index_and_loses_its_oldest_first() {
    let (mut config, label) = config();
    let mut device = Failing { image: IMAGE.into(), writes_left: 99, rng: fastrand::Rng::new() };
    let (flash, pages) = (config.flash.as_mut().unwrap(), table_pages_in_use(&mut device, &label));
    flash.index_bytes = flash.index_bytes_to_keep(&label, pages.unwrap());
    assert!(flash.index_bytes <= 2 * 168 * 64);
    migrate(&mut device, &label).unwrap();
    let mut disks = Disks::with_images(config, vec![device.image]);
    assert_eq!(disks.present(0..1000), held());
    (1000..1200).for_each(|name| _ = disks.run(Op::Put, &stored(name)));
    disks.stop_and_start();
    assert_eq!(disks.present(1..700), []);
    assert!((951..1200).all(|name| disks.loads(&stored(name))));
}

#[test]
fn a_device_that_cannot_be_read_is_not_taken_for_blank() {
    let mut device = Failing { image: Vec::new(), writes_left: 99, rng: fastrand::Rng::new() };
    assert!(migrate(&mut device, &config().1).is_err());
    assert!(table_pages_in_use(&mut device, &config().1).is_err());
}
