//! The descriptors that a driver waits on.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use kvdock_proto::defaults;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use crate::engine::Stream;
use crate::{Error, Options};

/// A TCP connection that never blocks.
#[derive(Debug)]
pub(crate) struct Socket(TcpStream);

/// Connects to the first of the server's addresses that answers.
pub(crate) fn connect(options: &Options) -> Result<Socket, Error> {
    let server = options.server.as_str();
    let unreachable = |error| Error::Unreachable(format!("cannot connect to {server:?}: {error}"));
    let started = Instant::now();
    let addresses = match server.to_socket_addrs() {
        Err(_) if !server.contains(':') => (server, defaults::PORT).to_socket_addrs(),
        resolved => resolved,
    };
    let mut addresses = addresses.map_err(unreachable)?;
    let mut failure = io::Error::new(ErrorKind::NotFound, "the name has no address");
    while let Some(address) = addresses.next() {
        // An address that is silent must leave time for the others.
        let shares = u32::try_from(addresses.len() + 1).unwrap_or(u32::MAX);
        let timeout = options.connect_timeout.saturating_sub(started.elapsed()) / shares;
        match TcpStream::connect_timeout(&address, timeout).and_then(Socket::new) {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = error,
        }
    }
    Err(unreachable(failure))
}

impl Socket {
    fn new(stream: TcpStream) -> io::Result<Self> {
        // Dialling a local port that nobody listens on can connect a socket to itself, which
        // would keep the node from getting its port back.
        if stream.local_addr()? == stream.peer_addr()? {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self(stream))
    }
}

impl Stream for Socket {
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.read_vectored(into)
    }

    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        // The program that the shim is part of may not ignore SIGPIPE.
        Ok(sendmsg(&self.0, from, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that is readable from when it is rung until it is cleared.
#[derive(Debug)]
pub(crate) struct Doorbell {
    button: UnixStream,
    bell: UnixStream,
}

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        let (button, bell) = UnixStream::pair()?;
        button.set_nonblocking(true)?;
        bell.set_nonblocking(true)?;
        Ok(Self { button, bell })
    }

    pub fn ring(&self) {
        // It fails only if it is full, and then it is readable anyway.
        let _ = (&self.button).write(&[1]);
    }

    pub fn clear(&self) {
        let _ = (&self.bell).read(&mut [0; 512]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
