//! A connection over TCP, plain or with TLS, whose socket never blocks. The kernel holds none of
//! the arena between two system calls.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};

use kvdock_core::Memory;
use kvdock_core::stream::{Closed, Flow, Segment, Wants};
use rustix::event::epoll::{self, EventFlags};

use super::graceful_close::GracefulClose;
use super::peer::Peer;
use super::transport::{Context, Event, LEAST_BYTES, Opened, Step, Transport, Watch};
use crate::common::arena::SINK_LEN;

/// In one system call.
const MOST_PIECES: usize = 64;

pub(super) struct Socket {
    peer: Peer,
    sink_start: u64,
    /// They take turns.
    flows: [Flow; 2],
    /// By flow. One that would block is not tried again before the next event.
    is_blocked: [bool; 2],
}

impl Socket {
    pub fn open(peer: Peer, sink_start: u64, watch: impl Watch) -> Opened {
        let edges = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        let watched = watch(peer.socket.as_fd(), Event::Socket, edges);
        let (flows, is_blocked) = ([Flow::In, Flow::Out], [false; 2]);
        (Box::new(Self { peer, sink_start, flows, is_blocked }), watched)
    }

    fn read(&mut self, mut room: usize, context: &mut Context<'_>) -> io::Result<usize> {
        let Context { id, server, arena, .. } = context;
        let mut pieces: [_; MOST_PIECES] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
        let (mut count, mut sink) = (0, 0..0);
        let _ = server.segments(*id, Flow::In, |segment| {
            let piece = match segment {
                Segment::Frame(frame) => frame,
                // SAFETY: these are extents of blocks that this connection is storing. They do not
                // overlap, and nothing else touches them before the server hears of the progress.
                Segment::Arena(range) => unsafe { &mut *arena.raw(range) },
                Segment::Discard(length) => {
                    sink = self.sink_start..self.sink_start + SINK_LEN.min(length as u64);
                    // SAFETY: only this thread uses the sink, and it ends the list.
                    unsafe { &mut *arena.raw(sink.clone()) }
                }
            };
            let length = piece.len().min(room);
            pieces[count] = IoSliceMut::new(&mut piece[..length]);
            (count, room) = (count + 1, room - length);
            go_on_if(count < MOST_PIECES && room > 0 && sink.is_empty())
        });
        let read = self.peer.read_vectored(&mut pieces[..count]);
        // No scrub comes there.
        arena.bytes_mut(sink).fill(0);
        read
    }

    fn write(&mut self, mut room: usize, context: &mut Context<'_>) -> io::Result<usize> {
        let Context { id, server, arena, .. } = context;
        let (mut pieces, mut count) = ([IoSlice::new(&[]); MOST_PIECES], 0);
        let _ = server.segments(*id, Flow::Out, |segment| {
            let piece: &[u8] = match segment {
                Segment::Frame(frame) => frame,
                Segment::Arena(range) => {
                    let piece = arena.bytes(range);
                    let length = piece.len().min(room);
                    room -= length;
                    &piece[..length]
                }
                Segment::Discard(_) => &[],
            };
            pieces[count] = IoSlice::new(piece);
            count += 1;
            go_on_if(count < MOST_PIECES && room > 0)
        });
        self.peer.write_vectored(&pieces[..count])
    }

    /// Sends what TLS has kept back. True if that lets a write go on, which no event may tell.
    fn flush(&mut self) -> bool {
        // The next read or write finds what is wrong, if this fails.
        let has_room = self.peer.tls.is_some() && self.peer.flush().is_ok();
        has_room && std::mem::take(&mut self.is_blocked[Flow::Out as usize])
    }
}

impl Transport for Socket {
    fn step(&mut self, wants: Wants, most: usize, context: &mut Context<'_>) -> Step {
        self.flows.reverse();
        for flow in self.flows {
            if !wants.has(flow) || self.is_blocked[flow as usize] {
                continue;
            }
            let moved = match flow {
                Flow::In => self.read(most.max(LEAST_BYTES), context),
                Flow::Out => self.write(most.max(LEAST_BYTES), context),
            };
            let Context { id, server, arena, .. } = context;
            match moved.as_ref().map_err(io::Error::kind) {
                Ok(&bytes @ 1..) => server.handle_progress(*id, flow, bytes, *arena),
                Ok(0) if flow == Flow::In => server.handle_input_end(*id, *arena),
                Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => {
                    self.is_blocked[flow as usize] = true;
                    continue;
                }
                _ => server.handle_hang_up(*id),
            }
            return Step::Moved(moved.unwrap_or(0));
        }
        if self.flush() { Step::Yielded } else { Step::Waiting }
    }

    fn pause(&mut self, _: &mut Context<'_>) {
        self.flush();
    }

    fn handle_event(&mut self, _: Event, _: &mut Context<'_>) {
        self.is_blocked = [false; 2];
    }

    fn stop(&mut self) -> bool {
        self.flush();
        true
    }

    fn close(self: Box<Self>, closed: Closed, closing: &mut GracefulClose, epoll: BorrowedFd<'_>) {
        let _ = epoll::delete(epoll, &self.peer.socket);
        closing.part(self.peer, closed);
    }
}

fn go_on_if(has_room: bool) -> ControlFlow<()> {
    if has_room { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}
