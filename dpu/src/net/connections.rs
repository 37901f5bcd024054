//! A shard's connections, on every kind of link: the wait for them, and the turns that they take.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use kvdock_core::stream::StreamServer;
use kvdock_core::{LinkId, LinkMode, Shard};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::direct::DirectTransport;
use super::graceful_close::GracefulClose;
use super::hardware::Ports;
use super::latency::Latencies;
use super::peer::Arrival;
use super::run_queue::RunQueue;
use super::socket::Socket;
use super::transport::{Context, Event, LEAST_BYTES, Step, Transport, watcher};
use super::turns::Turns;
use crate::common::arena::Arena;
use crate::common::caller::Caller;
use crate::common::doorbell::Doorbell;
use crate::common::events::Reporter;

const EVENTS_PER_WAIT: usize = 256;
/// The data of events that are no connection's.
const PORT: u64 = u64::MAX;
const DOORBELL: u64 = u64::MAX - 1;
/// A byte of frames takes as long to answer as so many of payload take to move.
const FRAME_COST: usize = 4;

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
    doorbell: Doorbell,
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    sink_start: u64,
    runnable: RunQueue,
    turns: Turns,
    /// Those that wait for their device to let go, and when they were last asked.
    stopping: (Vec<LinkId>, Instant),
    closing: GracefulClose,
    reporter: Reporter,
}

