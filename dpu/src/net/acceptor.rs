//! Accepts connections and runs their handshakes, away from the data path.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use kvdock_links::tls;
use kvdock_proto::handshake::{Authenticated, NodeHandshake};
use kvdock_proto::{
    CONTROL_SHARD, Endpoint, FrameError, Header, Link, Message, Refusal, RefusalCode,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::sync::mpsc;

use crate::common::doorbell::Doorbell;
use crate::common::events::Reporter;
use crate::net::auth::AuthTable;
use crate::net::hardware::Offers;
use crate::net::inbox::Inbox;
use crate::net::listener::Listener;
use crate::net::peer::{Arrival, Peer, frame};

/// Past this many unfinished handshakes one is dropped, so that idlers shut nobody out.
const MAX_PENDING: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A host that means to finish its handshake has done so by then.
const IDLER: Duration = Duration::from_millis(100);
const MAX_HANDSHAKE_FRAME: u64 = 1024;
/// So that a flood of connections cannot push out one that has not had its turn.
const ACCEPTS_PER_ROUND: usize = 64;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// A connection that has not proved a credential yet.
#[derive(Debug)]
struct Pending {
    peer: Peer,
    has_begun: bool,
    since: Instant,
    frame: Vec<u8>,
    has_offers: bool,
    /// With its frame, which the proofs cover.
    attach: Option<(Endpoint, Vec<u8>)>,
    challenged: Option<NodeHandshake>,
}

/// How a handshake ends.
enum End {
    Proved(Box<Authenticated>),
    Refused(Refusal),
    /// There is no way to tell the host. With the cause's name, and its words.
    Failed(&'static str, String),
    /// The peer went away between frames, as a port check does.
    Left,
}

/// What a handshake goes by.
#[derive(Debug)]
pub(crate) struct Terms {
    pub auth_table: AuthTable,
    pub takes_plain: bool,
    pub offers: Offers,
}

#[derive(Debug)]
pub(crate) struct Acceptor {
    listeners: Vec<Listener>,
    stop: Doorbell,
    terms: Terms,
    shards: Vec<Inbox>,
    control: mpsc::Sender<Arrival>,
    pending: VecDeque<Pending>,
    reporter: Reporter,
    /// Closed when descriptors run out, so that a host can still be told why it is not served.
    reserve: Option<OwnedFd>,
}

impl Acceptor {
    pub fn new(
        listeners: Vec<Listener>,
        stop: Doorbell,
        terms: Terms,
        (shards, control): (Vec<Inbox>, mpsc::Sender<Arrival>),
        reporter: Reporter,
    ) -> Self {
        let (pending, reserve) = (VecDeque::new(), stop.as_fd().try_clone_to_owned().ok());
        Self { listeners, stop, terms, shards, control, pending, reporter, reserve }
    }

    /// Runs until the stop bell rings.
    pub fn run(mut self) {
        let mut may_accept = true;
        loop {
            let ready = self.wait(may_accept);
            if ready[0] {
                return;
            }
            let (listeners, connections) = ready[1..].split_at(self.listeners.len());
            for (mut pending, &is_ready) in
                std::mem::take(&mut self.pending).into_iter().zip(connections)
            {
                let end = if is_ready { pending.advance(&self.terms) } else { None };
                let is_late = pending.since.elapsed() > HANDSHAKE_TIMEOUT;
                match end.or_else(|| is_late.then(|| End::Refused(RefusalCode::Stalled.into()))) {
                    Some(end) => self.finish(pending, end),
                    None => self.pending.push_back(pending),
                }
            }
            may_accept = (0..listeners.len()).all(|at| !listeners[at] || self.accept(at));
        }
    }

    /// Which are ready of the stop bell, the listeners and each pending connection.
    fn wait(&self, may_accept: bool) -> Vec<bool> {
        let listening = if may_accept { PollFlags::IN } else { PollFlags::empty() };
        let mut polled = vec![PollFd::new(&self.stop, PollFlags::IN)];
        polled.extend(self.listeners.iter().map(|listener| PollFd::new(listener, listening)));
        polled.extend(self.pending.iter().map(|p| PollFd::new(&p.peer.socket, PollFlags::IN)));
        // After a failure, such as a signal, nothing is ready and the loop comes round again.
        let _ = poll(&mut polled, Some(&TICK));
        polled.iter().map(|fd| !fd.revents().is_empty()).collect()
    }

    /// False if the listeners should rest, because trying again at once would fail the same way.
    fn accept(&mut self, listener: usize) -> bool {
        for _ in 0..ACCEPTS_PER_ROUND {
            let peer = match self.listeners[listener].accept() {
                Ok(peer) => peer,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error)
                    if matches!(
                        Errno::from_io_error(&error),
                        Some(Errno::MFILE | Errno::NFILE)
                    ) =>
                {
                    return self.shed(listener);
                }
                Err(error) => {
                    self.reporter.warnings.warn(format_args!("cannot accept a host: {error}"));
                    return false;
                }
            };
            if self.pending.len() == MAX_PENDING {
                self.drop_oldest(overloaded("too many connections are in their handshake"));
            }
            self.pending.push_back(Pending {
                peer,
                has_begun: false,
                since: Instant::now(),
                frame: Vec::new(),
                has_offers: false,
                attach: None,
                challenged: None,
            });
        }
        true
    }

    /// With no descriptor left: turns a waiting host away, or an idler that keeps it out.
    fn shed(&mut self, listener: usize) -> bool {
        let refusal = overloaded("it has run out of file descriptors, so raise its `ulimit -n`");
        // The kernel refuses before it looks whether anyone waits.
        let mut waiting = [PollFd::new(&self.listeners[listener], PollFlags::IN)];
        if poll(&mut waiting, Some(&Timespec::default())) == Ok(0) {
            return true;
        }
        if self.pending.iter().any(|pending| pending.since.elapsed() > IDLER) {
            return self.drop_oldest(refusal);
        }
        self.reserve = None;
        let has_told = self.listeners[listener].accept().map(|peer| self.refuse(peer, &refusal));
        self.reserve = self.stop.as_fd().try_clone_to_owned().ok();
        has_told.is_ok()
    }

    /// That of the address with the most, so that a flood pushes out only its own.
    fn drop_oldest(&mut self, refusal: Refusal) -> bool {
        let mut by_address = BTreeMap::new();
        for (at, pending) in self.pending.iter().enumerate() {
            by_address
                .entry(pending.peer.caller.address.map(|address| address.ip()))
                .or_insert((0, Reverse(at)))
                .0 += 1;
        }
        let oldest =
            by_address.into_values().max().and_then(|(_, Reverse(at))| self.pending.remove(at));
        let Some(oldest) = oldest else { return false };
        self.refuse(oldest.peer, &refusal);
        true
    }

    fn finish(&mut self, Pending { mut peer, attach, .. }: Pending, end: End) {
        let attach = attach.map(|(endpoint, _)| endpoint);
        let (peer, refusal) = match end {
            End::Left => return,
            End::Failed(cause, why) => {
                *self.terms.auth_table.lock().refused.entry(cause).or_default() += 1;
                return self.reporter.fail("refused", &peer.caller, cause, &why);
            }
            End::Refused(refusal) => (peer, refusal),
            End::Proved(host) => {
                peer.caller.credential =
                    Some((host.token().tenant().into(), host.hello().credential));
                match self.deliver(Arrival { peer, host: *host, attach }) {
                    Ok(()) => return,
                    Err((peer, cause)) => (peer, cause.into()),
                }
            }
        };
        self.refuse(peer, &refusal);
    }

    fn refuse(&mut self, mut peer: Peer, refusal: &Refusal) {
        *self.terms.auth_table.lock().refused.entry(refusal.code.name()).or_default() += 1;
        peer.tell(refusal);
        self.reporter.refuse("refused", &peer.caller, refusal);
    }

    fn deliver(&self, arrival: Arrival) -> Result<(), (Peer, RefusalCode)> {
        let shard = arrival.host.hello().shard;
        let delivered = match self.shards.get(usize::from(shard)) {
            Some(inbox) => inbox.deliver(arrival),
            None if shard == CONTROL_SHARD && arrival.attach.is_none() => {
                self.control.try_send(arrival).map_err(|error| error.into_inner().peer)
            }
            None => return Err((arrival.peer, RefusalCode::NoSuchShard)),
        };
        delivered.map_err(|peer| (peer, RefusalCode::Overloaded))
    }
}

fn overloaded(detail: &str) -> Refusal {
    Refusal { code: RefusalCode::Overloaded, detail: detail.into() }
}

impl Pending {
    /// Takes what has arrived. `None` while the handshake goes on.
    fn advance(&mut self, terms: &Terms) -> Option<End> {
        loop {
            match self.try_advance(terms) {
                Ok(None) if self.peer.tls.as_ref().is_some_and(|session| session.has_input()) => {}
                other => return other.unwrap_or_else(|refusal| Some(End::Refused(refusal))),
            }
        }
    }

    /// A connection's first byte shows whether it speaks TLS.
    fn begin(&mut self, first: u8, terms: &Terms) -> Result<(), Refusal> {
        self.has_begun = true;
        let config = terms.auth_table.lock().tls.clone();
        match config {
            Some(config) if first == tls::FIRST_BYTE => {
                self.peer.tls =
                    Some(tls::Session::accept(config).map_err(|_| RefusalCode::Overloaded)?);
                Ok(())
            }
            None if first == tls::FIRST_BYTE => {
                Err(FrameError::Invalid("the host speaks TLS, and the node has no --tls-cert")
                    .into())
            }
            _ => terms.takes_plain.then_some(()).ok_or(RefusalCode::TlsRequired.into()),
        }
    }

    fn try_advance(&mut self, terms: &Terms) -> Result<Option<End>, Refusal> {
        if !self.has_begun && self.peer.caller.address.is_some() {
            let mut first = [0];
            match rustix::net::recv(
                &self.peer.socket,
                &mut first,
                RecvFlags::DONTWAIT | RecvFlags::PEEK,
            ) {
                Ok((1, _)) => self.begin(first[0], terms)?,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                _ => return Ok(Some(End::Left)),
            }
        }
        loop {
            let (had, wanted) = (self.frame.len(), Header::bytes_wanted(&self.frame)?);
            FrameError::check_limit("a handshake frame", wanted as u64, MAX_HANDSHAKE_FRAME)?;
            if had == wanted {
                break;
            }
            self.frame.resize(wanted, 0);
            let received = self.peer.read(&mut self.frame[had..]);
            self.frame.truncate(had + received.as_ref().map_or(0, |&count| count));
            match received {
                Ok(1..) => {}
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    return Ok(None);
                }
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    let (cause, remedy) = tls::cause(&error);
                    return Ok(Some(End::Failed(cause, format!("{error}; {remedy}"))));
                }
                _ if had == 0 => return Ok(Some(End::Left)),
                _ => return Err(FrameError::Truncated.into()),
            }
        }
        let frame = std::mem::take(&mut self.frame);
        if let Some(handshake) = self.challenged.take() {
            let host =
                handshake.finish(&frame, |id| terms.auth_table.lock().tokens.get(id).cloned());
            return Ok(Some(End::Proved(Box::new(host?))));
        }
        match Message::decode(&frame, &mut Vec::new())? {
            Message::LinkQuery if !self.has_offers && self.attach.is_none() => {
                self.has_offers = true;
                let offers = self::frame(&Message::Offers(terms.offers.load().to_vec()));
                Ok((!self.peer.send_now(&offers)).then_some(End::Left))
            }
            Message::Attach(endpoint) if self.attach.is_none() && self.peer.tls.is_none() => {
                self.attach = Some((endpoint, frame));
                Ok(None)
            }
            _ => self.challenge(&frame),
        }
    }

    fn challenge(&mut self, hello: &[u8]) -> Result<Option<End>, Refusal> {
        // Or a process on a host's machine could pose as the node by relaying to it over TCP.
        if self.peer.caller.address.is_none()
            != self.attach.as_ref().is_some_and(|(end, _)| end.link == Link::Shm)
        {
            let rule = "shared memory, and nothing else, is set up on the Unix socket";
            return Err(FrameError::Invalid(rule).into());
        }
        let (mut nonce, mut challenge) = ([0; 32], Vec::new());
        getrandom::fill(&mut nonce).map_err(|_| RefusalCode::Overloaded)?;
        let handshake = self.challenged.insert(NodeHandshake::start(hello, nonce, &mut challenge)?);
        self.attach.iter().for_each(|(_, frame)| handshake.cover(frame));
        Ok((!self.peer.send_now(&challenge)).then_some(End::Left))
    }
}
