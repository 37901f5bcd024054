//! Runs a [`Router`] on real sockets and the real clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_proto::Op;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::completion::{Completion, Ticket};
use crate::defer::Unfinished;
use crate::dial::{Dialed, Dialer, Target};
use crate::engine::{Ask, Call, CallId, NodeId, Router};
use crate::lent::Lent;
use crate::shared::Watch;
use crate::socket::{Doorbell, Socket};
use crate::{Error, Options, Report};

/// A lookup is answered in about the time that a sleep and a wake would add, so it is polled for.
const POLLED_FOR: Duration = Duration::from_micros(150);
/// A poll that lasts this long has lost its core to other work. A sleeper would have been woken
/// ahead of that work, so there is no polling for a while.
const CROWDED_OUT: Duration = Duration::from_millis(1);
const POLLING_PAUSE: Duration = Duration::from_secs(1);

/// What other threads have for a driver.
#[derive(Debug)]
pub(crate) enum Mail {
    Call(Box<Call<Lent>>, Ticket),
    Cancel(Arc<Completion>),
    Dialed(NodeId, Target, Result<Dialed, Error>),
}

#[derive(Debug)]
pub(crate) struct Driver {
    /// Before the tickets, so that calls let go of their buffers before their callers hear.
    router: Router<Socket, Lent>,
    tickets: BTreeMap<CallId, (Ticket, Watch)>,
    clock: Instant,
    polls_until: Duration,
    polls_from: Duration,
}

impl Driver {
    pub fn new(options: &Options, clock: Instant) -> Box<Self> {
        let router = Router::new(options.token.clone(), options.seeds(), options.connect_timeout);
        let (tickets, polls_until, polls_from) = Default::default();
        Box::new(Self { router, tickets, clock, polls_until, polls_from })
    }

    /// Whether it has nothing to do until the next call.
    pub fn is_idle(&self) -> bool {
        self.router.next_deadline().is_none()
    }

    pub fn is_shut_out(&self) -> bool {
        self.router.is_shut_out()
    }

    pub fn has_calls(&self) -> bool {
        self.router.has_calls()
    }

    /// Does all that can be done without waiting.
    pub fn advance(
        &mut self,
        mail: Vec<Mail>,
        dialer: &Arc<Dialer>,
        mut dial: impl FnMut(NodeId, Target),
    ) {
        self.router.handle_time(self.clock.elapsed());
        for mail in mail {
            match mail {
                Mail::Call(call, ticket) => {
                    if call.ask.op() == Some(Op::Lookup) && self.clock.elapsed() >= self.polls_from
                    {
                        self.polls_until = self.clock.elapsed() + POLLED_FOR;
                    }
                    let watch = Watch::new(&call.pieces);
                    if let Some(fault) = watch.fault() {
                        ticket.complete(Report::failed(call.into_report().outcomes.len(), fault));
                    } else {
                        self.tickets.insert(self.router.submit(*call), (ticket, watch));
                    }
                }
                Mail::Cancel(completion) => {
                    if let Some((&id, _)) =
                        self.tickets.iter().find(|(_, (t, _))| t.is_for(&completion))
                    {
                        self.router.cancel(id);
                    }
                }
                Mail::Dialed(node, Target { shard, resume, .. }, dialed) => {
                    let Some(engine) = self.router.engine(node) else { continue };
                    match dialed {
                        Ok(Dialed::Open(socket, welcome)) => {
                            engine.handle_opened(shard, resume, socket, welcome)
                        }
                        Ok(Dialed::Plain(socket, token, nonce)) => {
                            engine.set_token(token);
                            engine.handle_dialed(shard, Ok((socket, nonce)))
                        }
                        Err(error) => engine.handle_dialed(shard, Err(error)),
                    }
                }
            }
        }
        self.router.flush();
        for (node, address, engine) in self.router.engines() {
            while let Some(shard) = engine.poll_dial() {
                dial(node, Target { address: address.into(), shard, resume: engine.resume(shard) });
            }
        }
        while let Some((id, mut call)) = self.router.poll_finished() {
            let (answered, ask) = (std::mem::take(&mut call.answered), call.ask.clone());
            let timeout = call.deadline.saturating_sub(self.clock.elapsed());
            let report = call.into_report();
            let Some((ticket, watch)) = self.tickets.remove(&id) else { continue };
            if let (Ask::Blocks { keys, .. }, false) =
                (ask, answered.is_empty() || timeout.is_zero())
            {
                let (identity, routes) = (keys.identity().clone(), self.router.routes().clone());
                let unfinished = Unfinished { identity, routes, timeout, report, answered };
                let dialer = dialer.clone();
                // With no thread the ticket is dropped, which fails the call.
                let _ = std::thread::Builder::new()
                    .spawn(move || ticket.complete(unfinished.finish(&dialer)));
            } else {
                let blocks = report.outcomes.len();
                ticket.complete(watch.fault().map_or(report, |why| Report::failed(blocks, why)));
            }
        }
    }

    /// Waits for a socket, the doorbell, the next deadline or `until`, and moves what bytes it can.
    pub fn wait(&mut self, doorbell: &Doorbell, until: Duration) {
        const LONGEST: Duration = Duration::from_secs(3600);
        let until = self.router.next_deadline().unwrap_or_default().min(until);
        let mut timeout = until.saturating_sub(self.clock.elapsed()).min(LONGEST);
        let mut engines: Vec<_> = self.router.engines().map(|(.., engine)| engine).collect();
        for (_, socket, wants_write) in engines.iter_mut().flat_map(|engine| engine.streams_mut()) {
            if socket.arm(wants_write) {
                timeout = Duration::ZERO;
            }
        }
        let mut polled = vec![PollFd::new(doorbell, PollFlags::IN)];
        let streams = engines.iter().flat_map(|engine| engine.streams());
        polled.extend(streams.flat_map(|(_, socket, writes)| socket.watched(writes)));
        // After a failure, such as a signal, nothing is ready and the caller comes round again.
        let mut is_quiet_for =
            |time| poll(&mut polled, Some(&Timespec::try_from(time).unwrap_or_default())) == Ok(0);
        if timeout.is_zero() || self.clock.elapsed() >= self.polls_until {
            is_quiet_for(timeout);
        } else {
            while is_quiet_for(Duration::ZERO) && self.clock.elapsed() < self.polls_until {
                // The node may be waiting for this very core.
                std::thread::yield_now();
            }
            if self.clock.elapsed() >= self.polls_until + CROWDED_OUT {
                self.polls_from = self.clock.elapsed() + POLLING_PAUSE;
            }
        }
        let mut found = polled.iter().map(PollFd::revents).collect::<Vec<_>>().into_iter();
        if found.next().is_some_and(|rung| !rung.is_empty()) {
            doorbell.clear();
        }
        for engine in engines {
            let streams = engine.streams_mut();
            let news: Vec<_> =
                streams.map(|(shard, socket, _)| (shard, socket.take_news(&mut found))).collect();
            for (shard, (is_readable, is_writable)) in news {
                if is_readable {
                    engine.handle_readable(shard);
                }
                if is_writable {
                    engine.handle_writable(shard);
                }
            }
        }
    }

    pub fn close(self) {
        self.router.close();
    }
}
