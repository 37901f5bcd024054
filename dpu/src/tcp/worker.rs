//! A shard's thread: it owns the shard, its arena and its connections, and moves their bytes.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError, TrySendError};
use std::time::{Duration, Instant};

use anyhow::Context;
use kvdock_core::stream::{Segment, StreamServer, Want};
use kvdock_core::{LinkId, Shard, ShardConfig};
use kvdock_proto::handshake::Authenticated;
use kvdock_proto::{Refusal, RefusalCode};

use super::Peer;
use super::driver::{Completion, Driver};
use super::epoll::Epoll;
use super::transfer::{Direction, Transfer};
use super::uring::Uring;
use crate::arena::Arena;
use crate::config::{Config, Io};
use crate::doorbell::Doorbell;
use crate::milliseconds;
use crate::throttle::Throttle;
use crate::tiers::{TierParts, Tiers};

const INBOX_LEN: usize = 1024;
const SINK_LEN: u64 = 64 << 10;

type Arrival = (Peer, Box<Authenticated>);

/// The way to hand connections to a shard. Dropping it drains the shard.
#[derive(Debug)]
pub(crate) struct Inbox {
    arrivals: SyncSender<Arrival>,
    doorbell: Doorbell,
}

impl Inbox {
    /// Gives the connection back if the shard has too many waiting.
    pub(super) fn deliver(&self, peer: Peer, host: Box<Authenticated>) -> Result<(), Peer> {
        let sent = self.arrivals.try_send((peer, host));
        self.doorbell.ring();
        sent.map_err(|(TrySendError::Full((peer, _)) | TrySendError::Disconnected((peer, _)))| peer)
    }
}

/// What a shard got from the machine.
#[derive(Debug)]
pub(crate) struct WorkerReport {
    pub has_uring: bool,
    /// Why it fell back to epoll, if it did.
    pub no_uring: Option<io::Error>,
    pub has_reserved_pages: bool,
    pub flash_driver: Option<&'static str>,
    /// Blocks found on flash, and the bytes read to find them.
    pub recovered: (u64, u64),
}

struct Link {
    peer: Peer,
    transfer: Box<Transfer>,
    is_in_flight: bool,
}

pub(crate) struct Worker {
    server: StreamServer,
    driver: Box<dyn Driver>,
    /// Dropped before the arena.
    tiers: Tiers,
    /// The shard's memory, and after it the sink that refused payloads are read into.
    arena: Arena,
    sink_start: u64,
    links: Vec<Option<Link>>,
    /// Drained connections whose last reply is still on its way. Closing one that has unread
    /// requests would reset it, and lose that reply.
    lingering: Vec<Peer>,
    warnings: Throttle,
    started: Instant,
    completions: Vec<Completion>,
}

