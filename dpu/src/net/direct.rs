//! A connection on which the node copies the payloads: shared memory, RDMA or DOCA.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use kvdock_core::LinkId;
use kvdock_core::stream::{self, Closed, DirectEnd, DmaSegment};
use kvdock_links::{Accepted, Accepting, ControlSocket, Direction, NodeEnd, Task, Wants};
use kvdock_proto::{Endpoint, Link, Message, Registration};
use rustix::event::epoll::{self, EventFlags};

use super::graceful_close::GracefulClose;
use super::hardware::Ports;
use super::peer::{Peer, frame};
use super::transport::{Context, Event, LEAST_BYTES, Opened, Step, Transport, Watch, watcher};
use crate::common::arena::Arena;

pub(super) struct DirectTransport {
    link: Link,
    accepting: Option<Box<dyn Accepting>>,
    /// `None` until it has been set up, and once it has stopped.
    end: Option<Box<dyn NodeEnd>>,
    control_socket: Arc<ControlSocket>,
}

impl DirectTransport {
    pub fn open(
        id: LinkId,
        peer: Peer,
        attach: &Endpoint,
        ports: &mut Ports,
        watch: impl Watch,
    ) -> Opened {
        let mut direct = Self {
            link: attach.link,
            accepting: None,
            end: None,
            control_socket: Arc::new(ControlSocket::new(peer.socket)),
        };
        let attached = direct.attach(id, attach, ports, watch);
        (Box::new(direct), attached)
    }

    fn attach(
        &mut self,
        id: LinkId,
        attach: &Endpoint,
        ports: &mut Ports,
        watch: impl Watch,
    ) -> io::Result<()> {
        let port = ports.iter_mut().find(|(link, _)| *link == attach.link);
        let (_, port) = port.ok_or_else(|| io::Error::other("the node does not offer it"))?;
        self.accepting = Some(port.accept(id.0, &self.control_socket, &attach.details)?);
        watch(self.control_socket.as_fd(), Event::Socket, EventFlags::IN)
    }

    /// Takes the end if it is ready by now.
    fn finish_attach(&mut self, context: &mut Context<'_>) -> Step {
        match self.accepting.as_mut().and_then(|accepting| accepting.poll()) {
            None if self.accepting.is_some() && self.control_socket.is_cut() => {
                context.server.handle_hang_up(context.id)
            }
            None => return Step::Waiting,
            Some(accepted) => {
                let watch = watcher(context.epoll, context.id);
                if let Err(error) = accepted.and_then(|accepted| self.answer(accepted, watch)) {
                    context.server.handle_link_failure(context.id, error.to_string());
                }
            }
        }
        self.accepting = None;
        Step::Moved(0)
    }

    fn answer(&mut self, (end, details): Accepted, watch: impl Watch) -> io::Result<()> {
        if let Some(signal) = self.end.insert(end).signal() {
            watch(signal, Event::Signal, EventFlags::IN)?;
        }
        let answer = frame(&Message::Attach(Endpoint { link: self.link, details }));
        let is_sent = self.control_socket.say(&answer);
        is_sent.then_some(()).ok_or_else(|| io::Error::other("the host has left"))
    }

    fn has_host_left(&self) -> bool {
        self.control_socket.listen();
        self.control_socket.is_cut()
    }
}

impl Transport for DirectTransport {
    fn step(&mut self, wants: stream::Wants, most: usize, context: &mut Context<'_>) -> Step {
        let Some(end) = self.end.as_deref_mut() else { return self.finish_attach(context) };
        let (id, arena) = (context.id, &*context.arena);
        // Its frames may still end in a goodbye, but its memory is no longer to be used.
        let step = match wants.copy && self.control_socket.is_cut() {
            true => Err(ErrorKind::ConnectionAborted.into()),
            false => context.server.step_direct(id, &mut OverArena { end, arena, most }, arena),
        };
        match step {
            Ok(bytes) => return Step::Moved(bytes),
            Err(error)
                if error.kind() == ErrorKind::WouldBlock && !self.control_socket.is_cut() =>
            {
                let has_news = end.arm(Wants { read: wants.read, write: wants.write });
                return if has_news { Step::Yielded } else { Step::Waiting };
            }
            Err(error) if error.kind() == ErrorKind::ConnectionAborted || self.has_host_left() => {
                context.server.handle_hang_up(id);
            }
            Err(error) => context.server.handle_link_failure(id, error.to_string()),
        }
        Step::Moved(0)
    }

    /// A device must not stand idle until the next turn.
    fn pause(&mut self, context: &mut Context<'_>) {
        if let Some(end) = self.end.as_mut().filter(|_| context.server.wants(context.id).copy)
            && let Err(error) = end.settle()
        {
            context.server.handle_link_failure(context.id, error.to_string());
        }
    }

    fn handle_event(&mut self, event: Event, context: &mut Context<'_>) {
        if let Event::Signal = event {
            self.end.iter_mut().for_each(|end| end.acknowledge());
        } else if !self.control_socket.listen() && self.control_socket.is_cut() {
            // It would stay readable.
            let _ = epoll::delete(context.epoll, &*self.control_socket);
        }
    }

    fn stop(&mut self) -> bool {
        self.end.take_if(|end| end.stop());
        // An end that has failed always has news, so this cannot decide when to ask again.
        self.end.iter_mut().for_each(|end| _ = end.arm(Wants::default()));
        self.end.is_none()
    }

    /// A host takes the end of its control socket as proof that no copy is in flight.
    fn close(self: Box<Self>, closed: Closed, _: &mut GracefulClose, _: BorrowedFd<'_>) {
        if let Some(refusal) = closed.refusal {
            self.control_socket.say(&frame(&Message::Refusal(refusal)));
        }
    }
}

/// A link's end, with the arena that the core's DMA segments lie in.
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
        // SAFETY: the core keeps a DMA segment pinned until it hears that the copy has settled, or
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
