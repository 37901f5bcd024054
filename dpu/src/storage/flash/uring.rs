//! Files and block devices on a ring of their own, which rings the thread's doorbell.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode};
use kvdock_core::flash::IoKind;
use slab::Slab;

use super::queue::{Ended, FlashDriver, Part};
use crate::common::doorbell::Doorbell;

const ENTRIES: u32 = 256;

pub(super) struct Uring {
    ring: IoUring,
    files: Arc<[File]>,
    unsent: VecDeque<Part>,
    sent: Slab<Part>,
}

impl Uring {
    pub fn new(files: Arc<[File]>, doorbell: &Doorbell) -> io::Result<Self> {
        let ring = IoUring::new(ENTRIES)?;
        if !ring.params().is_feature_nodrop() {
            return Err(io::Error::other("it needs Linux 5.11 or later"));
        }
        ring.submitter().register_eventfd(doorbell.as_fd().as_raw_fd())?;
        // A filter may allow a ring to be made, and refuse its use.
        ring.submit()?;
        Ok(Self { ring, files, unsent: VecDeque::new(), sent: Slab::new() })
    }

    fn push_unsent(&mut self) {
        let mut queue = self.ring.submission();
        while !queue.is_full()
            && let Some(part) = self.unsent.pop_front()
        {
            let (file, list) = (Fd(self.files[part.device].as_raw_fd()), part.pieces.as_ptr());
            let count = part.pieces.len().try_into().unwrap_or(u32::MAX);
            let entry = match part.kind {
                IoKind::Read => opcode::Readv::new(file, list, count).offset(part.offset).build(),
                IoKind::Write => opcode::Writev::new(file, list, count).offset(part.offset).build(),
                IoKind::Flush => opcode::Fsync::new(file).flags(FsyncFlags::DATASYNC).build(),
            };
            // SAFETY: `sent` keeps the list until the completion, and the submitter the memory.
            // The queue has room.
            let _ = unsafe { queue.push(&entry.user_data(self.sent.insert(part) as u64)) };
        }
    }
}

impl FlashDriver for Uring {
    unsafe fn submit(&mut self, part: Part) {
        self.unsent.push_back(part);
    }

    fn poll(&mut self, ended: &mut Vec<Ended>) {
        loop {
            self.push_unsent();
            let queue = self.ring.submission();
            let needs_kernel = !queue.is_empty() || queue.cq_overflow();
            drop(queue);
            // After a failure the entries stay in the queue, for the next poll.
            if !needs_kernel || self.ring.submit().is_err() || self.unsent.is_empty() {
                break;
            }
        }
        for entry in self.ring.completion() {
            let part = self.sent.remove(entry.user_data().try_into().unwrap_or(usize::MAX));
            let failure = |_| io::Error::from_raw_os_error(-entry.result());
            ended.push((part.tag, part.check(usize::try_from(entry.result()).map_err(failure))));
        }
    }
}
