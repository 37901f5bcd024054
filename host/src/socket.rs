//! The descriptors that a driver waits on.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use kvdock_links::{Wants, tls};
use kvdock_proto::{Item, Link};
use rustix::event::{EventfdFlags, PollFlags, eventfd};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use crate::direct::Direct;
use crate::router::{Call, Piece, Stream};

/// A connection that never blocks.
#[derive(Debug)]
pub(crate) enum Socket {
    Plain(OwnedFd),
    Tls(OwnedFd, Box<tls::Session>),
    Direct(Box<Direct>),
}

impl Socket {
    /// Called before a wait. True if it has news already, which no descriptor may show.
    pub fn arm(&mut self, wants_write: bool) -> bool {
        let wants = Wants { read: true, write: wants_write };
        match self {
            Self::Plain(_) => false,
            Self::Tls(_, session) => session.has_input(),
            Self::Direct(direct) => direct.end().arm(wants) || direct.control_socket.is_cut(),
        }
    }

    pub fn watched(&self, wants_write: bool) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let (writing, signal) = match self {
            Self::Plain(_) | Self::Tls(..) if wants_write => (PollFlags::OUT, None),
            Self::Tls(_, session) if session.has_output() => (PollFlags::OUT, None),
            Self::Plain(_) | Self::Tls(..) => (PollFlags::empty(), None),
            Self::Direct(direct) => (PollFlags::empty(), direct.signal()),
        };
        let signal = signal.map(|signal| (signal, PollFlags::IN));
        std::iter::once((self.as_fd(), PollFlags::IN | writing)).chain(signal)
    }

    /// Takes what a wait found for each descriptor that it watched. Tells whether to try a read
    /// and a write.
    pub fn take_news(&mut self, found: &mut impl Iterator<Item = PollFlags>) -> (bool, bool) {
        let first = found.next().unwrap_or(PollFlags::empty());
        let (is_readable, is_writable) =
            (!first.difference(PollFlags::OUT).is_empty(), first.contains(PollFlags::OUT));
        let direct = match self {
            Self::Plain(_) => return (is_readable, is_writable),
            Self::Tls(socket, session) => {
                // A read finds what is wrong, if this fails.
                let has_room = is_writable && session.flush((*socket).as_fd()).is_ok();
                return (is_readable || session.has_input(), has_room);
            }
            Self::Direct(direct) => direct,
        };
        if !first.is_empty() {
            direct.control_socket.listen();
        }
        if direct.signal().is_some() && found.next().is_some_and(|signal| !signal.is_empty()) {
            direct.end().acknowledge();
        }
        // Trying costs no system call.
        (true, true)
    }
}

impl Stream for Socket {
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => Ok(rustix::io::readv(socket, into)?),
            Self::Tls(socket, session) => session.read((*socket).as_fd(), into),
            Self::Direct(direct) => direct.read(&mut into[0]),
        }
    }

    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        match self {
            // The program that the shim is part of may not ignore SIGPIPE.
            Self::Plain(socket) => {
                Ok(sendmsg(socket, from, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
            }
            Self::Tls(socket, session) => session.write((*socket).as_fd(), from),
            Self::Direct(direct) => direct.end().write(&from[0]),
        }
    }

    fn link(&self) -> Link {
        if let Self::Direct(direct) = self { direct.offer.link } else { Link::Tcp }
    }

    fn map<P: Piece>(
        &mut self,
        call: &mut Call<P>,
        blocks: &VecDeque<usize>,
        out: &mut Vec<u8>,
    ) -> io::Result<()> {
        let Self::Direct(direct) = self else { return Err(ErrorKind::Unsupported.into()) };
        direct.map(call, blocks, out)
    }

    fn unmap<P: Piece>(
        &mut self,
        call: &mut Call<P>,
        blocks: &VecDeque<usize>,
        items: &[Item],
    ) -> Vec<bool> {
        let Self::Direct(direct) = self else { return vec![false; items.len()] };
        direct.unmap(call, blocks, items)
    }

    fn handle_link_failure(&self, why: &str) {
        if let Self::Direct(direct) = self {
            direct.back_off(why);
        }
    }

    fn has_room(&self) -> bool {
        !matches!(self, Self::Direct(direct) if !direct.has_room())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Plain(socket) | Self::Tls(socket, _) => socket.as_fd(),
            Self::Direct(direct) => direct.control_socket.as_fd(),
        }
    }
}

/// A descriptor that is readable from when it is rung until it is cleared.
#[derive(Debug)]
pub(crate) struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
