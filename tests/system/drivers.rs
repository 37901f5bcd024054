//! The conformance suite of the flash seam: every test runs under each driver.

use std::ops::Range;
use std::path::PathBuf;

use kvdock_core::Memory;
use kvdock_core::flash::{IoKind, PAGE};
use kvdock_dpu::config::Io;
use kvdock_dpu::flash::{Blocking, Devices};
use kvdock_sim::drive::Drive;

const DEVICE: u64 = 16 << 20;
const MEMORY: u64 = 16 << 20;

/// Two blank devices.
trait Flash {
    fn bytes(&mut self, range: Range<u64>) -> &mut [u8];
    fn run(&mut self, job: (usize, IoKind, u64), pieces: &[Range<u64>]) -> bool;
}

impl Flash for Blocking {
    fn bytes(&mut self, range: Range<u64>) -> &mut [u8] {
        self.memory().bytes_mut(range)
    }

    fn run(&mut self, job: (usize, IoKind, u64), pieces: &[Range<u64>]) -> bool {
        Blocking::run(self, job, pieces).is_ok()
    }
}

impl Flash for ([Drive; 2], Vec<u8>) {
    fn bytes(&mut self, range: Range<u64>) -> &mut [u8] {
        self.1.bytes_mut(range)
    }

    fn run(&mut self, (device, kind, offset): (usize, IoKind, u64), pieces: &[Range<u64>]) -> bool {
        let (drive, offset) = (&mut self.0[device], offset.try_into().unwrap());
        match kind {
            IoKind::Read => drive.read(offset, pieces, &mut self.1),
            IoKind::Write => drive.write(offset, &Drive::gather(pieces, &self.1)),
            IoKind::Flush => {
                drive.end_flush(drive.begin_flush());
                true
            }
        }
    }
}

fn conforms(flash: &mut dyn Flash) {
    for device in 0..2 {
        it_is_untouched_by_the_other(flash, device);
        scattered_pages_come_back_in_order(flash, device);
        a_read_past_the_end_fails(flash, device);
    }
}

/// More pieces than one system call takes, too.
fn scattered_pages_come_back_in_order(flash: &mut dyn Flash, device: usize) {
    let mut rng = fastrand::Rng::with_seed(1);
    for count in [1, 2, 33, 1500] {
        let mut pages: Vec<Range<u64>> =
            (0..MEMORY / PAGE).map(|n| n * PAGE..(n + 1) * PAGE).collect();
        rng.shuffle(&mut pages);
        rng.fill(flash.bytes(0..MEMORY));
        let (from, into, offset) =
            (&pages[..count], &pages[count..2 * count], rng.u64(1..2000) * PAGE);
        assert!(
            flash.run((device, IoKind::Write, offset), from)
                && flash.run((device, IoKind::Flush, 0), &[])
        );
        let untouched = flash.bytes(pages[2 * count].clone()).to_vec();
        assert!(flash.run((device, IoKind::Read, offset), into));
        for (from, into) in from.iter().zip(into) {
            assert!(flash.bytes(from.clone()).to_vec() == flash.bytes(into.clone()));
        }
        assert!(untouched == flash.bytes(pages[2 * count].clone()));
    }
}

fn it_is_untouched_by_the_other(flash: &mut dyn Flash, device: usize) {
    let all = std::slice::from_ref(&(0..DEVICE));
    assert!(flash.run((device, IoKind::Read, 0), all));
    assert!(flash.bytes(0..DEVICE).iter().all(|&byte| byte == 0));
}

fn a_read_past_the_end_fails(flash: &mut dyn Flash, device: usize) {
    let two_pages = std::slice::from_ref(&(0..2 * PAGE));
    assert!(!flash.run((device, IoKind::Read, DEVICE - PAGE), two_pages));
    assert!(flash.run((device, IoKind::Read, DEVICE - 2 * PAGE), two_pages));
}

fn blank_files(dir: &tempfile::TempDir) -> [PathBuf; 2] {
    ["a", "b"].map(|name| {
        std::fs::File::create(dir.path().join(name)).unwrap().set_len(DEVICE).unwrap();
        dir.path().join(name)
    })
}

fn devices_conform(devices: &Devices, driver: &str) {
    let mut flash = Blocking::new(devices, MEMORY).unwrap();
    assert_eq!(flash.driver, driver);
    conforms(&mut flash);
}

fn files_conform(io: Io, driver: &str) {
    let dir = tempfile::tempdir().unwrap();
    devices_conform(&Devices::files(&blank_files(&dir), false, io).unwrap(), driver);
}

#[test]
fn simulated() {
    let drives = [(); 2].map(|()| Drive::new(DEVICE.try_into().unwrap()));
    conforms(&mut (drives, vec![0; MEMORY.try_into().unwrap()]));
}

#[test]
fn threads() {
    files_conform(Io::Epoll, "threads");
}

mod io_uring {
    #[test]
    fn files() {
        super::files_conform(super::Io::IoUring, "io_uring");
    }
}

/// A process can start SPDK once, so one test has both kinds of bdev.
#[cfg(feature = "spdk")]
#[test]
fn spdk_malloc_and_aio() {
    let dir = tempfile::tempdir().unwrap();
    let config = crate::support::spdk_config(dir.path(), &blank_files(&dir)[0], DEVICE);
    let devices = Devices::bdevs(&["aio".into(), "malloc".into()], &config).unwrap();
    devices_conform(&devices, "spdk");
}
