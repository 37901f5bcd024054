//! Finds the best link to a node, and opens a session on it. One thread does that for all of a
//! client's connections at once, so a slow node holds up neither a lane nor another dial. Only a
//! call that can block, to the resolver or to a device, borrows a thread from Tokio's pool.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use arc_swap::ArcSwap;
use kvdock_links::{ControlSocket, absence, doca, rdma, shm};
use kvdock_proto::{Endpoint, Link, Message, RefusalCode, Token, Welcome};
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::completion::lock;
use crate::direct::Direct;
use crate::link_backoff::LinkBackoff;
use crate::router::{Dial, FrameReader, Handshake, unexpected};
use crate::socket::Socket;
use crate::{Error, Options, setup};

/// Fastest first.
pub(crate) const PREFERENCE: [Link; 4] = [Link::Shm, Link::Doca, Link::Rdma, Link::Tcp];

pub(crate) type Dialed = Result<(Socket, Welcome), Error>;

/// What a client's lanes share.
#[derive(Debug)]
pub(crate) struct Dialer {
    pub options: Arc<Options>,
    /// The thread ends when this is dropped.
    tasks: UnboundedSender<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// The last that its file held, which may be in the middle of being replaced.
    token: Mutex<Token>,
    /// Spreads connections over a node's ports.
    turn: AtomicUsize,
    link_backoff: Arc<LinkBackoff>,
    passed_over: Mutex<Vec<String>>,
}

