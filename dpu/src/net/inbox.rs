//! Hands a host that has proved its token from the acceptor's thread to a shard's.

use std::sync::mpsc::{SyncSender, TrySendError};

use super::peer::{Arrival, Peer};
use crate::common::doorbell::Doorbell;

/// Dropping it drains the shard.
#[derive(Debug)]
pub(crate) struct Inbox {
    arrivals: SyncSender<Box<Arrival>>,
    doorbell: Doorbell,
}

impl Inbox {
    pub fn new(arrivals: SyncSender<Box<Arrival>>, doorbell: Doorbell) -> Self {
        Self { arrivals, doorbell }
    }

    /// Gives the connection back if the shard has too many waiting.
    pub fn deliver(&self, arrival: Arrival) -> Result<(), Peer> {
        let sent = self.arrivals.try_send(Box::new(arrival));
        self.doorbell.ring();
        sent.map_err(|(TrySendError::Full(arrival) | TrySendError::Disconnected(arrival))| {
            arrival.peer
        })
    }
}
