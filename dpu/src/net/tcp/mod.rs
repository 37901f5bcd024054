//! A shard's TCP connections, and the wait that its whole thread shares.

#![allow(unsafe_code)]

mod driver;
mod epoll;
mod transfer;
mod uring;

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::Context;
use kvdock_core::stream::{Flow, Segment, StreamServer};
use kvdock_core::{LinkId, LinkMode};
use kvdock_proto::handshake::Authenticated;
use rustix::net::{Shutdown, shutdown};

pub(crate) use self::driver::Bells;
use self::driver::{Completion, Driver};
use self::epoll::Epoll;
use self::transfer::Transfer;
use self::uring::Uring;
use crate::config::Io;
use crate::control::audit::Reporter;
use crate::net::graceful_close::GracefulClose;
use crate::net::peer::Peer;
use crate::shard::doorbell::Doorbell;
use crate::shard::turns::{LEAST_BYTES, Links, Serving};

/// Bytes of the arena that refused payloads are read into.
pub(crate) const SINK_LEN: u64 = 64 << 10;

struct Link {
    peer: Peer,
    /// By flow.
    transfers: [Box<Transfer>; 2],
    is_in_flight: [bool; 2],
    is_stopping: bool,
}

/// The arena that its methods are given is always the same, and outlives its last connection.
pub(crate) struct Sockets {
    driver: Box<dyn Driver>,
    pub has_uring: bool,
    /// Why it fell back to epoll, if it did.
    pub no_uring: Option<io::Error>,
    sink_start: u64,
    links: Vec<Option<Link>>,
    pub closing: GracefulClose,
    /// Their tenants have used up this round.
    deferred: VecDeque<LinkId>,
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
            closing: GracefulClose::default(),
            deferred: VecDeque::with_capacity(max_links),
            completions: Vec::with_capacity(2 * max_links),
            reporter,
        })
    }

    /// Waits for a transfer, a bell or `timeout`. True if the other links have news.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<bool> {
        let timeout = if self.deferred.is_empty() { timeout } else { Duration::ZERO };
        self.driver.wait(timeout, &mut self.completions)
    }

    /// Begins a round: goes on with those that were deferred, and takes in the transfers that have
    /// ended.
    pub fn complete(&mut self, serving: &mut Serving<'_>) -> io::Result<()> {
        for _ in 0..self.deferred.len() {
            let Some(id) = self.deferred.pop_front() else { break };
            self.advance(id, serving)?;
        }
        let mut completions = std::mem::take(&mut self.completions);
        for Completion { link: id, flow, result } in completions.drain(..) {
            let Some(link) = &mut self.links[id.0] else { continue };
            link.is_in_flight[flow as usize] = false;
            let Serving { server, arena, latencies, .. } = serving;
            match result {
                Ok(bytes @ 1..) => server.handle_progress(id, flow, bytes, *arena),
                Ok(0) if flow == Flow::In => server.handle_input_end(id, *arena),
                Err(error)
                    if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                _ => server.handle_hang_up(id),
            }
            latencies.observe(server);
            self.advance(id, serving)?;
        }
        self.completions = completions;
        Ok(())
    }

    pub fn admit(
        &mut self,
        mut peer: Peer,
        host: Authenticated,
        serving: &mut Serving<'_>,
    ) -> io::Result<()> {
        let server = &mut *serving.server;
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
        let transfers =
            [Flow::In, Flow::Out].map(|flow| Transfer::new(peer.socket.as_raw_fd(), flow));
        self.links[id.0] =
            Some(Link { peer, transfers, is_in_flight: [false; 2], is_stopping: false });
        self.advance(id, serving)
    }

    /// Does what the connection wants next, if it is one of these.
    pub fn advance(&mut self, id: LinkId, serving: &mut Serving<'_>) -> io::Result<()> {
        let Some(link) = &mut self.links[id.0] else { return Ok(()) };
        let Serving { server, arena, turns, .. } = serving;
        let (wants, tenant, sink) = (server.wants(id), server.tenant(id), self.sink_start);
        if wants.close {
            return self.close(id, server);
        }
        for flow in [Flow::Out, Flow::In] {
            if !wants.has(flow) || link.is_in_flight[flow as usize] {
                continue;
            }
            let allowance = turns.allowance(tenant, Links::Sockets);
            if allowance == 0 {
                self.deferred.extend(Some(id).filter(|id| !self.deferred.contains(id)));
                break;
            }
            let transfer = &mut link.transfers[flow as usize];
            transfer.reset(allowance.max(LEAST_BYTES));
            let _ = server.segments(id, flow, |segment| match segment {
                Segment::Frame(frame) => transfer.push(frame),
                Segment::Arena(range) => transfer.push(arena.raw(range)),
                Segment::Discard(length) => sink_ranges(sink, length as u64)
                    .try_for_each(|range| transfer.push(arena.raw(range))),
            });
            turns.spend(tenant, Links::Sockets, transfer.bytes);
            link.is_in_flight[flow as usize] = true;
            // SAFETY: nothing was in flight that way. The server leaves a connection's segments
            // alone until it hears of progress or a close, and both wait for the completion, as does
            // dropping the link. Only the kernel touches the sink. The arena outlives the last link.
            unsafe { self.driver.start(id, transfer) }?;
        }
        Ok(())
    }

    fn close(&mut self, id: LinkId, server: &mut StreamServer) -> io::Result<()> {
        let is_idle = |link: &mut Link| link.is_in_flight == [false; 2];
        if let Some(Link { peer, .. }) = self.links[id.0].take_if(is_idle) {
            let closed = server.close(id);
            self.reporter.log_end(&peer.caller, closed.refusal.as_ref());
            self.closing.part(peer, closed);
        } else if let Some(link) = self.links[id.0].as_mut().filter(|link| !link.is_stopping) {
            // The transfers end, and their completions lead back here.
            link.is_stopping = true;
            if !link.is_in_flight[Flow::Out as usize] {
                return self.driver.cancel_read(id);
            }
            // A failure means that the connection is dead, which ends them too.
            let _ = shutdown(&link.peer.socket, Shutdown::Both);
        }
        Ok(())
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
