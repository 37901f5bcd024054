//! Runs an [`Engine`] on real sockets and the real clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::completion::{Completion, Ticket};
use crate::engine::{Call, CallId, Engine};
use crate::lent::Lent;
use crate::socket::{Doorbell, Socket};
use crate::{Error, Options};

/// What other threads have for a driver.
#[derive(Debug)]
pub(crate) enum Mail {
    Call(Box<Call<Lent>>, Ticket),
    Cancel(Arc<Completion>),
    Dialed(u16, Result<Socket, Error>),
}

#[derive(Debug)]
pub(crate) struct Driver {
    /// Before the tickets, so that calls let go of their buffers before their callers hear.
    engine: Engine<Socket, Lent>,
    tickets: BTreeMap<CallId, Ticket>,
    clock: Instant,
}

impl Driver {
    pub fn new(options: &Options, clock: Instant) -> Box<Self> {
        let engine = Engine::new(options.token.clone(), options.connect_timeout);
        Box::new(Self { engine, tickets: BTreeMap::new(), clock })
    }

    /// Whether it has nothing to do until the next call.
    pub fn is_idle(&self) -> bool {
        self.engine.next_deadline().is_none()
    }

    pub fn is_shut_out(&self) -> bool {
        self.engine.is_shut_out()
    }

    pub fn has_calls(&self) -> bool {
        self.engine.has_calls()
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self, mail: Vec<Mail>, mut dial: impl FnMut(u16)) {
        self.engine.handle_time(self.clock.elapsed());
        for mail in mail {
            match mail {
                Mail::Call(call, ticket) => {
                    self.tickets.insert(self.engine.submit(*call), ticket);
                }
                Mail::Cancel(completion) => {
                    if let Some((&id, _)) = self.tickets.iter().find(|(_, t)| t.is_for(&completion))
                    {
                        self.engine.cancel(id);
                    }
                }
                Mail::Dialed(shard, socket) => {
                    self.engine.handle_dialed(shard, socket.and_then(|s| Ok((s, nonce()?))));
                }
            }
        }
        self.engine.flush();
        while let Some(shard) = self.engine.poll_dial() {
            dial(shard);
        }
        while let Some((id, call)) = self.engine.poll_finished() {
            let report = call.into_report();
            if let Some(ticket) = self.tickets.remove(&id) {
                ticket.complete(report);
            }
        }
    }

    /// Waits for a socket, the doorbell or the next deadline, and moves what bytes it can.
    pub fn wait(&mut self, doorbell: &Doorbell) {
        const LONGEST: Duration = Duration::from_secs(3600);
        let until = self.engine.next_deadline().unwrap_or_default();
        let timeout = until.saturating_sub(self.clock.elapsed()).min(LONGEST);
        let timeout = Timespec::try_from(timeout).unwrap_or_default();

        let (mut shards, mut polled) = (Vec::new(), vec![PollFd::new(doorbell, PollFlags::IN)]);
        for (shard, socket, wants_write) in self.engine.streams() {
            let writing = if wants_write { PollFlags::OUT } else { PollFlags::empty() };
            polled.push(PollFd::new(socket, PollFlags::IN | writing));
            shards.push((shard, PollFlags::empty()));
        }
        // After a failure, such as a signal, nothing is ready and the caller comes round again.
        let _ = poll(&mut polled, Some(&timeout));
        if !polled[0].revents().is_empty() {
            doorbell.clear();
        }
        for ((_, ready), fd) in shards.iter_mut().zip(&polled[1..]) {
            *ready = fd.revents();
        }
        for (shard, ready) in shards {
            if !ready.difference(PollFlags::OUT).is_empty() {
                self.engine.handle_readable(shard);
            }
            if ready.contains(PollFlags::OUT) {
                self.engine.handle_writable(shard);
            }
        }
    }

    pub fn close(self) {
        self.engine.close();
    }
}

fn nonce() -> Result<[u8; 32], Error> {
    let mut nonce = [0; 32];
    getrandom::fill(&mut nonce)
        .map_err(|error| Error::Setup(format!("no random bytes: {error}")))?;
    Ok(nonce)
}
