//! Both ends of the links on which the node moves the bytes itself.
//!
//! Each link carries a byte stream of frames, and copies between a shard's arena and the
//! [`Region`]s that a host has shared. It is set up over a socket, the [`ControlSocket`], which stays
//! open so that each side learns of the other's end:
//!
//! 1. The host dials, which gives a [`HostEnd`] and details for the node.
//! 2. Once the host has proved its token, a [`NodePort`] accepts those, and answers with its own.
//! 3. The host [connects](HostEnd::connect) with that answer. The node may write before then.
//!
//! Nothing here waits.

#![allow(unsafe_code)]

mod absent;
mod control_socket;
#[cfg(feature = "doca")]
pub mod doca;
mod mapping;
#[cfg(feature = "rdma")]
pub mod rdma;
mod region;
pub mod shm;
pub mod tls;

use std::fmt::Debug;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvdock_proto::{Link, Registration};

#[cfg(not(feature = "doca"))]
pub use self::absent::doca;
#[cfg(not(feature = "rdma"))]
pub use self::absent::rdma;
pub use self::control_socket::ControlSocket;
pub use self::region::Region;

/// Why this build cannot use `link`, if it cannot.
pub fn absence(link: Link) -> Option<String> {
    let is_built = matches!(link, Link::Tcp | Link::Shm)
        || (link == Link::Rdma && cfg!(feature = "rdma"))
        || (link == Link::Doca && cfg!(feature = "doca"));
    (!is_built).then(|| {
        let feature = link.name();
        format!("this build has no {link} link; use tcp or shm, or build with --features {feature}")
    })
}

/// What a caller is about to wait for, besides the end of a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wants {
    pub read: bool,
    pub write: bool,
}

/// What both ends do. After an error other than `WouldBlock` the link is of no more use.
pub trait End: Debug {
    /// Takes some of the stream, or says `WouldBlock`.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize>;

    /// Adds some of `from` to the stream, or says `WouldBlock`.
    fn write(&mut self, from: &[u8]) -> io::Result<usize>;

    /// A descriptor to wait on besides the control socket. It is the same for the end's whole life.
    fn signal(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Called when the signal has been readable, so that it stops being so.
    fn acknowledge(&mut self) {}

    /// Called before a wait. True if there is news already, such as an error. Otherwise news makes
    /// the control socket or the signal readable, or [the port](NodePort::turn) tells of it.
    fn arm(&mut self, wants: Wants) -> bool;
}

/// Tells whether a node can no longer touch the regions of a link that has ended.
pub type Fence = Box<dyn Fn() -> bool + Send + Sync>;

pub trait HostEnd: End + Send {
    fn connect(&mut self, answer: &[u8]) -> io::Result<()>;

    /// Gives the key for a [`Registration`], which must be the next one in the stream.
    fn share(&mut self, region: &Region) -> io::Result<Vec<u8>>;

    /// Ends the link. `None` if that has stopped the node's copies for certain.
    fn revoke(self: Box<Self>) -> Option<Fence>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    FromHost,
    ToHost,
}

/// Bytes to copy. There is at least one.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub direction: Direction,
    pub arena: *mut [u8],
    pub slot: u16,
    pub offset: u64,
}

pub trait NodeEnd: End {
    /// Binds a slot, in place of what it had. No copy is in flight. The key comes from the host
    /// unchecked, and the length is what the host claims.
    fn register(&mut self, region: &Registration) -> io::Result<()>;

    /// Starts on the task, and gives how many of its first bytes it has taken: none while its
    /// queue is full.
    ///
    /// # Safety
    /// The task's memory lies within the port's arena. Nothing else writes to it, nor reads it if
    /// it is the destination, until [`Self::settle`] or [`Self::stop`] has returned true.
    unsafe fn copy(&mut self, task: Task) -> io::Result<usize>;

    /// Submits what has been taken, and collects what has ended. True if every copy has, and
    /// succeeded. After an error some may still be in flight.
    fn settle(&mut self) -> io::Result<bool>;

    /// Ends the link, giving what has been written a moment to arrive. True once nothing can touch
    /// the arena, and only then may the end be dropped. It is called until then, at each signal and
    /// at least every 100 ms.
    fn stop(&mut self) -> bool;
}

/// A new end, and the answer for its host.
pub type Accepted = (Box<dyn NodeEnd>, Vec<u8>);

/// An end that is being set up. It touches no byte of the arena, and may be dropped at any time.
pub trait Accepting: Debug {
    /// It gives something once. Until it can, [the port](NodePort::turn) will name the end.
    fn poll(&mut self) -> Option<io::Result<Accepted>>;
}

impl Accepting for Option<Accepted> {
    fn poll(&mut self) -> Option<io::Result<Accepted>> {
        self.take().map(Ok)
    }
}

/// One shard's side of one kind of link. It outlives its ends.
pub trait NodePort: Debug {
    /// `id` is the caller's name for the end.
    fn accept(
        &mut self,
        id: usize,
        control_socket: &Arc<ControlSocket>,
        details: &[u8],
    ) -> io::Result<Box<dyn Accepting>>;

    /// A descriptor to wait on, if its ends share one. It is the same for the port's whole life.
    fn signal(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Called last before each wait: names the ends that have news. If it names none, news makes
    /// the signal readable.
    fn turn(&mut self, _wake: &mut dyn FnMut(usize)) {}
}

fn invalid(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// No lock here guards anything that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
