//! Plain TCP: the kernel moves a connection's bytes, through io_uring or epoll.

#![allow(unsafe_code)]

pub(super) mod driver;
mod epoll;
mod transfer;
mod uring;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::Context as _;
use kvdock_core::LinkId;
use kvdock_core::stream::{Closed, Flow, Segment, Wants};
use rustix::net::{Shutdown, shutdown};

use self::driver::{Bells, SocketDriver};
use self::epoll::Epoll;
use self::transfer::Transfer;
use self::uring::Uring;
use super::graceful_close::GracefulClose;
use super::peer::Peer;
use super::transport::{Context, Event, LEAST_BYTES, Opened, Step, Transport};
use crate::common::arena::SINK_LEN;
use crate::common::doorbell::Doorbell;
use crate::config::Io;

pub(super) struct Tcp {
    peer: Peer,
    sink_start: u64,
    /// By flow.
    transfers: [Box<Transfer>; 2],
    is_in_flight: [bool; 2],
    is_stopping: bool,
}

impl Tcp {
    pub fn open(id: LinkId, peer: Peer, sink_start: u64, driver: &mut dyn SocketDriver) -> Opened {
        let added = driver.add(id, peer.socket.as_fd());
        let transfers =
            [Flow::In, Flow::Out].map(|flow| Transfer::new(peer.socket.as_raw_fd(), flow));
        let (is_in_flight, is_stopping) = Default::default();
        (Box::new(Self { peer, sink_start, transfers, is_in_flight, is_stopping }), added)
    }
}

impl Transport for Tcp {
    fn step(&mut self, wants: Wants, most: usize, context: &mut Context<'_>) -> io::Result<Step> {
        let (Context { id, server, arena, driver, .. }, mut submitted) = (context, 0);
        for flow in [Flow::Out, Flow::In] {
            if !wants.has(flow) || self.is_in_flight[flow as usize] {
                continue;
            }
            let transfer = &mut self.transfers[flow as usize];
            transfer.reset(most.max(LEAST_BYTES));
            let _ = server.segments(*id, flow, |segment| match segment {
                Segment::Frame(frame) => transfer.push(frame),
                Segment::Arena(range) => transfer.push(arena.raw(range)),
                Segment::Discard(length) => sink_ranges(self.sink_start, length as u64)
                    .try_for_each(|range| transfer.push(arena.raw(range))),
            });
            submitted += transfer.bytes.max(LEAST_BYTES);
            self.is_in_flight[flow as usize] = true;
            // SAFETY: nothing was in flight that way. The server leaves a connection's segments
            // alone until it hears of progress or a close, and both wait for the completion, as does
            // dropping this. Only the kernel touches the sink. The arena outlives the last connection.
            unsafe { driver.start(*id, transfer) }?;
        }
        Ok(Step::Waiting(submitted))
    }

    fn handle_event(&mut self, event: Event, context: &mut Context<'_>) {
        if let Event::Completed(flow, moved) = event {
            self.is_in_flight[flow as usize] = false;
            context.report(flow, &moved);
        }
    }

    fn stop(&mut self, context: &mut Context<'_>) -> io::Result<bool> {
        let is_idle = self.is_in_flight == [false; 2];
        if !is_idle && !std::mem::replace(&mut self.is_stopping, true) {
            if self.is_in_flight[Flow::Out as usize] {
                // A failure means that the connection is dead, which ends its transfers too.
                let _ = shutdown(&self.peer.socket, Shutdown::Both);
            } else {
                context.driver.cancel_read(context.id)?;
            }
        }
        Ok(is_idle)
    }

    fn close(self: Box<Self>, closed: Closed, closing: &mut GracefulClose, _: BorrowedFd<'_>) {
        closing.part(self.peer, closed);
    }
}

/// With the reason, if it has fallen back to epoll.
pub(super) fn open_driver(
    io: Io,
    bells: Bells,
    max_links: usize,
) -> anyhow::Result<(Box<dyn SocketDriver>, Option<io::Error>)> {
    match (io != Io::Epoll).then(|| Uring::new(bells.clone(), max_links)).transpose() {
        Ok(Some(uring)) => Ok((Box::new(uring), None)),
        Err(error) if io == Io::IoUring => {
            Err(error).context("io_uring is not usable here; pass --io auto")
        }
        other => Ok((Box::new(Epoll::new(bells, max_links)?), other.err())),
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