impl Dialer {
    pub fn new(options: Arc<Options>) -> io::Result<Self> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().build()?;
        let (tasks, mut incoming) = unbounded_channel();
        std::thread::Builder::new().name("kvdock-dial".into()).spawn(move || {
            runtime.block_on(async {
                while let Some(task) = incoming.recv().await {
                    tokio::spawn(task);
                }
            });
        })?;
        let (link_backoff, passed_over) = Default::default();
        // Hosts with one connection each must not all take the first port.
        let turn = AtomicUsize::new(getrandom::u32().unwrap_or(0) as usize);
        Ok(Self {
            token: options.token.clone().into(),
            options,
            tasks,
            turn,
            link_backoff,
            passed_over,
        })
    }

    /// Runs a task on the dialer's thread.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let _ = self.tasks.send(Box::pin(task));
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

    pub async fn dial(self: &Arc<Self>, dial: &Dial) -> Dialed {
        let dialed = timeout(self.options.connect_timeout, self.try_each_link(dial)).await;
        dialed.unwrap_or_else(|_| Err(Error::no_answer()))
    }

    async fn try_each_link(self: &Arc<Self>, dial: &Dial) -> Dialed {
        let (started, forced) = (Instant::now(), self.options.link);
        let left = || self.options.connect_timeout.saturating_sub(started.elapsed());
        // The router must hear the cause before it gives up.
        let connect = || setup::connect(&self.options, &dial.address, left() * 9 / 10);
        let mut tcp = connect().await?;
        let offers = match forced {
            Some(Link::Tcp) => Vec::new(),
            _ => self.ranked(ask_for_offers(&mut tcp).await?),
        };
        let (mut spare, count, mut reasons) = (Some(tcp), offers.len(), Vec::new());
        for (at, offer) in offers.into_iter().enumerate() {
            if let Some(reason) = self.reason_to_skip(&offer).filter(|_| forced.is_none()) {
                reasons.push(reason);
                continue;
            }
            let socket = match spare.take_if(|_| offer.link != Link::Shm) {
                Some(socket) => Ok(socket),
                None if offer.link == Link::Shm => connect_locally(&offer).await,
                None => Ok(connect().await?),
            };
            // What comes after needs time too.
            let is_last = forced.is_some() && at + 1 == count;
            let share = if is_last { left() * 9 / 10 } else { left() / 2 };
            let (own, wanted, dial) = (self.clone(), offer.clone(), dial.clone());
            let attach = async move {
                let late = || Error::Link("the node did not answer over it in time".into());
                timeout(share, own.attach(socket?, &wanted, &dial)).await.map_err(|_| late())?
            };
            // Opening, connecting and closing a device's queues can each block.
            let attached = match offer.link {
                Link::Shm => attach.await,
                _ => {
                    let attached = spawn_blocking(|| Handle::current().block_on(attach)).await;
                    attached.unwrap_or(Err(Error::Internal))
                }
            };
            match attached {
                Ok(opened) => {
                    *lock(&self.passed_over) = reasons;
                    return Ok(opened);
                }
                // The node would say the same on any link.
                Err(Error::Refused(refusal)) if refusal.code != RefusalCode::LinkFailed => {
                    return Err(refusal.into());
                }
                Err(error) => reasons.push(self.back_off(&offer, &error)),
            }
        }
        reasons.dedup();
        if let Some(link) = forced.filter(|&link| link != Link::Tcp) {
            let not_offered = || format!("{}: the node does not offer it", link.name());
            return Err(Error::Link(reasons.pop().unwrap_or_else(not_offered)));
        }
        *lock(&self.passed_over) = reasons;
        let socket = match spare {
            Some(socket) => socket,
            None => connect().await?,
        };
        setup::shake_hands(socket, self.handshake(dial, None)?, None).await
    }

    fn handshake(&self, dial: &Dial, attach: Option<Endpoint>) -> Result<Handshake, Error> {
        Ok(Handshake::new(self.token(), dial.shard, dial.resume, setup::nonce()?, attach))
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
        let failure = self.link_backoff.reason(offer);
        failure.or_else(|| absence(offer.link).map(|why| format!("{}: {why}", offer.link.name())))
    }

    fn back_off(&self, offer: &Endpoint, error: &Error) -> String {
        let why = match error {
            Error::Link(why) | Error::Lost(why) => why.clone(),
            other => other.to_string(),
        };
        // Attaching to shared memory fails at once if it fails at all.
        if offer.link != Link::Shm {
            self.link_backoff.add(offer, &why);
        }
        format!("{}: {why}", offer.link.name())
    }

    async fn attach(&self, socket: Socket, offer: &Endpoint, dial: &Dial) -> Dialed {
        let control_socket = socket.as_fd().try_clone_to_owned().map_err(failed)?;
        let control_socket = Arc::new(ControlSocket::new(control_socket));
        let (end, details) = match offer.link {
            Link::Shm => shm::dial(&control_socket).map(|end| (end, offer.details.clone())),
            Link::Doca => doca::dial(self.options.doca_device.as_deref(), &control_socket),
            _ => rdma_devices().dial(&self.options.rdma_devices, &offer.details),
        }
        .map_err(failed)?;
        let handshake = self.handshake(dial, Some(Endpoint { link: offer.link, details }))?;
        let direct = Direct::new(offer.clone(), self.link_backoff.clone(), end, control_socket);
        setup::shake_hands(socket, handshake, Some(Box::new(direct))).await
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

async fn ask_for_offers(tcp: &mut Socket) -> Result<Vec<Endpoint>, Error> {
    let mut query = Vec::new();
    Message::LinkQuery.encode(&mut query);
    setup::send(tcp, &query).await?;
    let answer = setup::receive(tcp, &mut FrameReader::new()).await?;
    match Message::decode(&answer, &mut Vec::new()).map_err(Error::from_frame)? {
        Message::Offers(offers) => Ok(offers),
        other => Err(unexpected(other)),
    }
}

async fn connect_locally(offer: &Endpoint) -> Result<Socket, Error> {
    let connect = async {
        let socket = UnixStream::connect_addr(&shm::address(&offer.details)?.into()).await?;
        Ok(Socket::Plain(OwnedFd::from(socket.into_std()?)))
    };
    connect.await.map_err(|error: io::Error| match error.kind() {
        ErrorKind::ConnectionRefused | ErrorKind::NotFound => {
            let name = String::from_utf8_lossy(shm::name(&offer.details));
            Error::Link(format!(
                "the node is on another machine, or its socket {name:?} is out of reach"
            ))
        }
        _ => failed(error),
    })
}

fn failed(error: io::Error) -> Error {
    Error::Link(error.to_string())
}
