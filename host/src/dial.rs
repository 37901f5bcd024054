//! Finds the best link to a node, and opens a session on it. All of this blocks.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use kvdock_links::{ControlSocket, absence, doca, rdma, shm, tls};
use kvdock_proto::handshake::HostHandshake;
use kvdock_proto::{Endpoint, Header, Limits, Link, Message, RefusalCode, Resume, Token, Welcome};
use rustix::event::{PollFd, PollFlags, poll};

use crate::completion::lock;
use crate::direct::Direct;
use crate::engine::Stream;
use crate::shunned::Shunned;
use crate::socket::{self, Socket};
use crate::{Error, Options};

/// Fastest first.
pub(crate) const PREFERENCE: [Link; 4] = [Link::Shm, Link::Doca, Link::Rdma, Link::Tcp];

#[derive(Debug)]
pub(crate) enum Dialed {
    /// With the token and the nonce for its handshake.
    Plain(Socket, Token, [u8; 32]),
    Open(Socket, Welcome),
}

#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub address: String,
    pub shard: u16,
    pub resume: Option<Resume>,
}

/// What a client's lanes share.
#[derive(Debug)]
pub(crate) struct Dialer {
    pub options: Arc<Options>,
    /// The last that its file held, which may be in the middle of being replaced.
    token: Mutex<Token>,
    /// Spreads connections over a node's ports.
    turn: AtomicUsize,
    shunned: Arc<Shunned>,
    passed_over: Mutex<Vec<String>>,
}

impl Dialer {
    pub fn new(options: Arc<Options>) -> Self {
        let (shunned, passed_over) = Default::default();
        // Hosts with one connection each must not all take the first port.
        let turn = AtomicUsize::new(getrandom::u32().unwrap_or(0) as usize);
        Self { token: options.token.clone().into(), options, turn, shunned, passed_over }
    }

    pub fn token(&self) -> Token {
        let (found, mut token) = (self.options.reread_token(), lock(&self.token));
        found.into_iter().for_each(|found| *token = found);
        token.clone()
    }

    /// Why the latest connection did not take a better link that was on offer.
    pub fn passed_over(&self) -> Vec<String> {
        lock(&self.passed_over).clone()
    }

    pub fn dial(&self, &Target { ref address, shard, resume }: &Target) -> Result<Dialed, Error> {
        let (started, forced) = (Instant::now(), self.options.link);
        let left = || self.options.connect_timeout.saturating_sub(started.elapsed());
        let connect = || connect(&self.options, address, left());
        let mut tcp = connect()?;
        // Over TLS the query also shows what is wrong with a certificate.
        if forced == Some(Link::Tcp) && self.options.tls.is_none() {
            return Ok(Dialed::Plain(tcp, self.token(), nonce()?));
        }
        let (offers, mut reasons) = (self.ranked(ask(&mut tcp, left())?), Vec::new());
        let (mut spare, count) = (Some(tcp), offers.len());
        for (at, offer) in offers.into_iter().enumerate() {
            if let Some(reason) = self.reason_to_skip(&offer).filter(|_| forced.is_none()) {
                reasons.push(reason);
                continue;
            }
            // What comes after needs time too, and the engine must hear the cause before it gives up.
            let is_last = forced.is_some() && at + 1 == count;
            let patience = if is_last { left() * 9 / 10 } else { left() / 2 };
            let socket = match offer.link {
                Link::Shm => connect_locally(&offer),
                _ => Ok(spare.take().map_or_else(connect, Ok)?),
            };
            match socket.and_then(|socket| self.attach(socket, &offer, (shard, resume), patience)) {
                Ok((socket, welcome)) => {
                    *lock(&self.passed_over) = reasons;
                    return Ok(Dialed::Open(socket, welcome));
                }
                // The node would say the same on any link.
                Err(Error::Refused(refusal)) if refusal.code != RefusalCode::LinkFailed => {
                    return Err(refusal.into());
                }
                Err(error) => reasons.push(self.shun(&offer, &error)),
            }
        }
        reasons.dedup();
        if let Some(link) = forced.filter(|&link| link != Link::Tcp) {
            let why = reasons
                .pop()
                .unwrap_or_else(|| format!("{}: the node does not offer it", link.name()));
            return Err(Error::Link(why));
        }
        *lock(&self.passed_over) = reasons;
        Ok(Dialed::Plain(spare.map_or_else(connect, Ok)?, self.token(), nonce()?))
    }

