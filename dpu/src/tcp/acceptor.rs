//! Accepts connections and runs their handshakes, away from the data path.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use kvdock_proto::handshake::{Authenticated, NodeHandshake};
use kvdock_proto::{FrameError, Header, Refusal, RefusalCode, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, sockopt};

use super::Peer;
use super::worker::Inbox;
use crate::doorbell::Doorbell;
use crate::throttle::Throttle;

/// Past this many unfinished handshakes the oldest is dropped, so that idlers shut nobody out.
const MAX_PENDING: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HANDSHAKE_FRAME: u64 = 1024;
/// So that a flood of connections cannot push out one that has not had its turn.
const ACCEPTS_PER_ROUND: usize = 64;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// A connection that has not proved a credential yet.
#[derive(Debug)]
struct Pending {
    peer: Peer,
    since: Instant,
    frame: Vec<u8>,
    challenged: Option<NodeHandshake>,
}

/// How a handshake ends.
enum End {
    Proved(Box<Authenticated>),
    Refused(Refusal),
    /// The peer went away between frames, as a port check does.
    Left,
}

#[derive(Debug)]
pub(crate) struct Acceptor {
    listener: TcpListener,
    stop: Doorbell,
    tokens: Vec<Token>,
    shards: Vec<Inbox>,
    pending: VecDeque<Pending>,
    warnings: Throttle,
}

impl Acceptor {
    pub fn new(
        listener: TcpListener,
        stop: Doorbell,
        tokens: Vec<Token>,
        shards: Vec<Inbox>,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        // A whole fleet connects at once after a restart. The kernel lowers this to its limit.
        rustix::net::listen(&listener, i32::MAX)?;
        let (pending, warnings) = (VecDeque::new(), Throttle::new());
        Ok(Self { listener, stop, tokens, shards, pending, warnings })
    }

    /// Runs until the stop bell rings.
    pub fn run(mut self) {
        let mut may_accept = true;
        loop {
            let ready = self.wait(may_accept);
            if ready[0] {
                return;
            }
            for (mut pending, &is_ready) in
                std::mem::take(&mut self.pending).into_iter().zip(&ready[2..])
            {
                let end = if is_ready { pending.advance(&self.tokens) } else { None };
                let is_late = pending.since.elapsed() > HANDSHAKE_TIMEOUT;
                match end.or_else(|| is_late.then(|| End::Refused(RefusalCode::Stalled.into()))) {
                    Some(end) => self.finish(pending.peer, end),
                    None => self.pending.push_back(pending),
                }
            }
            may_accept = !ready[1] || self.accept();
        }
    }

    /// Which are ready of the stop bell, the listener and each pending connection.
    fn wait(&self, may_accept: bool) -> Vec<bool> {
        let listening = if may_accept { PollFlags::IN } else { PollFlags::empty() };
        let mut polled =
            vec![PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&self.listener, listening)];
        polled.extend(self.pending.iter().map(|p| PollFd::new(&p.peer.socket, PollFlags::IN)));
        // After a failure, such as a signal, nothing is ready and the loop comes round again.
        let _ = poll(&mut polled, Some(&TICK));
        polled.iter().map(|fd| !fd.revents().is_empty()).collect()
    }

    /// False if the listener should rest, because trying again at once would fail the same way.
    fn accept(&mut self) -> bool {
        for _ in 0..ACCEPTS_PER_ROUND {
            let (socket, address) = match self.listener.accept() {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    let remedy = "if files ran out, raise `ulimit -n`";
                    self.warnings.warn(format_args!("cannot accept a host: {error}; {remedy}"));
                    return self.drop_oldest();
                }
            };
            if self.pending.len() == MAX_PENDING {
                self.drop_oldest();
            }
            if tune(&socket).is_ok() {
                let (peer, since) = (Peer { socket, address }, Instant::now());
                self.pending.push_back(Pending {
                    peer,
                    since,
                    frame: Vec::new(),
                    challenged: None,
                });
            }
        }
        true
    }

    fn drop_oldest(&mut self) -> bool {
        let Some(oldest) = self.pending.pop_front() else { return false };
        let detail = "too many connections have not finished their handshake".into();
        self.finish(oldest.peer, End::Refused(Refusal { code: RefusalCode::Stalled, detail }));
        true
    }

    fn finish(&mut self, peer: Peer, end: End) {
        let (peer, refusal) = match end {
            End::Left => return,
            End::Refused(refusal) => (peer, refusal),
            End::Proved(host) => match self.shards.get(usize::from(host.hello().shard)) {
                None => (peer, RefusalCode::NoSuchShard.into()),
                Some(inbox) => match inbox.deliver(peer, host) {
                    Ok(()) => return,
                    Err(peer) => (peer, RefusalCode::Overloaded.into()),
                },
            },
        };
        peer.tell(&refusal);
        self.warnings.warn(format_args!("refused {}: {refusal}", peer.address));
    }
}

impl Pending {
    /// Takes what has arrived. `None` while the handshake goes on.
    fn advance(&mut self, tokens: &[Token]) -> Option<End> {
        self.try_advance(tokens).unwrap_or_else(|refusal| Some(End::Refused(refusal)))
    }

    fn try_advance(&mut self, tokens: &[Token]) -> Result<Option<End>, Refusal> {
        loop {
            let (had, wanted) = (self.frame.len(), Header::bytes_wanted(&self.frame)?);
            FrameError::check_limit("a handshake frame", wanted as u64, MAX_HANDSHAKE_FRAME)?;
            if had == wanted {
                break;
            }
            self.frame.resize(wanted, 0);
            let received =
                rustix::net::recv(&self.peer.socket, &mut self.frame[had..], RecvFlags::DONTWAIT);
            self.frame.truncate(had + received.map_or(0, |(count, _)| count));
            match received {
                Ok((1.., _)) => {}
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                _ if had == 0 => return Ok(Some(End::Left)),
                _ => return Err(FrameError::Truncated.into()),
            }
        }
        let frame = std::mem::take(&mut self.frame);
        if let Some(handshake) = self.challenged.take() {
            let host =
                handshake.finish(&frame, |id| tokens.iter().find(|t| t.id() == *id).cloned());
            return Ok(Some(End::Proved(Box::new(host?))));
        }
        let (mut nonce, mut challenge) = ([0; 32], Vec::new());
        getrandom::fill(&mut nonce).map_err(|_| RefusalCode::Overloaded)?;
        self.challenged = Some(NodeHandshake::start(&frame, nonce, &mut challenge)?);
        Ok((!self.peer.send_now(&challenge)).then_some(End::Left))
    }
}

/// Replies go out at once, and a host that vanishes while idle is found within a minute.
fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(30))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10))?;
    Ok(sockopt::set_tcp_keepcnt(socket, 3)?)
}
