//! The seam between a shard's loop and the kernel's ways of waiting.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use kvdock_core::LinkId;
use kvdock_core::stream::Flow;

use super::transfer::Transfer;
use crate::common::doorbell::Doorbell;

/// What ends a wait, besides a transfer.
#[derive(Clone, Debug)]
pub(crate) struct Bells {
    pub doorbell: Doorbell,
    /// Readable while the other links have news.
    pub other_links: Arc<OwnedFd>,
}

/// A transfer has ended, and its memory is the caller's again.
#[derive(Debug)]
pub(crate) struct Completion {
    pub link: LinkId,
    pub flow: Flow,
    /// Bytes moved. Zero, on a read, is the end of the stream.
    pub result: io::Result<usize>,
}

/// Runs transfers. To end a write early, shut its socket down and wait for its completion.
pub(crate) trait SocketDriver {
    /// Announces a new socket. Closing the socket withdraws it.
    fn add(&mut self, link: LinkId, socket: BorrowedFd<'_>) -> io::Result<()>;

    /// Starts a transfer, which ends once it has moved any bytes or failed.
    ///
    /// # Safety
    /// The link has no other transfer in flight that way. Until the completion is returned, `transfer`
    /// stays where it is, unchanged, with its socket open and its memory valid; nothing else
    /// writes to that memory, nor reads it if this is a read.
    unsafe fn start(&mut self, link: LinkId, transfer: &mut Transfer) -> io::Result<()>;

    /// Has the link's read in flight complete soon, perhaps as interrupted. The socket is unharmed.
    fn cancel_read(&mut self, link: LinkId) -> io::Result<()>;

    /// Waits for a completion, a bell or `timeout`, and appends what has completed. True if the
    /// other links have news.
    fn wait(&mut self, timeout: Duration, completions: &mut Vec<Completion>) -> io::Result<bool>;
}