impl Worker {
    /// Gives the shard's inbox, the channel that says when it has started, and its thread's body.
    pub fn prepare(
        shard: ShardConfig,
        tiers: TierParts,
        doorbell: Doorbell,
        config: &Config,
    ) -> (Inbox, Receiver<anyhow::Result<WorkerReport>>, impl FnOnce() + Send + use<>) {
        let (sender, arrivals) = mpsc::sync_channel(INBOX_LEN);
        let inbox = Inbox { arrivals: sender, doorbell: doorbell.clone() };
        let (reporter, report) = mpsc::channel();
        let &Config { io, stall_timeout, drain_timeout, .. } = config;
        let run = move || match Self::new(shard, tiers, io, stall_timeout, doorbell) {
            Err(error) => drop(reporter.send(Err(error))),
            Ok((mut worker, report)) => {
                let served = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    worker.turn_while(|worker| worker.server.shard().is_starting())?;
                    let recovered = worker.server.shard().recovered();
                    drop(reporter.send(Ok(WorkerReport { recovered, ..report })));
                    worker.serve(&arrivals, drain_timeout)?;
                    worker.save()
                }));
                if !matches!(served, Ok(Ok(()))) {
                    // The kernel may still be writing to the arena, so it must not be unmapped.
                    tracing::error!("a shard cannot go on: {served:?}");
                    std::process::abort();
                }
                if !worker.tiers.is_idle() {
                    // So may a device that hangs.
                    std::mem::forget(worker);
                }
            }
        };
        (inbox, report, run)
    }

    fn new(
        shard: ShardConfig,
        tiers: TierParts,
        io: Io,
        stall_timeout: Duration,
        doorbell: Doorbell,
    ) -> anyhow::Result<(Self, WorkerReport)> {
        let max_links = shard.max_exchanges;
        let uring = (io != Io::Epoll).then(|| Uring::new(doorbell.clone(), max_links)).transpose();
        let has_uring = matches!(uring, Ok(Some(_)));
        let (driver, no_uring): (Box<dyn Driver>, _) = match uring {
            Ok(Some(uring)) => (Box::new(uring), None),
            Err(error) if io == Io::IoUring => {
                return Err(error).context("io_uring is not usable here; pass --io auto");
            }
            other => (Box::new(Epoll::new(doorbell.clone(), max_links)?), other.err()),
        };
        let sink_start = shard.driver_bytes();
        let arena =
            Arena::new(sink_start + SINK_LEN).context("cannot take memory; lower --memory")?;
        // SAFETY: the worker has this one arena, drops it last, and is not dropped unless idle.
        let tiers =
            unsafe { Tiers::new(tiers, &arena, &doorbell) }.context("cannot start flash I/O")?;
        let report = WorkerReport {
            has_uring,
            no_uring,
            has_reserved_pages: arena.is_reserved,
            flash_driver: tiers.flash_driver,
            recovered: (0, 0),
        };
        let worker = Self {
            server: StreamServer::new(shard, milliseconds(stall_timeout)),
            driver,
            tiers,
            arena,
            sink_start,
            links: std::iter::repeat_with(|| None).take(max_links).collect(),
            lingering: Vec::new(),
            warnings: Throttle::new(),
            started: Instant::now(),
            completions: Vec::with_capacity(max_links),
        };
        Ok((worker, report))
    }

    /// Waits for something to happen, and takes it in.
    fn wait(&mut self) -> io::Result<()> {
        let timeout = if self.tiers.needs_polling() { 0 } else { Shard::TICK_MS };
        let mut completions = std::mem::take(&mut self.completions);
        self.driver.wait(Duration::from_millis(timeout), &mut completions)?;
        self.server.handle_time(milliseconds(self.started.elapsed()));
        completions.drain(..).try_for_each(|completion| self.complete(completion))?;
        self.completions = completions;
        Ok(())
    }

    /// Does all that can be done without waiting.
    fn work(&mut self) -> io::Result<()> {
        loop {
            if self.server.with_shard(|shard| self.tiers.turn(shard, &mut self.arena)) {
                self.server.retry_held_back();
            }
            let mut has_woken = false;
            while let Some(id) = self.server.poll_woken() {
                has_woken = true;
                match self.server.want(id) {
                    Want::Wait => self.server.resume(id, &self.arena),
                    Want::Close => {}
                    Want::Read | Want::Write => continue,
                }
                self.advance(id)?;
            }
            if !has_woken {
                return Ok(());
            }
        }
    }

    fn turn_while(&mut self, mut goes_on: impl FnMut(&mut Self) -> bool) -> io::Result<()> {
        self.work()?;
        while goes_on(self) {
            self.wait()?;
            self.work()?;
        }
        Ok(())
    }

    fn save(&mut self) -> io::Result<()> {
        self.turn_while(|worker| !worker.tiers.leave_cold_tier())?;
        self.server.with_shard(Shard::save_all);
        self.turn_while(|worker| !worker.server.shard().is_saved())
    }

    /// Returns once the inbox has closed and every connection has ended.
    fn serve(&mut self, arrivals: &Receiver<Arrival>, drain_timeout: Duration) -> io::Result<()> {
        let mut draining_since = None::<Instant>;
        while draining_since.is_none()
            || self.server.has_connections()
            || !self.lingering.is_empty()
        {
            self.wait()?;
            while draining_since.is_none() {
                match arrivals.try_recv() {
                    Ok((peer, host)) => self.admit(peer, *host)?,
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => {
                        draining_since = Some(Instant::now());
                        self.server.drain();
                    }
                }
            }
            let is_overdue = draining_since.is_some_and(|since| since.elapsed() >= drain_timeout);
            if is_overdue {
                self.server.abort();
            }
            self.work()?;
            self.lingering.retain(|peer| !is_overdue && has_undelivered_bytes(peer));
        }
        Ok(())
    }

    fn admit(&mut self, peer: Peer, host: Authenticated) -> io::Result<()> {
        let id = match self.server.admit(host) {
            Ok(id) => id,
            Err(refusal) => {
                self.report(&peer, &refusal, true);
                return Ok(());
            }
        };
        tracing::debug!("{} connected", peer.address);
        if let Err(error) = self.driver.add(id, &peer.socket) {
            self.warnings.warn(format_args!("cannot watch {}: {error}", peer.address));
            self.server.handle_hang_up(id);
        }
        let transfer = Transfer::new(peer.socket.as_raw_fd());
        self.links[id.0] = Some(Link { peer, transfer, is_in_flight: false });
        self.advance(id)
    }

    fn complete(&mut self, Completion { link: id, result }: Completion) -> io::Result<()> {
        let Some(link) = &mut self.links[id.0] else { return Ok(()) };
        link.is_in_flight = false;
        match result {
            Ok(bytes @ 1..) => self.server.handle_progress(id, bytes, &self.arena),
            Err(error)
                if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            _ => self.server.handle_hang_up(id),
        }
        self.advance(id)
    }

    /// Does what the connection wants next.
    fn advance(&mut self, id: LinkId) -> io::Result<()> {
        let Some(link) = &mut self.links[id.0] else { return Ok(()) };
        let direction = match self.server.want(id) {
            Want::Read => Direction::Read,
            Want::Write => Direction::Write,
            Want::Wait => return Ok(()),
            Want::Close => {
                self.close(id);
                return Ok(());
            }
        };
        assert!(!link.is_in_flight);
        let (transfer, arena, sink) = (&mut link.transfer, &self.arena, self.sink_start);
        transfer.reset(direction);
        let _ = self.server.segments(id, |segment| match segment {
            Segment::Frame(frame) => transfer.push(frame),
            Segment::Arena(range) => transfer.push(arena.raw(range)),
            Segment::Discard(length) => {
                let mut left = length as u64;
                while left > 0 {
                    transfer.push(arena.raw(sink..sink + left.min(SINK_LEN)))?;
                    left = left.saturating_sub(SINK_LEN);
                }
                ControlFlow::Continue(())
            }
        });
        link.is_in_flight = true;
        // SAFETY: nothing was in flight. The server leaves a connection's segments alone until it
        // hears of progress or a close, and both wait for the completion, as does dropping the
        // link. Only the kernel touches the sink. The arena outlives the last link.
        unsafe { self.driver.start(id, transfer) }
    }

    fn close(&mut self, id: LinkId) {
        if let Some(link) = self.links[id.0].take_if(|link| !link.is_in_flight) {
            let closed = self.server.close(id);
            let is_drained = closed.refusal == Some(RefusalCode::ShuttingDown.into());
            match closed.refusal {
                Some(refusal) => self.report(&link.peer, &refusal, closed.can_tell_host),
                None => tracing::debug!("{} disconnected", link.peer.address),
            }
            if is_drained && closed.can_tell_host {
                self.lingering.push(link.peer);
            }
        } else if let Some(link) = &self.links[id.0] {
            // The transfer ends, and its completion leads back here. A failure means that the
            // connection is dead, which ends the transfer too.
            let _ = link.peer.socket.shutdown(match link.transfer.direction {
                Direction::Read => Shutdown::Read,
                Direction::Write => Shutdown::Both,
            });
        }
    }

    fn report(&mut self, peer: &Peer, refusal: &Refusal, can_tell_host: bool) {
        if can_tell_host {
            peer.tell(refusal);
        }
        if refusal.code != RefusalCode::ShuttingDown {
            self.warnings.warn(format_args!("closed {}: {refusal}", peer.address));
        }
    }
}

fn has_undelivered_bytes(peer: &Peer) -> bool {
    let mut queued: libc::c_int = 0;
    // SAFETY: the socket is open, and this request writes one `int`.
    unsafe { libc::ioctl(peer.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    // A connection that has been reset keeps its count, and loses its peer.
    queued > 0 && peer.socket.peer_addr().is_ok()
}
