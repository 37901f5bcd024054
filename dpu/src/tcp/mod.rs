//! The TCP link: one thread authenticates connections, and hands each to its shard's thread.

mod acceptor;
mod driver;
mod epoll;
mod transfer;
mod uring;
mod worker;

use std::net::{SocketAddr, TcpStream};

use kvdock_proto::{Message, Refusal};
use rustix::net::SendFlags;

pub(crate) use self::acceptor::Acceptor;
pub(crate) use self::worker::{Worker, WorkerReport};

/// A host's connection.
#[derive(Debug)]
struct Peer {
    socket: TcpStream,
    address: SocketAddr,
}

impl Peer {
    /// Sends a small frame without waiting. False unless all of it went.
    fn send_now(&self, frame: &[u8]) -> bool {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        rustix::net::send(&self.socket, frame, flags) == Ok(frame.len())
    }

    /// Says why the connection ends, if the host is listening.
    fn tell(&self, refusal: &Refusal) {
        let mut frame = Vec::new();
        Message::Refusal(refusal.clone()).encode(&mut frame);
        self.send_now(&frame);
    }
}
