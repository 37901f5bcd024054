//! A connection over TLS, whose bytes the shard's thread encrypts and decrypts itself.

use std::io::{self, ErrorKind, IoSlice};
use std::ops::ControlFlow;
use std::os::fd::AsFd;

use kvdock_core::stream::{Flow, Segment, StreamServer};
use kvdock_core::{LinkId, Memory};

use super::connection::Turn;
use crate::net::peer::Peer;
use crate::shard::arena::Arena;
use crate::shard::latency::Latencies;
use crate::shard::turns::LEAST_BYTES;

/// rustls takes no more in one write.
const ENOUGH_BYTES: usize = 64 << 10;

/// Goes on until it has moved about `left` bytes, which it counts down. It is called again at each
/// change of the socket.
pub(super) fn take_turn(
    peer: &mut Peer,
    (id, left): (LinkId, &mut usize),
    server: &mut StreamServer,
    arena: &mut Arena,
    latencies: &mut Latencies,
) -> Turn {
    // The next read or write finds what is wrong, if this fails.
    let _ = peer.flush();
    let mut flows = [Flow::In, Flow::Out].into_iter().cycle();
    // A flow that would block is not tried again in this turn.
    let mut is_blocked = [false; 2];
    while *left > 0 {
        let wants = server.wants(id);
        if wants.close {
            return Turn::Stopped;
        }
        let is_ready = |&flow: &Flow| wants.has(flow) && !is_blocked[flow as usize];
        let Some(flow) = flows.by_ref().take(2).find(is_ready) else { return Turn::Waiting };
        let moved = match flow {
            Flow::In => read(peer, (id, *left), server, arena),
            Flow::Out => write(peer, id, server, arena),
        };
        match moved {
            Ok(bytes @ 1..) => {
                server.handle_progress(id, flow, bytes, arena);
                *left = left.saturating_sub(bytes.max(LEAST_BYTES));
            }
            Ok(0) if flow == Flow::In => server.handle_input_end(id, arena),
            Err(error) if error.kind() == ErrorKind::WouldBlock => is_blocked[flow as usize] = true,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            _ => server.handle_hang_up(id),
        }
        latencies.observe(server);
    }
    Turn::Unfinished
}

fn read(
    peer: &mut Peer,
    (id, most): (LinkId, usize),
    server: &mut StreamServer,
    arena: &mut Arena,
) -> io::Result<usize> {
    let mut moved = Ok(0);
    let _ = server.segments(id, Flow::In, |segment| {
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

fn write(
    peer: &mut Peer,
    id: LinkId,
    server: &mut StreamServer,
    arena: &Arena,
) -> io::Result<usize> {
    let (mut pieces, mut bytes) = (Vec::new(), 0);
    let _ = server.segments(id, Flow::Out, |segment| {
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