impl Connections {
    /// The arena has `SINK_LEN` bytes from `sink_start` on that nothing else uses.
    pub fn new(
        ports: Ports,
        doorbell: Doorbell,
        max_links: usize,
        sink_start: u64,
        reporter: Reporter,
    ) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &doorbell, EventData::new_u64(DOORBELL), EventFlags::IN)?;
        for signal in ports.iter().filter_map(|(_, port)| port.signal()) {
            epoll::add(&epoll, signal, EventData::new_u64(PORT), EventFlags::IN)?;
        }
        Ok(Self {
            open: std::iter::repeat_with(|| None).take(max_links).collect(),
            ports,
            doorbell,
            epoll,
            events: Vec::with_capacity(EVENTS_PER_WAIT),
            sink_start,
            runnable: RunQueue::new(max_links),
            turns: Turns::new(),
            stopping: (Vec::new(), Instant::now()),
            closing: GracefulClose::default(),
            reporter,
        })
    }

    /// Waits for I/O, the doorbell or `timeout`, unless a connection has something to do.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        for (_, port) in &mut self.ports {
            port.turn(&mut |id| self.runnable.push_woken(LinkId(id)));
        }
        let timeout = if self.runnable.is_empty() { timeout } else { Duration::ZERO };
        let timeout = timeout.try_into().map_err(io::Error::other)?;
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&timeout)) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Takes in what the wait has found, answers what needs no payload, and then moves a turn's
    /// worth of payloads. So a lookup waits for one turn, however many connections are loading.
    pub fn serve_round(&mut self, now: Instant, serving: &mut Serving<'_>) {
        self.turns.begin_round(now);
        let (stopping, asked) = &mut self.stopping;
        if now - *asked >= Duration::from_millis(Shard::TICK_MS / 2) {
            *asked = now;
            stopping.drain(..).for_each(|id| self.runnable.push_woken(id));
        }
        for data in self.events.drain(..).map(|event| event.data.u64()) {
            let id = LinkId(usize::try_from(data / 2).unwrap_or(usize::MAX));
            if let Some(Some((transport, _))) = self.open.get_mut(id.0) {
                let event = if data % 2 == 1 { Event::Signal } else { Event::Socket };
                transport.handle_event(event, &mut serving.context(id, self.epoll.as_fd()));
                self.runnable.push_woken(id);
            } else if data == DOORBELL {
                self.doorbell.clear();
            }
        }
        let of_frames = self.serve_frames(serving);
        self.turns.set_last_lookup(serving.latencies.last_lookup);
        // Payloads get about as long as frames took, or a flood of lookups would crowd them out.
        let moved = self.serve_payloads(self.turns.length().max(FRAME_COST * of_frames), serving);
        self.turns.end_round(moved);
    }

    pub fn has_payloads(&self) -> bool {
        !self.runnable.busy().is_empty()
    }

    /// Goes on with those that the core has woken.
    pub fn resume_woken(&mut self, serving: &mut Serving<'_>) {
        while let Some(id) = serving.server.poll_woken() {
            serving.server.resume(id, serving.arena);
            self.runnable.push_woken(id);
        }
        serving.latencies.observe(serving.server);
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
            None => (
                if peer.tls.is_some() { "tls" } else { "tcp" },
                Socket::open(peer, self.sink_start, watch),
            ),
        };
        match opened {
            Ok(()) => tracing::debug!("{caller} connected over {name}"),
            Err(error) => server.handle_link_failure(id, error.to_string()),
        }
        self.open[id.0] = Some((transport, caller));
        self.runnable.push_woken(id);
    }

    /// Gives each woken connection a turn that ends at its first payload. Tells the bytes moved.
    fn serve_frames(&mut self, serving: &mut Serving<'_>) -> usize {
        let mut moved = 0;
        for _ in 0..self.runnable.woken() {
            if let Some(id) = self.runnable.pop_woken() {
                moved += self.take_turn(id, serving, |server| !server.has_payload(id));
            }
        }
        moved
    }

    /// Gives turns until `enough` bytes have moved, and tells how many have. Connections whose
    /// tenant has used up this round stay ahead for the next.
    fn serve_payloads(&mut self, enough: usize, serving: &mut Serving<'_>) -> usize {
        let (mut position, mut moved, mut of_light_tenants) = (0, 0, 0);
        for _ in 0..self.runnable.busy().len() {
            let id = self.runnable.busy()[position];
            let tenant = serving.server.tenant(id);
            if self.turns.allowance(tenant) == 0 {
                position += 1;
                continue;
            }
            self.runnable.remove_busy(position);
            let bytes = self.take_turn(id, serving, |_| true);
            moved += bytes;
            // Heavy tenants have their allowances, and must not end the round before a light one.
            of_light_tenants += if self.turns.is_heavy(tenant) { 0 } else { bytes };
            if of_light_tenants >= enough {
                break;
            }
        }
        moved
    }

    /// Steps a connection while it `may_go_on`, until it must wait or its turn is over. Gives the
    /// bytes that it has moved.
    fn take_turn(
        &mut self,
        id: LinkId,
        serving: &mut Serving<'_>,
        may_go_on: impl Fn(&StreamServer) -> bool,
    ) -> usize {
        let Some((transport, _)) = &mut self.open[id.0] else { return 0 };
        let Serving { server, arena, latencies } = serving;
        let (tenant, epoll) = (server.tenant(id), self.epoll.as_fd());
        let most = self.turns.allowance(tenant).min(self.turns.length());
        let (context, mut moved) = (&mut Context { id, server, arena, epoll }, 0);
        let is_unfinished = loop {
            let wants = context.server.wants(id);
            if wants.close {
                if transport.stop() {
                    self.close(id, serving.server);
                } else if !self.stopping.0.contains(&id) {
                    self.stopping.0.push(id);
                }
                break false;
            }
            if moved >= most || !may_go_on(context.server) {
                transport.pause(context);
                break true;
            }
            let step = transport.step(wants, most - moved, context);
            latencies.observe(context.server);
            match step {
                Step::Moved(bytes) => moved += bytes.max(LEAST_BYTES),
                Step::Waiting => break false,
                Step::Yielded => {
                    transport.pause(context);
                    break true;
                }
            }
        };
        if is_unfinished && serving.server.has_payload(id) {
            self.runnable.push_busy(id);
        } else if is_unfinished {
            self.runnable.push_woken(id);
        }
        if moved > 0 {
            self.turns.spend(tenant, moved.min(most));
        }
        moved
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
    fn context<'a>(&'a mut self, id: LinkId, epoll: BorrowedFd<'a>) -> Context<'a> {
        Context { id, server: self.server, arena: self.arena, epoll }
    }
}