    fn ranked(&self, mut offers: Vec<Endpoint>) -> Vec<Endpoint> {
        let is_wanted =
            |link| link != Link::Tcp && self.options.link.is_none_or(|forced| forced == link);
        // The others carry blocks in the clear.
        let is_private = |link| link == Link::Shm || self.options.tls.is_none();
        offers.retain(|offer| is_wanted(offer.link) && is_private(offer.link));
        offers.sort_by_key(|offer| PREFERENCE.iter().position(|&link| link == offer.link));
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        for ports in offers.chunk_by_mut(|one, other| one.link == other.link) {
            ports.rotate_left(turn % ports.len());
            // Even when the link is forced, one that has just failed comes last.
            ports.sort_by_key(|offer| self.reason_to_skip(offer).is_some());
        }
        offers
    }

    fn reason_to_skip(&self, offer: &Endpoint) -> Option<String> {
        let failure = self.shunned.reason(offer);
        failure.or_else(|| absence(offer.link).map(|why| format!("{}: {why}", offer.link.name())))
    }

    fn shun(&self, offer: &Endpoint, error: &Error) -> String {
        let why = match error {
            Error::Link(why) | Error::Lost(why) => why.clone(),
            other => other.to_string(),
        };
        // Attaching to shared memory fails at once if it fails at all.
        if offer.link != Link::Shm {
            self.shunned.add(offer, &why);
        }
        format!("{}: {why}", offer.link.name())
    }

    /// The welcome comes over the new link, which shows that it works.
    fn attach(
        &self,
        mut socket: Socket,
        offer: &Endpoint,
        (shard, resume): (u16, Option<Resume>),
        patience: Duration,
    ) -> Result<(Socket, Welcome), Error> {
        let (link, started) = (offer.link, Instant::now());
        let left = || patience.saturating_sub(started.elapsed());
        let control_socket =
            Arc::new(ControlSocket::new(socket.as_fd().try_clone_to_owned().map_err(failed)?));
        let (mut end, details) = match link {
            Link::Shm => shm::dial(&control_socket).map(|end| (end, offer.details.clone())),
            Link::Doca => doca::dial(self.options.doca_device.as_deref(), &control_socket),
            _ => rdma_devices().dial(&self.options.rdma_devices, &offer.details),
        }
        .map_err(failed)?;

        let (mut attach, mut out, token) = (Vec::new(), Vec::new(), self.token());
        Message::Attach(Endpoint { link, details }).encode(&mut attach);
        let mut handshake =
            HostHandshake::start(token, shard, Limits::WIDEST, resume, nonce()?, &mut out);
        handshake.cover(&attach);
        send(&mut socket, &[attach, std::mem::take(&mut out)].concat())?;
        let challenge = receive(&mut socket, left())?;
        handshake.handle_frame(&challenge, &mut out).map_err(Error::from_handshake)?;
        send(&mut socket, &out)?;
        match Message::decode(&receive(&mut socket, left())?, &mut Vec::new())
            .map_err(Error::from_frame)?
        {
            Message::Attach(answer) if answer.link == link => {
                end.connect(&answer.details).map_err(failed)?
            }
            other => return Err(unexpected(other)),
        }
        let direct = Direct::new(offer.clone(), self.shunned.clone(), end, control_socket);
        let mut socket = Socket::Direct(Box::new(direct));
        let welcome = handshake.handle_frame(&receive(&mut socket, left())?, &mut out);
        let welcome = welcome.map_err(Error::from_handshake)?.ok_or(Error::Impostor)?;
        Ok((socket, welcome))
    }
}

/// A process's clients share these, so that a buffer is registered once. A forked child must
/// neither use nor close its parent's.
fn rdma_devices() -> Arc<rdma::Devices> {
    type ByProcess = BTreeMap<u32, Arc<rdma::Devices>>;
    static ALL: LazyLock<ArcSwap<ByProcess>> = LazyLock::new(ArcSwap::default);
    let process = std::process::id();
    ALL.rcu(|all| {
        let mut all = ByProcess::clone(all);
        all.entry(process).or_default();
        all
    });
    ALL.load()[&process].clone()
}

