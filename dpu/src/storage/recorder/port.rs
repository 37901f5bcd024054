//! The channels between a shard and the recorder.

use std::sync::mpsc::{self, TryRecvError};

use kvdock_cold::{ShardEnd, ToArchive, ToShard};
use kvdock_core::{Memory, Shard};
use tokio::sync::mpsc as bounded;

/// A shard's number, and its message. `None` says that it is stopping.
pub(super) type Incoming = (u16, Option<ToArchive>);

/// A shard's end of the channels.
#[derive(Debug)]
pub(crate) struct ShardPort {
    shard: u16,
    end: ShardEnd,
    up: bounded::Sender<Incoming>,
    down: mpsc::Receiver<ToShard>,
    is_leaving: bool,
    is_dismissed: bool,
}

impl ShardPort {
    pub(super) fn new(shard: u16, up: bounded::Sender<Incoming>) -> (Self, mpsc::Sender<ToShard>) {
        let ((sender, down), end) = (mpsc::channel(), ShardEnd::default());
        (Self { shard, end, up, down, is_leaving: false, is_dismissed: false }, sender)
    }

    /// True if it has left some messages for the next turn.
    pub fn pump(&mut self, shard: &mut Shard, memory: &mut impl Memory) -> bool {
        let receive = || {
            let received = self.down.try_recv();
            self.is_dismissed = matches!(received, Err(TryRecvError::Disconnected));
            received.ok()
        };
        let send = |message| match self.up.try_send((self.shard, Some(message))) {
            Err(bounded::error::TrySendError::Full((_, message))) => message,
            _ => None,
        };
        self.end.pump(shard, memory, receive, send)
    }

    /// True once the shard has answered the recorder's last message.
    pub fn leave(&mut self) -> bool {
        self.is_leaving = self.is_leaving || self.up.try_send((self.shard, None)).is_ok();
        self.is_dismissed
    }
}
