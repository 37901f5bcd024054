//! Files and block devices on blocking threads, for where io_uring is absent.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use kvdock_core::flash::IoKind;

use super::queue::{Ended, FlashDriver, Part};
use crate::common::doorbell::Doorbell;

/// Each device has its own threads for each, so that no write and no other device holds a read up.
const READERS: usize = 8;
const WRITERS: usize = 2;

pub(super) struct Threads {
    /// Each device's readers and writers. They end when this is dropped.
    pools: Vec<[Sender<Part>; 2]>,
    ended: Receiver<Ended>,
}

impl Threads {
    pub fn new(files: &Arc<[File]>, doorbell: &Doorbell) -> io::Result<Self> {
        let (report, ended) = mpsc::channel();
        let pool = |threads| {
            let (sender, parts) = mpsc::channel::<Part>();
            let parts = Arc::new(Mutex::new(parts));
            for _ in 0..threads {
                let (parts, files) = (parts.clone(), files.clone());
                let (report, doorbell) = (report.clone(), doorbell.clone());
                std::thread::Builder::new().name("flash".into()).spawn(move || {
                    while let Some(part) = parts.lock().ok().and_then(|parts| parts.recv().ok()) {
                        let _ = report.send((part.tag, run(&part, &files[part.device])));
                        doorbell.ring();
                    }
                })?;
            }
            io::Result::Ok(sender)
        };
        let pools = files.iter().map(|_| Ok([pool(READERS)?, pool(WRITERS)?]));
        Ok(Self { pools: pools.collect::<io::Result<_>>()?, ended })
    }
}

fn run(part: &Part, file: &File) -> io::Result<()> {
    let (list, count) = (part.pieces.as_ptr(), part.pieces.len().try_into().unwrap_or(i32::MAX));
    let (descriptor, offset) = (file.as_raw_fd(), part.offset.cast_signed());
    loop {
        // SAFETY: whoever submitted the part keeps its memory until it has ended.
        let moved = unsafe {
            match part.kind {
                IoKind::Read => libc::preadv(descriptor, list, count, offset),
                IoKind::Write => libc::pwritev(descriptor, list, count, offset),
                IoKind::Flush => return file.sync_data(),
            }
        };
        match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            moved => return part.check(moved),
        }
    }
}

impl FlashDriver for Threads {
    unsafe fn submit(&mut self, part: Part) {
        // The threads last as long as their senders.
        let _ = self.pools[part.device][usize::from(part.kind != IoKind::Read)].send(part);
    }

    fn poll(&mut self, ended: &mut Vec<Ended>) {
        ended.extend(self.ended.try_iter());
    }
}
