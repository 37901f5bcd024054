//! The seam between a shard's loop and each kind of link: a socket, and those on which the node
//! copies. A new kind of link implements [`Transport`], and nothing above it changes.

use std::io;
use std::os::fd::BorrowedFd;

use kvdock_core::LinkId;
use kvdock_core::stream::{Closed, StreamServer, Wants};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::graceful_close::GracefulClose;
use crate::common::arena::Arena;

/// What a step counts as, however few its bytes.
pub(super) const LEAST_BYTES: usize = 4 << 10;

/// What one connection works on. The arena is always the same, and outlives the last connection.
pub(super) struct Context<'a> {
    pub id: LinkId,
    pub server: &'a mut StreamServer,
    pub arena: &'a mut Arena,
    /// Watches the descriptors of every link.
    pub epoll: BorrowedFd<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    /// The connection's socket has changed.
    Socket,
    /// Its device has signalled.
    Signal,
}

/// What a step has done, and what follows.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    /// So many bytes have moved, and more may.
    Moved(usize),
    /// Nothing more can be done until an [`Event`].
    Waiting,
    /// Nothing has moved, but there is news, so it needs another turn.
    Yielded,
}

/// Has the loop send an event whenever a descriptor shows these flags.
pub(super) trait Watch: Fn(BorrowedFd<'_>, Event, EventFlags) -> io::Result<()> {}

impl<F: Fn(BorrowedFd<'_>, Event, EventFlags) -> io::Result<()>> Watch for F {}

/// An event's data is twice its connection's id, and one more for its device's signal.
pub(super) fn watcher(epoll: BorrowedFd<'_>, id: LinkId) -> impl Watch {
    move |fd: BorrowedFd<'_>, event: Event, flags| {
        let data = 2 * id.0 as u64 + u64::from(matches!(event, Event::Signal));
        Ok(epoll::add(epoll, fd, EventData::new_u64(data), flags)?)
    }
}

/// A new connection, and whether it could be set up. If not, it is only stopped and closed.
pub(super) type Opened = (Box<dyn Transport>, io::Result<()>);

/// One connection. Its failures go to the server.
pub(super) trait Transport {
    /// Does or starts some of what the connection wants, moving about `most` bytes at most.
    fn step(&mut self, wants: Wants, most: usize, context: &mut Context<'_>) -> Step;

    /// Its turn is over, though it has more to do.
    fn pause(&mut self, context: &mut Context<'_>);

    /// A turn follows.
    fn handle_event(&mut self, event: Event, context: &mut Context<'_>);

    /// Ends its I/O. True once nothing of it can touch the arena, and it is called until then.
    fn stop(&mut self) -> bool;

    /// After it has stopped: gives the host the node's reason, if that can be done, and lets go.
    fn close(self: Box<Self>, closed: Closed, closing: &mut GracefulClose, epoll: BorrowedFd<'_>);
}
