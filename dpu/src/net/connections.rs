//! A shard's connections, on every kind of link: the wait for them, and the turns that they take.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_core::stream::StreamServer;
use kvdock_core::{LinkId, LinkMode, Shard};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::direct::DirectTransport;
use super::graceful_close::GracefulClose;
use super::hardware::Ports;
use super::latency::Latencies;
use super::peer::Arrival;
use super::tcp::driver::{Bells, Completion, SocketDriver};
use super::tcp::{self, Tcp};
use super::tls::Tls;
use super::transport::{Context, Event, LEAST_BYTES, Step, Transport, watcher};
use super::turns::Turns;
use crate::common::arena::Arena;
use crate::common::caller::Caller;
use crate::common::doorbell::Doorbell;
use crate::common::events::Reporter;
use crate::config::Io;

/// After so much the shard's other connections get a turn. Less costs throughput.
const BYTES_PER_TURN: usize = 1 << 20;
const EVENTS_PER_WAIT: usize = 256;
/// The data of an event that is no connection's.
const PORT: u64 = u64::MAX;

/// What connections are served from. The arena is the one that the ports were made for.
#[derive(Debug)]
pub(crate) struct Serving<'a> {
    pub server: &'a mut StreamServer,
    pub arena: &'a mut Arena,
    pub latencies: &'a mut Latencies,
}

pub(crate) struct Connections {
    /// By link. They are dropped before their ports.
    open: Vec<Option<(Box<dyn Transport>, Caller)>>,
    ports: Ports,
    driver: Box<dyn SocketDriver>,
    pub has_uring: bool,
    /// Why it fell back to epoll, if it did.
    pub no_uring: Option<io::Error>,
    completions: Vec<Completion>,
    epoll: Arc<OwnedFd>,
    events: Vec<epoll::Event>,
    sink_start: u64,
    runnable: Runnable,
    turns: Turns,
    /// Those that wait for their device to let go, and when they were last asked.
    stopping: (Vec<LinkId>, Instant),
    closing: GracefulClose,
    reporter: Reporter,
}

/// Connections that have something to do, each once.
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

