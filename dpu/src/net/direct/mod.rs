//! A shard's connections on the links where it moves the bytes itself. Shared memory, RDMA,
//! DOCA and TLS all come this way.

mod connection;
mod hardware;
mod secure;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_core::stream::{Closed, StreamServer};
use kvdock_core::{LinkId, LinkMode, Shard};
use kvdock_links::{ControlSocket, NodeEnd, NodePort};
use kvdock_proto::handshake::Authenticated;
use kvdock_proto::{Endpoint, Link, Message, Refusal, RefusalCode};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

use self::connection::{Connection, Turn};
pub(crate) use self::hardware::Hardware;
use crate::control::audit::Reporter;
use crate::net::graceful_close::GracefulClose;
use crate::net::peer::{Caller, Peer, frame};
use crate::shard::turns::{Links, Serving};

/// After so much the shard's other connections get a turn.
const BYTES_PER_TURN: usize = 1 << 20;
const EVENTS_PER_WAIT: usize = 256;
/// An event's data is twice its connection's id, and one more for its end's signal.
const PORT: u64 = u64::MAX;

pub(crate) type Ports = Vec<(Link, Box<dyn NodePort>)>;

#[derive(Debug)]
enum Attached {
    Direct(Connection),
    Secure(Peer),
}

/// The arena that its methods are given is the one that the ports were made for.
pub(crate) struct Directs {
    /// Dropped before their ports.
    connections: Vec<Option<Attached>>,
    ports: Ports,
    epoll: Arc<OwnedFd>,
    events: Vec<Event>,
    runnable: Runnable,
    /// Those that wait for their device to let go, and when they were last asked.
    stopping: (Vec<LinkId>, Instant),
    pub closing: GracefulClose,
    reporter: Reporter,
}

/// Connections that have something to do, each once.
#[derive(Debug)]
struct Runnable {
    order: VecDeque<LinkId>,
    is_in: Vec<bool>,
}

impl Runnable {
    fn push(&mut self, id: LinkId) {
        if self.is_in.get_mut(id.0).is_some_and(|is_in| !std::mem::replace(is_in, true)) {
            self.order.push_back(id);
        }
    }

    fn remove(&mut self, position: usize) {
        self.order.remove(position).inspect(|id| self.is_in[id.0] = false);
    }
}

