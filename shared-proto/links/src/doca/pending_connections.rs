//! Ties a server's connections to links. Any process on the host can connect, so one counts only
//! once it has shown a ticket.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::channel::{Channel, Peer};
use super::engine::RETRY;
use super::wire::Ticket;

const TIME_FOR_TICKET: Duration = Duration::from_secs(5);
/// Besides one for each ticket that is out.
const MOST_STRANGERS: usize = 16;

#[derive(Debug, Default)]
pub(super) struct PendingConnections {
    tickets: HashMap<Ticket, u64>,
    admitted: HashMap<Peer, u64>,
    /// With their deadlines, oldest first.
    strangers: VecDeque<(Peer, Instant)>,
    unwanted: Vec<Peer>,
}

impl PendingConnections {
    pub fn expect(&mut self, ticket: Ticket, link: u64) {
        self.tickets.insert(ticket, link);
    }

    pub fn connected(&mut self, peer: Peer) {
        self.strangers.push_back((peer, Instant::now() + TIME_FOR_TICKET));
    }

    /// Gives its link, if it had one.
    pub fn disconnected(&mut self, peer: Peer) -> Option<u64> {
        self.strangers.retain(|&(other, _)| other != peer);
        self.unwanted.retain(|&other| other != peer);
        self.admitted.remove(&peer)
    }

    pub fn link_of(&self, peer: Peer) -> Option<u64> {
        self.admitted.get(&peer).copied()
    }

    /// Takes a stranger's first message, and gives the link whose ticket that is.
    pub fn admit(&mut self, peer: Peer, message: &[u8]) -> Option<u64> {
        self.strangers.remove(self.strangers.iter().position(|&(other, _)| other == peer)?);
        let link = self.tickets.remove(message);
        match link {
            Some(link) => _ = self.admitted.insert(peer, link),
            None => self.unwanted.push(peer),
        }
        link
    }

    /// A link has ended.
    pub fn dismiss(&mut self, ticket: &Ticket, peer: Option<Peer>) {
        self.tickets.remove(ticket);
        self.unwanted.extend(peer.filter(|peer| self.admitted.remove(peer).is_some()));
    }

    /// Disconnects those that should go.
    ///
    /// # Safety
    /// The server has been running since this was made, and this has heard all of its events.
    pub unsafe fn sweep(&mut self, server: &Channel) {
        while let Some(&(peer, deadline)) = self.strangers.front()
            && (self.strangers.len() > MOST_STRANGERS + self.tickets.len()
                || deadline <= Instant::now())
        {
            self.strangers.pop_front();
            self.unwanted.push(peer);
        }
        // SAFETY: by the caller's promise, each is still connected.
        self.unwanted.retain(|&peer| !unsafe { server.disconnect(peer) });
    }

    /// How long until the next sweep is due.
    pub fn nap(&self) -> Option<Duration> {
        if !self.unwanted.is_empty() {
            return Some(RETRY);
        }
        self.strangers.front().map(|(_, end)| end.saturating_duration_since(Instant::now()))
    }
}
