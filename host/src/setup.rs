//! The steps that open a connection. They run on a Tokio runtime, and leave a plain non-blocking
//! socket, which the data path polls by itself.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use kvdock_links::tls;
use kvdock_proto::{Welcome, defaults};
use tokio::net::{TcpStream, lookup_host};

use crate::direct::Direct;
use crate::readiness::wait;
use crate::router::{FrameReader, Handshake, Step, Stream, written};
use crate::socket::Socket;
use crate::{Error, Options};

/// Connects over TCP, or TLS if the options say so.
pub(crate) async fn connect(
    options: &Options,
    address: &str,
    timeout: Duration,
) -> Result<Socket, Error> {
    let socket = connect_tcp(address, timeout).await;
    let socket = socket
        .map_err(|error| Error::Unreachable(format!("cannot connect to {address:?}: {error}")))?;
    let Some(tls) = &options.tls else { return Ok(Socket::Plain(socket)) };
    let with_port = address.rsplit_once(':').filter(|_| !address.ends_with(']'));
    let host = with_port.map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    // The files are read each time, so a renewed certificate needs no restart.
    let session = tls.config().and_then(|config| tls::Session::connect(config, host));
    Ok(Socket::Tls(socket, session.map_err(|error| Error::Tls(error.to_string()))?))
}

/// Takes the first of the server's addresses that answers.
async fn connect_tcp(server: &str, timeout: Duration) -> io::Result<OwnedFd> {
    let started = Instant::now();
    let addresses: Vec<SocketAddr> = match server.contains(':') {
        true => lookup_host(server).await?.collect(),
        false => lookup_host((server, defaults::PORT)).await?.collect(),
    };
    let mut failure = io::Error::new(ErrorKind::NotFound, "the name has no address");
    for (left, address) in (1..=addresses.len()).rev().zip(addresses) {
        // An address that is silent must leave time for the others.
        let share = timeout.saturating_sub(started.elapsed()) / left.try_into().unwrap_or(u32::MAX);
        match tokio::time::timeout(share, TcpStream::connect(address)).await {
            Ok(Ok(stream)) if stream.local_addr()? != address => {
                stream.set_nodelay(true)?;
                return Ok(stream.into_std()?.into());
            }
            // Dialling a local port that nobody listens on can connect a socket to itself, which
            // would keep the node from getting its port back.
            Ok(Ok(_)) => failure = ErrorKind::ConnectionRefused.into(),
            Ok(Err(error)) => failure = error,
            Err(_) => failure = io::Error::new(ErrorKind::TimedOut, "connection timed out"),
        }
    }
    Err(failure)
}

/// With `direct`, the welcome comes over that link, which shows that it works.
pub(crate) async fn shake_hands(
    mut socket: Socket,
    mut handshake: Handshake,
    mut direct: Option<Box<Direct>>,
) -> Result<(Socket, Welcome), Error> {
    loop {
        match handshake.advance(&mut socket)? {
            Step::Waiting { wants_write } => wait(&mut socket, wants_write).await?,
            Step::Attached(details) => {
                let mut direct = direct.take().ok_or(Error::Internal)?;
                direct.end().connect(&details).map_err(|error| Error::Link(error.to_string()))?;
                socket = Socket::Direct(direct);
            }
            Step::Welcomed(welcome) => return Ok((socket, welcome)),
        }
    }
}

pub(crate) async fn send(socket: &mut Socket, mut frames: &[u8]) -> Result<(), Error> {
    while !frames.is_empty() {
        match written(socket.write(&[IoSlice::new(frames)]))? {
            0 => wait(socket, true).await?,
            count => frames = &frames[count..],
        }
    }
    Ok(())
}

pub(crate) async fn receive(
    socket: &mut Socket,
    frames: &mut FrameReader,
) -> Result<Vec<u8>, Error> {
    loop {
        if let Some(frame) = frames.read(socket, None)? {
            return Ok(frame.into());
        }
        wait(socket, false).await?;
    }
}

pub(crate) fn nonce() -> Result<[u8; 32], Error> {
    let mut nonce = [0; 32];
    getrandom::fill(&mut nonce)
        .map_err(|error| Error::Setup(format!("no random bytes: {error}")))?;
    Ok(nonce)
}
