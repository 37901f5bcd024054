//! Does what the core wants of one connection, through whichever link it has.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::sync::Arc;

use kvdock_core::LinkId;
use kvdock_core::stream::{DirectEnd, DmaSegment, StreamServer};
use kvdock_links::{ControlSocket, Direction, NodeEnd, Task, Wants};
use kvdock_proto::Registration;

use crate::net::peer::Caller;
use crate::shard::arena::Arena;
use crate::shard::latency::Latencies;
use crate::shard::turns::LEAST_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Unfinished,
    /// For its host, its device or a slower tier.
    Waiting,
    Stopping,
    /// Nothing of it can touch the arena.
    Stopped,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub end: Box<dyn NodeEnd>,
    pub control_socket: Arc<ControlSocket>,
    pub caller: Caller,
}

impl Connection {
    /// Goes on until it has moved about `left` bytes, which it counts down.
    pub fn take_turn(
        &mut self,
        (id, left): (LinkId, &mut usize),
        server: &mut StreamServer,
        arena: &Arena,
        latencies: &mut Latencies,
    ) -> Turn {
        while *left > 0 {
            let wants = server.wants(id);
            if wants.close && self.end.stop() {
                return Turn::Stopped;
            } else if wants.close {
                // An end that has failed always has news, so this cannot decide when to ask again.
                self.end.arm(Wants::default());
                return Turn::Stopping;
            }
            // Its frames may still end in a goodbye, but its memory is no longer to be used.
            let step = match wants.copy && self.control_socket.is_cut() {
                true => Err(ErrorKind::ConnectionAborted.into()),
                false => server.step_direct(
                    id,
                    &mut OverArena { end: &mut *self.end, arena, most: *left },
                    arena,
                ),
            };
            latencies.observe(server);
            match step {
                Ok(bytes) => *left = left.saturating_sub(bytes.max(LEAST_BYTES)),
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && !self.control_socket.is_cut() =>
                {
                    let has_news = self.end.arm(Wants { read: wants.read, write: wants.write });
                    return if has_news { Turn::Unfinished } else { Turn::Waiting };
                }
                Err(error)
                    if error.kind() == ErrorKind::ConnectionAborted || self.has_host_left() =>
                {
                    server.handle_hang_up(id);
                }
                Err(error) => server.handle_link_failure(id, error.to_string()),
            }
        }
        // A device must not stand idle until the next turn.
        if server.wants(id).copy
            && let Err(error) = self.end.settle()
        {
            server.handle_link_failure(id, error.to_string());
        }
        Turn::Unfinished
    }

    fn has_host_left(&self) -> bool {
        self.control_socket.listen();
        self.control_socket.is_cut()
    }
}

/// A link's end, with the arena that the core's stretches lie in.
struct OverArena<'a> {
    end: &'a mut dyn NodeEnd,
    arena: &'a Arena,
    /// The longest copy.
    most: usize,
}

impl DirectEnd for OverArena<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.end.read(into)
    }

    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        self.end.write(from)
    }

    fn register(&mut self, region: &Registration) -> io::Result<()> {
        self.end.register(region)
    }

    fn copy(
        &mut self,
        DmaSegment { is_to_host, arena, slot, offset }: DmaSegment,
    ) -> io::Result<usize> {
        let direction = if is_to_host { Direction::ToHost } else { Direction::FromHost };
        let range = arena.start..arena.end.min(arena.start + self.most.max(LEAST_BYTES) as u64);
        let task = Task { direction, arena: self.arena.raw(range), slot, offset };
        // SAFETY: the core keeps a stretch pinned until it hears that the copy has settled, or
        // that the connection is closed, which waits for the end to stop.
        let start = |end: &mut dyn NodeEnd| unsafe { end.copy(task) };
        let mut taken = start(self.end)?;
        if taken == 0 {
            self.end.settle()?;
            taken = start(self.end)?;
        }
        if taken == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(taken) }
    }

    fn settle(&mut self) -> io::Result<bool> {
        self.end.settle()
    }
}
