//! Drained connections whose last reply is still on its way. Closing one that has unread requests
//! would reset it, and lose that reply.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use kvdock_core::stream::Closed;
use kvdock_proto::{Message, RefusalCode};
use rustix::net::getpeername;

use crate::net::peer::{Peer, frame};

const LONGEST: Duration = Duration::from_secs(10);

/// Each with what it has not taken yet of the node's reason.
#[derive(Debug, Default)]
pub(crate) struct GracefulClose(Vec<(Peer, Vec<u8>, Instant)>);

impl GracefulClose {
    /// Tells the host why its connection ends, if that can be done.
    pub fn part(&mut self, mut peer: Peer, closed: Closed) {
        match closed.refusal.filter(|_| closed.can_tell_host) {
            Some(refusal) if refusal.code == RefusalCode::ShuttingDown => {
                let mut reason = frame(&Message::Refusal(refusal));
                if is_on_its_way(&mut peer, &mut reason) {
                    self.0.push((peer, reason, Instant::now()));
                }
            }
            Some(refusal) => peer.tell(&refusal),
            None => {}
        }
    }

    /// Closes those that are done. True if some are left.
    pub fn sweep(&mut self) -> bool {
        self.0.retain_mut(|(peer, reason, since)| {
            since.elapsed() < LONGEST && is_on_its_way(peer, reason)
        });
        !self.0.is_empty()
    }
}

fn is_on_its_way(peer: &mut Peer, reason: &mut Vec<u8>) -> bool {
    if !reason.is_empty() {
        reason.drain(..peer.write(reason).unwrap_or(0));
    }
    let (is_flushed, mut queued) = (peer.flush().is_ok(), 0 as libc::c_int);
    // SAFETY: the socket is open, and this request writes one `int`.
    unsafe { libc::ioctl(peer.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
    // A connection that has been reset keeps its count, and loses its peer.
    (queued > 0 || !is_flushed || !reason.is_empty()) && getpeername(&peer.socket).is_ok()
}