impl Connections {
    /// The arena has `SINK_LEN` bytes from `sink_start` on that nothing else uses.
    pub fn new(
        io: Io,
        ports: Ports,
        doorbell: Doorbell,
        max_links: usize,
        sink_start: u64,
        reporter: Reporter,
    ) -> anyhow::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        for signal in ports.iter().filter_map(|(_, port)| port.signal()) {
            epoll::add(&epoll, signal, EventData::new_u64(PORT), EventFlags::IN)?;
        }
        let bells = Bells { doorbell, other_links: epoll.clone() };
        let (driver, no_uring) = tcp::open_driver(io, bells, max_links)?;
        Ok(Self {
            open: std::iter::repeat_with(|| None).take(max_links).collect(),
            ports,
            driver,
            has_uring: io != Io::Epoll && no_uring.is_none(),
            no_uring,
            completions: Vec::with_capacity(2 * max_links),
            epoll,
            events: Vec::with_capacity(EVENTS_PER_WAIT),
            sink_start,
            runnable: Runnable {
                order: VecDeque::with_capacity(max_links),
                is_in: vec![false; max_links],
            },
            turns: Turns::new(),
            stopping: (Vec::new(), Instant::now()),
            closing: GracefulClose::default(),
            reporter,
        })
    }

    /// Waits for I/O, the doorbell or `timeout`, unless a connection has something to do.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        for (_, port) in &mut self.ports {
            port.turn(&mut |id| self.runnable.push(LinkId(id)));
        }
        let timeout = if self.runnable.order.is_empty() { timeout } else { Duration::ZERO };
        if self.driver.wait(timeout, &mut self.completions)? {
            let now = Timespec::default();
            match epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&now)) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Takes in what the wait has found, and gives each connection that has something to do a turn.
    pub fn serve_round(&mut self, now: Instant, serving: &mut Serving<'_>) -> io::Result<()> {
        self.turns.begin_round(now);
        let (stopping, asked) = &mut self.stopping;
        if now - *asked >= Duration::from_millis(Shard::TICK_MS / 2) {
            *asked = now;
            stopping.drain(..).for_each(|id| self.runnable.push(id));
        }
        let completed = self
            .completions
            .drain(..)
            .map(|Completion { link, flow, result }| (link, Event::Completed(flow, result)));
        let signalled = self.events.drain(..).map(|event| event.data.u64()).map(|data| {
            let id = LinkId(usize::try_from(data / 2).unwrap_or(usize::MAX));
            (id, if data % 2 == 1 { Event::Signal } else { Event::Socket })
        });
        for (id, event) in completed.chain(signalled) {
            if let Some(Some((transport, _))) = self.open.get_mut(id.0) {
                let context = &mut serving.context(id, &mut *self.driver, self.epoll.as_fd());
                transport.handle_event(event, context);
                serving.latencies.observe(serving.server);
                self.runnable.push(id);
            }
        }
        self.give_turns(0, serving)
    }

    /// Goes on with those that the core has woken, and tells whether there were any.
    pub fn serve_woken(&mut self, serving: &mut Serving<'_>) -> io::Result<bool> {
        let (first, mut has_woken) = (self.runnable.order.len(), false);
        while let Some(id) = serving.server.poll_woken() {
            has_woken = true;
            serving.server.resume(id, serving.arena);
            self.runnable.push(id);
        }
        serving.latencies.observe(serving.server);
        self.give_turns(first, serving).map(|()| has_woken)
    }

    /// Closes the ended connections whose last reply has left. True if some are left.
    pub fn sweep_closing(&mut self) -> bool {
        self.closing.sweep()
    }

    pub fn admit(
        &mut self,
        Arrival { mut peer, host, attach }: Arrival,
        server: &mut StreamServer,
    ) {
        let (attach, caller) = (attach.filter(|_| peer.tls.is_none()), peer.caller.clone());
        let mode = if attach.is_some() { LinkMode::NodeInitiated } else { LinkMode::Streamed };
        let id = match server.admit(host, mode) {
            Ok(id) => id,
            Err(refusal) => {
                peer.tell(&refusal);
                return self.reporter.log_end(&caller, Some(&refusal));
            }
        };
        let watch = watcher(self.epoll.as_fd(), id);
        let (name, (transport, opened)) = match attach {
            Some(attach) => (
                attach.link.name(),
                DirectTransport::open(id, peer, &attach, &mut self.ports, watch),
            ),
            None if peer.tls.is_some() => ("tls", Tls::open(peer, watch)),
            None => ("tcp", Tcp::open(id, peer, self.sink_start, &mut *self.driver)),
        };
        match opened {
            Ok(()) => tracing::debug!("{caller} connected over {name}"),
            Err(error) => server.handle_link_failure(id, error.to_string()),
        }
        self.open[id.0] = Some((transport, caller));
        self.runnable.push(id);
    }

    /// Gives a turn to each runnable connection from this position on. Those whose tenant has used
    /// up this round stay ahead for the next.
    fn give_turns(&mut self, first: usize, serving: &mut Serving<'_>) -> io::Result<()> {
        let mut position = first;
        for _ in first..self.runnable.order.len() {
            let id = self.runnable.order[position];
            let tenant = self.open[id.0].as_ref().map(|_| serving.server.tenant(id));
            let allowance = tenant.map_or(usize::MAX, |tenant| self.turns.allowance(tenant));
            if allowance == 0 {
                position += 1;
                continue;
            }
            self.runnable.remove(position);
            let moved = self.take_turn(id, allowance.min(BYTES_PER_TURN), serving)?;
            if let Some(tenant) = tenant.filter(|_| moved > 0) {
                self.turns.spend(tenant, moved);
            }
        }
        Ok(())
    }

    /// Steps a connection until it must wait or has moved about `most` bytes, and gives how many.
    fn take_turn(
        &mut self,
        id: LinkId,
        most: usize,
        serving: &mut Serving<'_>,
    ) -> io::Result<usize> {
        let Some((transport, _)) = &mut self.open[id.0] else { return Ok(0) };
        let Serving { server, arena, latencies } = serving;
        let (driver, epoll) = (&mut *self.driver, self.epoll.as_fd());
        let (context, mut moved) = (&mut Context { id, server, arena, driver, epoll }, 0);
        while moved < most {
            let wants = context.server.wants(id);
            if wants.close {
                if transport.stop(context)? {
                    self.close(id, serving.server);
                } else if !self.stopping.0.contains(&id) {
                    self.stopping.0.push(id);
                }
                return Ok(moved);
            }
            let step = transport.step(wants, most - moved, context)?;
            latencies.observe(context.server);
            match step {
                Step::Moved(bytes) => moved += bytes.max(LEAST_BYTES),
                Step::Waiting(bytes) => return Ok(moved + bytes),
                Step::Yielded => break,
            }
        }
        transport.pause(context);
        self.runnable.push(id);
        Ok(moved.min(most))
    }

    fn close(&mut self, id: LinkId, server: &mut StreamServer) {
        if let Some((transport, caller)) = self.open[id.0].take() {
            let closed = server.close(id);
            self.reporter.log_end(&caller, closed.refusal.as_ref());
            transport.close(closed, &mut self.closing, self.epoll.as_fd());
        }
    }
}

impl Serving<'_> {
    fn context<'a>(
        &'a mut self,
        id: LinkId,
        driver: &'a mut dyn SocketDriver,
        epoll: BorrowedFd<'a>,
    ) -> Context<'a> {
        Context { id, server: self.server, arena: self.arena, driver, epoll }
    }
}