/// Connects over TCP, or TLS if the options say so.
pub(crate) fn connect(
    options: &Options,
    address: &str,
    patience: Duration,
) -> Result<Socket, Error> {
    let socket = socket::connect(address, patience)?;
    let Some(tls) = &options.tls else { return Ok(Socket::Plain(socket)) };
    let host = address
        .rsplit_once(':')
        .filter(|_| !address.ends_with(']'))
        .map_or(address, |(host, _)| host);
    // The files are read each time, so a renewed certificate needs no restart.
    let session = tls
        .config()
        .and_then(|config| tls::Session::connect(config, host.trim_matches(['[', ']'])));
    Ok(Socket::Tls(socket, session.map_err(|error| Error::Tls(error.to_string()))?))
}

fn ask(tcp: &mut Socket, patience: Duration) -> Result<Vec<Endpoint>, Error> {
    let mut query = Vec::new();
    Message::LinkQuery.encode(&mut query);
    send(tcp, &query)?;
    let answer = receive(tcp, patience).map_err(|error| match error {
        Error::Link(_) => Error::Unreachable("the node did not answer a connection".into()),
        other => other,
    })?;
    match Message::decode(&answer, &mut Vec::new()).map_err(Error::from_frame)? {
        Message::Offers(offers) => Ok(offers),
        other => Err(unexpected(other)),
    }
}

fn connect_locally(offer: &Endpoint) -> Result<Socket, Error> {
    let socket =
        shm::address(&offer.details).and_then(|address| UnixStream::connect_addr(&address));
    let socket =
        socket.and_then(|socket| socket.set_nonblocking(true).map(|()| OwnedFd::from(socket)));
    socket.map(Socket::Plain).map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused | ErrorKind::NotFound => {
            let name = String::from_utf8_lossy(shm::name(&offer.details));
            Error::Link(format!(
                "the node is on another machine, or its socket {name:?} is out of reach"
            ))
        }
        _ => failed(error),
    })
}

/// A new socket has room for these few bytes.
fn send(socket: &mut Socket, frames: &[u8]) -> Result<(), Error> {
    match socket.write(&[IoSlice::new(frames)]) {
        Ok(sent) if sent == frames.len() => Ok(()),
        other => Err(Error::Lost(other.map_or_else(|e| e.to_string(), |_| "it is full".into()))),
    }
}

/// One frame, and not a byte more.
pub(crate) fn receive(socket: &mut Socket, patience: Duration) -> Result<Vec<u8>, Error> {
    let (started, mut frame) = (Instant::now(), Vec::new());
    loop {
        let (had, wanted) = (frame.len(), Header::bytes_wanted(&frame).map_err(Error::from_frame)?);
        if had == wanted {
            return Ok(frame);
        }
        frame.resize(wanted, 0);
        let read = socket.read(&mut [IoSliceMut::new(&mut frame[had..])]);
        frame.truncate(had + read.as_ref().map_or(0, |&count| count));
        match read {
            Ok(0) => return Err(Error::Lost("the node closed it".into())),
            Ok(_) => {}
            Err(error)
                if error.kind() == ErrorKind::InvalidData && matches!(socket, Socket::Tls(..)) =>
            {
                return Err(Error::Tls(error.to_string()));
            }
            Err(error)
                if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                return Err(Error::Lost(error.to_string()));
            }
            Err(_) if started.elapsed() >= patience => {
                return Err(Error::Link("the node did not answer over it in time".into()));
            }
            Err(_) if socket.arm(false) => {}
            Err(_) => {
                let timeout =
                    patience.saturating_sub(started.elapsed()).min(Duration::from_secs(1));
                let mut polled: Vec<_> = socket.watched(false).collect();
                let _ = poll(&mut polled, timeout.try_into().ok().as_ref());
                let ready: Vec<PollFlags> = polled.iter().map(PollFd::revents).collect();
                socket.take_news(&mut ready.into_iter());
            }
        }
    }
}

pub(crate) fn unexpected(message: Message<'_>) -> Error {
    match message {
        Message::Refusal(refusal) => refusal.into(),
        _ => Error::Protocol("a node does not send this message now".into()),
    }
}

fn failed(error: io::Error) -> Error {
    Error::Link(error.to_string())
}

pub(crate) fn nonce() -> Result<[u8; 32], Error> {
    let mut nonce = [0; 32];
    getrandom::fill(&mut nonce)
        .map_err(|error| Error::Setup(format!("no random bytes: {error}")))?;
    Ok(nonce)
}
