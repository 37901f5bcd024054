//! What a port and its ends share: one engine, one Comch server and one DMA context.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use super::channel::{Channel, Limits, Peer};
use super::copies::Copies;
use super::device::Representor;
use super::dma::Dma;
use super::engine::{ContextState, Engine, Event, RETRY};
use super::pending_connections::PendingConnections;
use super::random;
use super::stream::{Sender, Stream};
use super::wire::{self, Answer, Ticket};

/// The first request after a long silence waits for up to this long.
const LONGEST_POLL_GAP: Duration = Duration::from_micros(500);

#[derive(Debug)]
struct Connection {
    id: usize,
    ticket: Ticket,
    /// Set for as long as the connection is valid.
    peer: Option<Peer>,
    stream: Stream,
    wants_room: bool,
    is_closing: bool,
}

impl Connection {
    fn can_write(&self, server: &Channel) -> bool {
        self.peer.is_some() && self.stream.can_write() && server.pause().is_none()
    }
}

/// A link's key is never used again, unlike the caller's id, so late events find no one.
#[derive(Debug)]
pub(super) struct Hub {
    pub copies: Copies,
    server: Channel,
    engine: Rc<Engine>,
    name: CString,
    message: u32,
    pending_connections: PendingConnections,
    links: HashMap<u64, Connection>,
    last_key: u64,
    /// Links that wait for room, to write or to pay credits.
    stalled: BTreeSet<u64>,
    news: BTreeSet<u64>,
}

impl Hub {
    pub fn new(engine: Rc<Engine>, representor: Representor) -> io::Result<Self> {
        let copies = Copies::new(Dma::new(&engine, representor.device())?)?;
        let message = Limits::of(representor.device())?.message;
        let name = CString::new(format!("kvdock-{:016x}", u64::from_le_bytes(random()?)))?;
        let server = Channel::server(&engine, representor, &name)?;
        server.context.start("start a Comch server")?;
        let (pending_connections, links, stalled, news) = Default::default();
        Ok(Self {
            copies,
            server,
            engine,
            name,
            message,
            pending_connections,
            links,
            last_key: 0,
            stalled,
            news,
        })
    }

    /// Gives the new link's key, and the answer for its host.
    pub fn open(&mut self, id: usize, details: &[u8]) -> io::Result<(u64, Answer)> {
        let (message, ticket) = (wire::agree(details, self.message)?, random()?);
        self.pump();
        self.server.context.start("restart its Comch server")?;
        if self.server.context.state() != ContextState::Running {
            return Err(io::Error::other("the Comch server is restarting; connect again"));
        }
        self.last_key += 1;
        self.pending_connections.expect(ticket, self.last_key);
        let stream = Stream::new(message);
        let link =
            Connection { id, ticket, peer: None, stream, wants_room: false, is_closing: false };
        self.links.insert(self.last_key, link);
        Ok((self.last_key, Answer { message, ticket, server: self.name.clone() }))
    }

    pub fn close(&mut self, key: u64) {
        if let Some(link) = self.links.remove(&key) {
            self.pending_connections.dismiss(&link.ticket, link.peer);
            self.pump();
        }
    }

    pub fn read(&mut self, key: u64, into: &mut [u8]) -> io::Result<usize> {
        if !self.links[&key].stream.can_read() {
            self.pump();
        }
        let link = open_link(&mut self.links, key);
        let result = link.stream.read(into);
        link.stream.pay(sender(&mut self.server, key, link.peer));
        self.stalled.extend(link.stream.is_in_debt().then_some(key));
        result
    }

    pub fn write(&mut self, key: u64, from: &[u8]) -> io::Result<usize> {
        if !self.links[&key].can_write(&self.server) {
            self.pump();
        }
        let link = open_link(&mut self.links, key);
        link.stream.write(from, sender(&mut self.server, key, link.peer))
    }

    pub fn check(&self, key: u64) -> io::Result<()> {
        self.links[&key].stream.check()
    }

    /// True if the link has what it wants. Otherwise it will be in the news when it does.
    pub fn arm(&mut self, key: u64, wants: crate::Wants) -> bool {
        let link = open_link(&mut self.links, key);
        let is_ready = link.stream.check().is_err()
            || (wants.read && link.stream.can_read())
            || (wants.write && link.can_write(&self.server));
        link.wants_room = wants.write && !is_ready;
        self.stalled.extend(link.wants_room.then_some(key));
        is_ready
    }

