//! Wakes a thread that is waiting for I/O.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

/// A descriptor that is readable from when it is rung until it is cleared.
#[derive(Clone, Debug)]
pub(crate) struct Doorbell(Arc<OwnedFd>);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    pub fn ring(&self) {
        // It fails only if the counter is full, and then it is readable anyway.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Returns once it has been rung, or after `timeout`, and clears it.
    pub fn wait(&self, timeout: Duration) {
        self.rings_within(timeout);
        self.clear();
    }

    /// It stays rung, for the other threads that wait on it.
    pub fn rings_within(&self, timeout: Duration) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::IN)], timeout.try_into().ok().as_ref()) == Ok(1)
    }

    pub fn clear(&self) {
        // It fails only if it was clear.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
