//! Runs a [`Router`] on real sockets and the real clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvdock_proto::{Link, Op};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::completion::{Completion, Ticket};
use crate::defer::Unacknowledged;
use crate::dial::{Dialed, Dialer};
use crate::lent::Lent;
use crate::router::{Ask, Call, CallId, Dial, Router, Stream};
use crate::shared::Watch;
use crate::socket::{Doorbell, Socket};
use crate::{Options, Report};

/// A lookup is answered in about the time that a sleep and a wake would add, so it is polled for.
/// So is each reply to a blocking call, where the node copies.
const POLLED_FOR: Duration = Duration::from_micros(150);
/// A poll that lasts this long has lost its core to other work. A sleeper would have been woken
/// ahead of that work, so there is no polling for a while.
const CROWDED_OUT: Duration = Duration::from_millis(1);
const POLLING_PAUSE: Duration = Duration::from_secs(1);

/// What other threads have for a driver.
#[derive(Debug)]
pub(crate) enum LaneMessage {
    Call(Box<Call<Lent>>, Ticket),
    Cancel(Arc<Completion>),
    Dialed(Dial, Dialed),
}

#[derive(Debug)]
pub(crate) struct Driver {
    /// Before the tickets, so that calls let go of their buffers before their callers hear.
    router: Router<Socket, Lent>,
    tickets: BTreeMap<CallId, (Ticket, Watch)>,
    clock: Instant,
    polls_until: Duration,
    polls_from: Duration,
    /// Whether the last wait found nothing, and no call has come since.
    is_quiet: bool,
}

impl Driver {
    pub fn new(options: &Options, clock: Instant) -> Box<Self> {
        let router = Router::new(options.seeds(), options.connect_timeout);
        let (tickets, polls_until, polls_from, is_quiet) = Default::default();
        Box::new(Self { router, tickets, clock, polls_until, polls_from, is_quiet })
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
        messages: Vec<LaneMessage>,
        dialer: &Arc<Dialer>,
        mut dial: impl FnMut(Dial),
    ) {
        self.router.handle_time(self.clock.elapsed());
        for message in messages {
            match message {
                LaneMessage::Call(call, ticket) => {
                    if call.ask.op() == Some(Op::Lookup) && self.clock.elapsed() >= self.polls_from
                    {
                        self.polls_until = self.clock.elapsed() + POLLED_FOR;
                    }
                    self.is_quiet = false;
                    let watch = Watch::new(&call.pieces);
                    if let Some(fault) = watch.fault() {
                        ticket.complete(Report::failed(call.into_report().outcomes.len(), fault));
                    } else {
                        self.tickets.insert(self.router.submit(*call), (ticket, watch));
                    }
                }
                LaneMessage::Cancel(completion) => {
                    if let Some((&id, _)) =
                        self.tickets.iter().find(|(_, (t, _))| t.is_for(&completion))
                    {
                        self.router.cancel(id);
                    }
                }
                LaneMessage::Dialed(dial, dialed) => self.router.handle_dialed(&dial, dialed),
            }
        }
        self.router.flush();
        std::iter::from_fn(|| self.router.poll_dial()).for_each(&mut dial);
        while let Some((id, call)) = self.router.poll_finished() {
            if let Some((ticket, watch)) = self.tickets.remove(&id) {
                self.complete(call, ticket, &watch, dialer);
            }
        }
    }

    fn complete(&self, mut call: Call<Lent>, ticket: Ticket, watch: &Watch, dialer: &Arc<Dialer>) {
        let (answered, ask) = (std::mem::take(&mut call.answered), call.ask.clone());
        let timeout = call.deadline.saturating_sub(self.clock.elapsed());
        let mut report = call.into_report();
        if let (Ask::Blocks { keys, .. }, false) = (ask, answered.is_empty() || timeout.is_zero()) {
            let (identity, routes) = (keys.identity().clone(), self.router.routes().clone());
            let (invalidation, own) =
                (Unacknowledged { identity, routes, answered }, dialer.clone());
            dialer.spawn(async move {
                let _ = tokio::time::timeout(timeout, invalidation.defer(&mut report, &own)).await;
                ticket.complete(report);
            });
        } else {
            let blocks = report.outcomes.len();
            ticket.complete(watch.fault().map_or(report, |why| Report::failed(blocks, why)));
        }
    }

    /// Waits for a socket, the doorbell, the next deadline or `until`, and moves what bytes it can.
    pub fn wait(&mut self, doorbell: &Doorbell, until: Duration, is_caller: bool) {
        const LONGEST: Duration = Duration::from_secs(3600);
        let until = self.router.next_deadline().unwrap_or_default().min(until);
        let mut timeout = until.saturating_sub(self.clock.elapsed()).min(LONGEST);
        let mut streams: Vec<_> = self.router.streams().collect();
        for (_, socket, wants_write) in &mut streams {
            if socket.arm(*wants_write) {
                timeout = Duration::ZERO;
            }
        }
        let is_direct = streams.iter().any(|(_, socket, _)| socket.link() != Link::Tcp);
        if is_caller && is_direct && !self.is_quiet && self.clock.elapsed() >= self.polls_from {
            self.polls_until = self.clock.elapsed() + POLLED_FOR;
        }
        let watched = streams.iter().flat_map(|(_, socket, writes)| socket.watched(*writes));
        let mut polled = vec![PollFd::new(doorbell, PollFlags::IN)];
        polled.extend(watched.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)));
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
        self.is_quiet = !timeout.is_zero() && polled.iter().all(|fd| fd.revents().is_empty());
        let mut found = polled.iter().map(PollFd::revents).collect::<Vec<_>>().into_iter();
        if found.next().is_some_and(|rung| !rung.is_empty()) {
            doorbell.clear();
        }
        let news = streams.into_iter().map(|(id, socket, _)| (id, socket.take_news(&mut found)));
        for (id, (is_readable, is_writable)) in news.collect::<Vec<_>>() {
            if is_readable {
                self.router.handle_readable(id);
            }
            if is_writable {
                self.router.handle_writable(id);
            }
        }
    }

    pub fn close(self) {
        self.router.close();
    }
}
