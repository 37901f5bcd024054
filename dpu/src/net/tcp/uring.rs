//! The io_uring driver. It registers no buffers, so it needs no locked memory.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};
use kvdock_core::LinkId;
use kvdock_core::stream::Flow;

use super::driver::{Bells, Completion, SocketDriver};
use super::transfer::Transfer;

/// More transfers than this take several submissions.
const ENTRIES: u32 = 256;
const DOORBELL: u64 = u64::MAX;
const OTHER_LINKS: u64 = u64::MAX - 1;
/// Below this, a completion's data is twice its link and one more for a write.
const CANCELLATION: u64 = u64::MAX - 2;

pub(super) struct Uring {
    ring: IoUring,
    bells: Bells,
}

impl Uring {
    /// Must be called on the thread that will use it.
    pub fn new(bells: Bells, max_links: usize) -> io::Result<Self> {
        // With room for every link's completions, the kernel never refuses a submission.
        let completions = u32::try_from(3 * max_links + 2).unwrap_or(u32::MAX).max(ENTRIES);
        let mut builder = IoUring::builder();
        builder.setup_cqsize(completions).setup_clamp();
        // From Linux 6.1 completions can wait for this thread to ask, and not interrupt it.
        let deferring = builder.clone().setup_single_issuer().setup_defer_taskrun().build(ENTRIES);
        let ring: IoUring = deferring.or_else(|_| builder.build(ENTRIES))?;
        let has = ring.params();
        if !(has.is_feature_ext_arg() && has.is_feature_fast_poll() && has.is_feature_nodrop()) {
            return Err(io::Error::other("it needs Linux 5.11 or later"));
        }
        let mut driver = Self { ring, bells };
        driver.watch(DOORBELL)?;
        driver.watch(OTHER_LINKS)?;
        // A filter may allow a ring to be made, and refuse its use.
        driver.ring.submit()?;
        Ok(driver)
    }

    fn watch(&mut self, bell: u64) -> io::Result<()> {
        let Bells { doorbell, other_links } = &self.bells;
        let watched = if bell == DOORBELL { doorbell.as_fd() } else { other_links.as_fd() };
        let poll = opcode::PollAdd::new(Fd(watched.as_raw_fd()), libc::POLLIN as u32);
        // SAFETY: a poll names no memory, and the bells live as long as the ring.
        unsafe { self.push(&poll.build().user_data(bell)) }
    }

    /// # Safety
    /// What the entry names stays valid until it completes.
    unsafe fn push(&mut self, entry: &squeue::Entry) -> io::Result<()> {
        // SAFETY: the caller's promise.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            ignore_passing(self.ring.submit())?;
        }
        Ok(())
    }
}

impl SocketDriver for Uring {
    fn add(&mut self, _: LinkId, _: BorrowedFd<'_>) -> io::Result<()> {
        Ok(())
    }

    unsafe fn start(&mut self, link: LinkId, transfer: &mut Transfer) -> io::Result<()> {
        let (socket, quiet) = (Fd(transfer.socket), libc::MSG_NOSIGNAL);
        let entry = match (transfer.flow, transfer.single()) {
            (Flow::In, Some((start, n))) => opcode::Recv::new(socket, start, n).build(),
            (Flow::In, None) => opcode::RecvMsg::new(socket, transfer.header()).build(),
            (Flow::Out, Some((start, n))) => {
                opcode::Send::new(socket, start, n).flags(quiet).build()
            }
            (Flow::Out, None) => {
                opcode::SendMsg::new(socket, transfer.header()).flags(quiet.cast_unsigned()).build()
            }
        };
        // SAFETY: the caller keeps the transfer and its memory valid until the completion.
        unsafe { self.push(&entry.user_data(2 * link.0 as u64 + transfer.flow as u64)) }
    }

    fn cancel_read(&mut self, link: LinkId) -> io::Result<()> {
        let cancel = opcode::AsyncCancel::new(2 * link.0 as u64);
        // SAFETY: it names no memory.
        unsafe { self.push(&cancel.build().user_data(CANCELLATION)) }
    }

    fn wait(&mut self, timeout: Duration, completions: &mut Vec<Completion>) -> io::Result<bool> {
        let timeout = Timespec::from(timeout);
        let limit = SubmitArgs::new().timespec(&timeout);
        ignore_passing(self.ring.submitter().submit_with_args(1, &limit))?;
        let (mut has_rung, mut has_news) = (false, false);
        for entry in self.ring.completion() {
            match usize::try_from(entry.user_data()) {
                Ok(data) if entry.user_data() < CANCELLATION => {
                    let failure = |_| io::Error::from_raw_os_error(-entry.result());
                    let result = usize::try_from(entry.result()).map_err(failure);
                    let flow = if data % 2 == 0 { Flow::In } else { Flow::Out };
                    completions.push(Completion { link: LinkId(data / 2), flow, result });
                }
                _ if entry.user_data() == CANCELLATION => {}
                _ if entry.user_data() == OTHER_LINKS => has_news = true,
                _ => has_rung = true,
            }
        }
        if has_rung {
            self.bells.doorbell.clear();
            self.watch(DOORBELL)?;
        }
        if has_news {
            // It is submitted with the next wait, when the news has been taken in.
            self.watch(OTHER_LINKS)?;
        }
        Ok(has_news)
    }
}

/// A timeout, a signal, or a kernel that is short of room for the moment is no failure.
fn ignore_passing(entered: io::Result<usize>) -> io::Result<()> {
    match entered.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::ETIME | libc::EINTR | libc::EBUSY | libc::EAGAIN)) => Ok(()),
        _ => entered.map(drop),
    }
}