impl Directs {
    pub fn new(ports: Ports, max_links: usize, reporter: Reporter) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        for signal in ports.iter().filter_map(|(_, port)| port.signal()) {
            epoll::add(&epoll, signal, EventData::new_u64(PORT), EventFlags::IN)?;
        }
        Ok(Self {
            connections: std::iter::repeat_with(|| None).take(max_links).collect(),
            ports,
            epoll,
            events: Vec::with_capacity(EVENTS_PER_WAIT),
            runnable: Runnable { order: VecDeque::new(), is_in: vec![false; max_links] },
            stopping: (Vec::new(), Instant::now()),
            closing: GracefulClose::default(),
            reporter,
        })
    }

    /// Readable while there is news to [collect](Self::collect).
    pub fn signal(&self) -> Arc<OwnedFd> {
        self.epoll.clone()
    }

    pub fn has(&self, id: LinkId) -> bool {
        self.connections[id.0].is_some()
    }

    pub fn wake(&mut self, id: LinkId) {
        self.runnable.push(id);
    }

    /// Called last before a wait, which must not sleep if this is true.
    pub fn is_busy(&mut self) -> bool {
        for (_, port) in &mut self.ports {
            port.turn(&mut |id| self.runnable.push(LinkId(id)));
        }
        !self.runnable.order.is_empty()
    }

    pub fn collect(&mut self, has_news: bool) -> io::Result<()> {
        let (stopping, asked) = &mut self.stopping;
        if !stopping.is_empty() && asked.elapsed() >= Duration::from_millis(Shard::TICK_MS / 2) {
            *asked = Instant::now();
            stopping.drain(..).for_each(|id| self.runnable.push(id));
        }
        if !has_news {
            return Ok(());
        }
        let now = Timespec::default();
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&now)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        for data in self.events.drain(..).map(|event| event.data.u64()) {
            let id = usize::try_from(data / 2).unwrap_or(usize::MAX);
            match self.connections.get_mut(id) {
                Some(Some(Attached::Direct(connection))) if data % 2 == 1 => {
                    connection.end.acknowledge()
                }
                Some(Some(Attached::Direct(Connection { control_socket, .. })))
                    if !control_socket.listen() && control_socket.is_cut() =>
                {
                    // It would stay readable.
                    let _ = epoll::delete(&self.epoll, &**control_socket);
                }
                Some(Some(_)) => {}
                _ => continue,
            }
            self.runnable.push(LinkId(id));
        }
        Ok(())
    }

    /// Gives each connection that has something to do one turn. Those whose tenant has used up this
    /// round stay at the front for the next.
    pub fn run(&mut self, Serving { server, arena, turns, latencies }: &mut Serving<'_>) {
        let mut passed_over = 0;
        for _ in 0..self.runnable.order.len() {
            let id = self.runnable.order[passed_over];
            let tenant = self.has(id).then(|| server.tenant(id));
            let allowance = tenant.map_or(usize::MAX, |own| turns.allowance(own, Links::Directs));
            if allowance == 0 {
                passed_over += 1;
                continue;
            }
            self.runnable.remove(passed_over);
            let granted = allowance.min(BYTES_PER_TURN);
            let mut left = granted;
            let turn = self.connections[id.0].as_mut().map(|attached| match attached {
                Attached::Direct(own) => own.take_turn((id, &mut left), server, arena, latencies),
                Attached::Secure(peer) => {
                    secure::take_turn(peer, (id, &mut left), server, arena, latencies)
                }
            });
            if let Some(tenant) = tenant.filter(|_| left < granted) {
                turns.spend(tenant, Links::Directs, granted - left);
            }
            match turn {
                Some(Turn::Unfinished) => self.runnable.push(id),
                Some(Turn::Stopping) if !self.stopping.0.contains(&id) => self.stopping.0.push(id),
                Some(Turn::Stopped) => self.close(id, server),
                _ => {}
            }
        }
    }

    pub fn admit_secure(&mut self, mut peer: Peer, host: Authenticated, server: &mut StreamServer) {
        let id = match server.admit(host, LinkMode::Streamed) {
            Ok(id) => id,
            Err(refusal) => {
                peer.tell(&refusal);
                return self.reporter.log_end(&peer.caller, Some(&refusal));
            }
        };
        tracing::debug!("{} connected over TLS", peer.caller);
        let edges = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        if let Err(error) =
            epoll::add(&self.epoll, &peer.socket, EventData::new_u64(2 * id.0 as u64), edges)
        {
            server.handle_link_failure(id, error.to_string());
        }
        self.connections[id.0] = Some(Attached::Secure(peer));
        self.runnable.push(id);
    }

    pub fn admit(
        &mut self,
        peer: Peer,
        host: Authenticated,
        attach: &Endpoint,
        server: &mut StreamServer,
    ) {
        let (caller, control_socket) = (peer.caller, Arc::new(ControlSocket::new(peer.socket)));
        let id = match server.admit(host, LinkMode::NodeInitiated) {
            Ok(id) => id,
            Err(refusal) => return self.part(&caller, &control_socket, Some(refusal)),
        };
        let (end, details) = match self.accept(id, &control_socket, attach) {
            Ok(accepted) => accepted,
            Err(error) => {
                server.handle_link_failure(id, error.to_string());
                return self.part(&caller, &control_socket, server.close(id).refusal);
            }
        };
        tracing::debug!("{caller} connected over {}", attach.link);
        let watch = |fd: BorrowedFd<'_>, which| {
            epoll::add(&self.epoll, fd, EventData::new_u64(2 * id.0 as u64 + which), EventFlags::IN)
        };
        let watched =
            watch(control_socket.as_fd(), 0).and(end.signal().map_or(Ok(()), |fd| watch(fd, 1)));
        if let Err(error) = watched {
            server.handle_link_failure(id, error.to_string());
        } else if !control_socket
            .say(&frame(&Message::Attach(Endpoint { link: attach.link, details })))
        {
            server.handle_hang_up(id);
        }
        self.connections[id.0] = Some(Attached::Direct(Connection { end, control_socket, caller }));
        self.runnable.push(id);
    }

    fn accept(
        &mut self,
        id: LinkId,
        control_socket: &Arc<ControlSocket>,
        attach: &Endpoint,
    ) -> io::Result<(Box<dyn NodeEnd>, Vec<u8>)> {
        let port = self.ports.iter_mut().find(|(link, _)| *link == attach.link);
        let (_, port) = port.ok_or_else(|| io::Error::other("the node does not offer it"))?;
        port.accept(id.0, control_socket, &attach.details)
    }

    fn close(&mut self, id: LinkId, server: &mut StreamServer) {
        match self.connections[id.0].take() {
            Some(Attached::Direct(Connection { end, control_socket, caller })) => {
                drop(end);
                let Closed { refusal, can_tell_host } = server.close(id);
                // After that one a host sends its unanswered writes again, as if none had happened.
                let is_safe = |own: &Refusal| can_tell_host || own.code != RefusalCode::EpochEnded;
                self.part(&caller, &control_socket, refusal.filter(is_safe));
            }
            Some(Attached::Secure(peer)) => {
                let closed = server.close(id);
                let _ = epoll::delete(&self.epoll, &peer.socket);
                self.reporter.log_end(&peer.caller, closed.refusal.as_ref());
                self.closing.part(peer, closed);
            }
            None => {}
        }
    }

    /// A host takes the end of its control socket as proof that no copy is in flight.
    fn part(&mut self, caller: &Caller, control_socket: &ControlSocket, refusal: Option<Refusal>) {
        self.reporter.log_end(caller, refusal.as_ref());
        if let Some(refusal) = refusal {
            control_socket.say(&frame(&Message::Refusal(refusal)));
        }
    }
}
