//! A connection over TLS, whose bytes the shard's thread encrypts and decrypts itself.

use std::io::{self, ErrorKind, IoSlice};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};

use kvdock_core::Memory;
use kvdock_core::stream::{Closed, Flow, Segment, Wants};
use rustix::event::epoll::{self, EventFlags};

use super::graceful_close::GracefulClose;
use super::peer::Peer;
use super::transport::{Context, Event, Opened, Step, Transport, Watch};

/// rustls takes no more in one write.
const ENOUGH_BYTES: usize = 64 << 10;

pub(super) struct Tls {
    peer: Peer,
    /// They take turns.
    flows: [Flow; 2],
    /// By flow. One that would block is not tried again in this turn.
    is_blocked: [bool; 2],
}

impl Tls {
    pub fn open(peer: Peer, watch: impl Watch) -> Opened {
        let edges = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        let watched = watch(peer.socket.as_fd(), Event::Socket, edges);
        (Box::new(Self { peer, flows: [Flow::In, Flow::Out], is_blocked: [false; 2] }), watched)
    }
}

impl Transport for Tls {
    fn step(&mut self, wants: Wants, most: usize, context: &mut Context<'_>) -> io::Result<Step> {
        self.flows.reverse();
        for flow in self.flows {
            if !wants.has(flow) || self.is_blocked[flow as usize] {
                continue;
            }
            let moved = match flow {
                Flow::In => read(&mut self.peer, most, context),
                Flow::Out => write(&mut self.peer, context),
            };
            if !moved.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                context.report(flow, &moved);
                return Ok(Step::Moved(moved.unwrap_or(0)));
            }
            self.is_blocked[flow as usize] = true;
        }
        let was_write_blocked = self.is_blocked[Flow::Out as usize];
        self.is_blocked = [false; 2];
        // If the socket has found room since that write, no later edge may say so.
        let has_room = self.peer.flush().is_ok() && was_write_blocked;
        Ok(if has_room { Step::Yielded } else { Step::Waiting(0) })
    }

    fn pause(&mut self, _: &mut Context<'_>) {
        self.is_blocked = [false; 2];
        // The next read or write finds what is wrong, if this fails.
        let _ = self.peer.flush();
    }

    fn stop(&mut self, _: &mut Context<'_>) -> io::Result<bool> {
        let _ = self.peer.flush();
        Ok(true)
    }

    fn close(self: Box<Self>, closed: Closed, closing: &mut GracefulClose, epoll: BorrowedFd<'_>) {
        let _ = epoll::delete(epoll, &self.peer.socket);
        closing.part(self.peer, closed);
    }
}

fn read(peer: &mut Peer, most: usize, context: &mut Context<'_>) -> io::Result<usize> {
    let Context { id, server, arena, .. } = context;
    let mut moved = Ok(0);
    let _ = server.segments(*id, Flow::In, |segment| {
        moved = match segment {
            Segment::Frame(frame) => peer.read(frame),
            Segment::Arena(range) => {
                let end = range.end.min(range.start + most as u64);
                peer.read(arena.bytes_mut(range.start..end))
            }
            Segment::Discard(length) => peer.read(&mut [0; 16 << 10][..length.min(16 << 10)]),
        };
        ControlFlow::Break(())
    });
    moved
}

fn write(peer: &mut Peer, context: &mut Context<'_>) -> io::Result<usize> {
    let Context { id, server, arena, .. } = context;
    let (mut pieces, mut bytes) = (Vec::new(), 0);
    let _ = server.segments(*id, Flow::Out, |segment| {
        let piece: &[u8] = match segment {
            Segment::Frame(frame) => frame,
            Segment::Arena(range) => arena.bytes(range),
            Segment::Discard(_) => &[],
        };
        pieces.push(IoSlice::new(piece));
        bytes += piece.len();
        if bytes < ENOUGH_BYTES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    peer.tls.as_mut().map_or(Ok(0), |session| session.write(peer.socket.as_fd(), &pieces))
}
