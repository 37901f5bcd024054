//! A host's connection, before any link has it.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

use kvdock_links::tls::Session;
use kvdock_proto::handshake::Authenticated;
use kvdock_proto::{Endpoint, Message, Refusal};
use rustix::net::{RecvFlags, SendFlags, recvmsg, sendmsg};

use crate::common::caller::Caller;

#[derive(Debug)]
pub(crate) struct Peer {
    pub socket: OwnedFd,
    pub tls: Option<Box<Session>>,
    pub caller: Caller,
}

/// A host that has proved its token.
#[derive(Debug)]
pub(crate) struct Arrival {
    pub peer: Peer,
    pub host: Authenticated,
    /// The host's end of the link that it wants in place of this socket.
    pub attach: Option<Endpoint>,
}

impl Peer {
    pub fn new(socket: OwnedFd, address: Option<SocketAddr>) -> Self {
        Self { socket, tls: None, caller: Caller { address, credential: None } }
    }

    pub fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    /// It does not wait. Zero bytes is the end of the stream.
    pub fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let (socket, flags) = (self.socket.as_fd(), RecvFlags::DONTWAIT);
        match &mut self.tls {
            Some(session) => session.read(socket, into),
            None => Ok(recvmsg(socket, into, &mut Default::default(), flags)?.bytes),
        }
    }

    pub fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(from)])
    }

    /// It does not wait. What it takes may need a [flush](Self::flush).
    pub fn write_vectored(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let (socket, flags) = (self.socket.as_fd(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        match &mut self.tls {
            Some(session) => session.write(socket, from),
            None => Ok(sendmsg(socket, from, &mut Default::default(), flags)?),
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.tls.as_mut().map_or(Ok(()), |session| session.flush(self.socket.as_fd()))
    }

    /// Sends a small frame without waiting. False unless all of it went.
    pub fn send_now(&mut self, frame: &[u8]) -> bool {
        self.write(frame).is_ok_and(|sent| sent == frame.len())
    }

    /// Says why the connection ends, if the host is listening.
    pub fn tell(&mut self, refusal: &Refusal) {
        self.send_now(&frame(&Message::Refusal(refusal.clone())));
    }
}

pub(crate) fn frame(message: &Message<'_>) -> Vec<u8> {
    let mut frame = Vec::new();
    message.encode(&mut frame);
    frame
}
