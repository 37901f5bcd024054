//! A shard's TCP connections, and the wait that its whole thread shares.

#![allow(unsafe_code)]

mod driver;
mod epoll;
mod transfer;
mod uring;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::Context;
use kvdock_core::stream::{Segment, StreamServer, Want};
use kvdock_core::{LinkId, LinkMode};
use kvdock_proto::handshake::Authenticated;
use rustix::net::{Shutdown, shutdown};

pub(crate) use self::driver::Bells;
use self::driver::{Completion, Driver};
use self::epoll::Epoll;
use self::transfer::{Direction, Transfer};
use self::uring::Uring;
use crate::arena::Arena;
use crate::audit::Reporter;
use crate::config::Io;
use crate::doorbell::Doorbell;
use crate::latency::Latencies;
use crate::lingering::Lingering;
use crate::peer::Peer;

/// Bytes of the arena that refused payloads are read into.
pub(crate) const SINK_LEN: u64 = 64 << 10;

struct Link {
    peer: Peer,
    transfer: Box<Transfer>,
    is_in_flight: bool,
}

/// The arena that its methods are given is always the same, and outlives its last connection.
pub(crate) struct Sockets {
    driver: Box<dyn Driver>,
    pub has_uring: bool,
    /// Why it fell back to epoll, if it did.
    pub no_uring: Option<io::Error>,
    sink_start: u64,
    links: Vec<Option<Link>>,
    pub lingering: Lingering,
    pub latencies: Latencies,
    completions: Vec<Completion>,
    reporter: Reporter,
}

impl Sockets {
    pub fn new(
        io: Io,
        bells: Bells,
        max_links: usize,
        sink_start: u64,
        reporter: Reporter,
    ) -> anyhow::Result<Self> {
        let uring = (io != Io::Epoll).then(|| Uring::new(bells.clone(), max_links)).transpose();
        let has_uring = matches!(uring, Ok(Some(_)));
        let (driver, no_uring): (Box<dyn Driver>, _) = match uring {
            Ok(Some(uring)) => (Box::new(uring), None),
            Err(error) if io == Io::IoUring => {
                return Err(error).context("io_uring is not usable here; pass --io auto");
            }
            other => (Box::new(Epoll::new(bells, max_links)?), other.err()),
        };
        Ok(Self {
            driver,
            has_uring,
            no_uring,
            sink_start,
            links: std::iter::repeat_with(|| None).take(max_links).collect(),
            lingering: Lingering::default(),
            latencies: Latencies::new(max_links),
            completions: Vec::with_capacity(max_links),
            reporter,
        })
    }

    /// Waits for a transfer, a bell or `timeout`. True if the other links have news.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<bool> {
        self.driver.wait(timeout, &mut self.completions)
    }

    /// Takes in the transfers that have ended.
    pub fn complete(&mut self, server: &mut StreamServer, arena: &Arena) -> io::Result<()> {
        let mut completions = std::mem::take(&mut self.completions);
        for Completion { link: id, result } in completions.drain(..) {
            let Some(link) = &mut self.links[id.0] else { continue };
            link.is_in_flight = false;
            match result {
                Ok(bytes @ 1..) => server.handle_progress(id, bytes, arena),
                Err(error)
                    if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                _ => server.handle_hang_up(id),
            }
            self.advance(id, server, arena)?;
        }
        self.completions = completions;
        Ok(())
    }

    pub fn admit(
        &mut self,
        mut peer: Peer,
        host: Authenticated,
        server: &mut StreamServer,
        arena: &Arena,
    ) -> io::Result<()> {
        let id = match server.admit(host, LinkMode::Streamed) {
            Ok(id) => id,
            Err(refusal) => {
                peer.tell(&refusal);
                self.reporter.log_end(&peer.caller, Some(&refusal));
                return Ok(());
            }
        };
        tracing::debug!("{} connected", peer.caller);
        if let Err(error) = self.driver.add(id, peer.socket.as_fd()) {
            self.reporter.warnings.warn(format_args!("cannot watch {}: {error}", peer.caller));
            server.handle_hang_up(id);
        }
        let transfer = Transfer::new(peer.socket.as_raw_fd());
        self.links[id.0] = Some(Link { peer, transfer, is_in_flight: false });
        self.advance(id, server, arena)
    }

    /// Does what the connection wants next, if it is one of these.
    pub fn advance(
        &mut self,
        id: LinkId,
        server: &mut StreamServer,
        arena: &Arena,
    ) -> io::Result<()> {
        let Some(link) = &mut self.links[id.0] else { return Ok(()) };
        self.latencies.observe(id, server);
        let direction = match server.want(id) {
            Want::Read => Direction::Read,
            Want::Write => Direction::Write,
            Want::Wait | Want::Copy => return Ok(()),
            Want::Close => {
                self.close(id, server);
                return Ok(());
            }
        };
        assert!(!link.is_in_flight);
        let (transfer, sink) = (&mut link.transfer, self.sink_start);
        transfer.reset(direction);
        let _ = server.segments(id, |segment| match segment {
            Segment::Frame(frame) => transfer.push(frame),
            Segment::Arena(range) => transfer.push(arena.raw(range)),
            Segment::Discard(length) => sink_ranges(sink, length as u64)
                .try_for_each(|range| transfer.push(arena.raw(range))),
        });
        link.is_in_flight = true;
        // SAFETY: nothing was in flight. The server leaves a connection's segments alone until it
        // hears of progress or a close, and both wait for the completion, as does dropping the
        // link. Only the kernel touches the sink. The arena outlives the last link.
        unsafe { self.driver.start(id, transfer) }
    }

    fn close(&mut self, id: LinkId, server: &mut StreamServer) {
        if let Some(Link { peer, .. }) = self.links[id.0].take_if(|link| !link.is_in_flight) {
            let closed = server.close(id);
            self.latencies.finish(id);
            self.reporter.log_end(&peer.caller, closed.refusal.as_ref());
            self.lingering.part(peer, closed);
        } else if let Some(link) = &self.links[id.0] {
            // The transfer ends, and its completion leads back here. A failure means that the
            // connection is dead, which ends the transfer too.
            let how = match link.transfer.direction {
                Direction::Read => Shutdown::Read,
                Direction::Write => Shutdown::Both,
            };
            let _ = shutdown(&link.peer.socket, how);
        }
    }
}

fn sink_ranges(sink: u64, length: u64) -> impl Iterator<Item = Range<u64>> {
    (0..length.div_ceil(SINK_LEN)).map(move |n| sink..sink + SINK_LEN.min(length - n * SINK_LEN))
}

/// Whether this process may use io_uring for sockets.
pub(crate) fn probe_uring() -> io::Result<()> {
    let doorbell = Doorbell::new()?;
    let other_links = doorbell.as_fd().try_clone_to_owned()?.into();
    Uring::new(Bells { doorbell, other_links }, 1).map(drop)
}