    /// True if all that the link has written has gone. Otherwise it will be in the news then.
    pub fn drain(&mut self, key: u64) -> bool {
        let link = open_link(&mut self.links, key);
        link.is_closing = true;
        link.peer.is_none() || !link.stream.is_sending()
    }

    /// Takes in what has happened, and starts what can be started.
    pub fn pump(&mut self) {
        self.copies.submit(&mut self.news);
        let mut has_sent = false;
        self.engine.clone().progress(|event| {
            has_sent |= matches!(event, Event::Sent(..));
            self.handle(event);
        });
        self.server.resume(has_sent);
        self.copies.submit(&mut self.news);
        if self.server.context.state() == ContextState::Running {
            // SAFETY: it has heard every event, and is replaced whenever the server is not running.
            return unsafe { self.pending_connections.sweep(&self.server) };
        }
        // Its connections go with it. The next host to come starts it again.
        self.pending_connections = PendingConnections::default();
        let error = io::Error::new(ErrorKind::ConnectionAborted, "the Comch server has stopped");
        for (&key, link) in &mut self.links {
            link.peer = None;
            self.news.extend(link.stream.fail(&error).then_some(key));
        }
    }

    /// Gives the ids of the links with news. If there are none, news makes the signal readable.
    pub fn turn(&mut self) -> Vec<usize> {
        self.pump();
        self.stalled.retain(|&key| {
            let Some(link) = self.links.get_mut(&key) else { return false };
            link.stream.pay(sender(&mut self.server, key, link.peer));
            if link.stream.check().is_err() || (link.wants_room && link.can_write(&self.server)) {
                link.wants_room = false;
                self.news.insert(key);
            }
            link.wants_room || link.stream.is_in_debt()
        });
        let news = std::mem::take(&mut self.news);
        let ids: Vec<_> = news.iter().filter_map(|key| Some(self.links.get(key)?.id)).collect();
        if ids.is_empty() {
            let is_stopping = self.server.context.state() == ContextState::Stopping;
            let retry = (is_stopping || self.copies.needs_retry()).then_some(RETRY);
            let poll = (!self.links.is_empty()).then(|| self.engine.poll_gap(LONGEST_POLL_GAP));
            self.engine.arm(
                [retry, poll, self.server.pause(), self.pending_connections.nap()]
                    .into_iter()
                    .flatten()
                    .min(),
            );
        }
        ids
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Connected(peer) => self.pending_connections.connected(peer),
            Event::Disconnected(peer) => {
                let key = self.pending_connections.disconnected(peer);
                self.tell(key, |link| {
                    link.peer = None;
                    let cause = "the host has left Comch";
                    link.stream.fail(&io::Error::new(ErrorKind::ConnectionReset, cause))
                });
            }
            Event::Message(peer, message) => match self.pending_connections.link_of(peer) {
                Some(key) => self.tell(Some(key), |link| {
                    let could_read = link.stream.can_read();
                    let was_well = link.stream.check().is_ok();
                    link.stream.receive(message);
                    was_well
                        && (link.stream.can_read() != could_read || link.stream.check().is_err())
                }),
                None => {
                    let key = self.pending_connections.admit(peer, &message);
                    self.tell(key, |link| link.peer.replace(peer).is_none());
                }
            },
            Event::Sent(key, result) => self.tell(Some(key), |link| {
                let has_failed = result.is_err();
                link.stream.sent(result);
                has_failed || (link.is_closing && !link.stream.is_sending())
            }),
            Event::Copied(job, result) => self.copies.ended(job, result, &mut self.news),
        }
    }

    /// Changes a link, if it is still open. `change` says whether that is news.
    fn tell(&mut self, key: Option<u64>, change: impl FnOnce(&mut Connection) -> bool) {
        self.news.extend(key.filter(|key| self.links.get_mut(key).is_some_and(change)));
    }
}

fn open_link(links: &mut HashMap<u64, Connection>, key: u64) -> &mut Connection {
    links.get_mut(&key).expect("a link is closed only when its end is dropped")
}

/// `peer` is a link's, between two pumps.
fn sender(server: &mut Channel, key: u64, peer: Option<Peer>) -> impl Sender {
    // SAFETY: a pump takes a link's peer away when that stops being valid.
    move |message| peer.map_or(Ok(false), |peer| unsafe { server.send(peer, key, message) })
}
