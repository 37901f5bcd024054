//! TLS 1.3 over a TCP socket that never blocks. Payloads follow their frames, as on plain TCP.

#![deny(unsafe_code)]

mod config;

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, sendmsg};
use rustls::pki_types::ServerName;
pub use rustls::{ClientConfig, ServerConfig};
use rustls::{ClientConnection, Connection, ServerConnection};

pub use self::config::{KeyPair, client_config, provider, server_config};

/// The first byte of a TLS connection. A frame starts with another.
pub const FIRST_BYTE: u8 = 0x16;
/// rustls takes a few KiB at a time, which must not each cost a system call.
const INPUT_LEN: usize = 64 << 10;
/// With its records' overhead, a write of so much still fits the kernel's largest packet.
const OUTPUT_LEN: usize = 63 << 10;

/// Each call is given the same socket.
#[derive(Debug)]
pub struct Session {
    connection: Connection,
    /// Received, and from `taken` on not yet given to rustls.
    input: Vec<u8>,
    taken: usize,
    has_plaintext: bool,
}

impl Session {
    /// `host` is the name or address that the node's certificate must have.
    pub fn connect(config: ClientConfig, host: &str) -> io::Result<Box<Self>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Self::new(
            ClientConnection::new(Arc::new(config), name).map_err(io::Error::other)?.into(),
        ))
    }

    pub fn accept(config: Arc<ServerConfig>) -> io::Result<Box<Self>> {
        Ok(Self::new(ServerConnection::new(config).map_err(io::Error::other)?.into()))
    }

    fn new(mut connection: Connection) -> Box<Self> {
        connection.set_buffer_limit(Some(OUTPUT_LEN));
        Box::new(Self { connection, input: Vec::new(), taken: 0, has_plaintext: false })
    }

    /// Whether a read may give something, though the socket is not readable.
    pub fn has_input(&self) -> bool {
        self.has_plaintext || self.taken < self.input.len()
    }

    /// Whether it needs a [flush](Self::flush) once the socket is writable.
    pub fn has_output(&self) -> bool {
        self.connection.wants_write()
    }

    /// Zero bytes is the end of the stream.
    pub fn read(
        &mut self,
        socket: BorrowedFd<'_>,
        into: &mut [IoSliceMut<'_>],
    ) -> io::Result<usize> {
        let mut count = 0;
        for mut room in into.iter_mut().map(|slice| &mut **slice) {
            while !room.is_empty() {
                match self.read_some(socket, room) {
                    Ok(read @ 1..) => (count, room) = (count + read, &mut room[read..]),
                    // It happens again at the next call.
                    _ if count > 0 => return Ok(count),
                    ended => return ended,
                }
            }
        }
        Ok(count)
    }

    /// What it takes may not have left yet.
    pub fn write(&mut self, socket: BorrowedFd<'_>, from: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush(socket)?;
        let count = self.connection.writer().write_vectored(from)?;
        match self.flush(socket) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(count),
        }
    }

    /// Says `WouldBlock` unless everything has left.
    pub fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut Sender(socket))?;
        }
        Ok(())
    }

    fn read_some(&mut self, socket: BorrowedFd<'_>, into: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.connection.reader().read(into) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.has_plaintext = false,
                read => return read,
            }
            self.connection.process_new_packets().map_err(failure)?;
            if self.taken == self.input.len() {
                self.input.clear();
                self.input.reserve_exact(INPUT_LEN);
                self.taken = 0;
                // Frames carry their lengths, so an end with no notice hides nothing.
                if recv(
                    socket,
                    rustix::buffer::spare_capacity(&mut self.input),
                    RecvFlags::DONTWAIT,
                )?
                .0 == 0
                {
                    return Ok(0);
                }
            }
            self.taken += self.connection.read_tls(&mut &self.input[self.taken..])?;
            let was_handshaking = self.connection.is_handshaking();
            // An error stays with the connection, and is given once what came before it has been.
            if self.connection.process_new_packets().is_err() || was_handshaking {
                // The next flight, or an alert that says what is wrong.
                let _ = self.flush(socket);
            }
            self.has_plaintext = true;
        }
    }
}

#[derive(Debug)]
struct Failure(rustls::Error);

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "TLS: {}", self.0)
    }
}

impl std::error::Error for Failure {}

fn failure(error: rustls::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, Failure(error))
}

/// Whether TLS itself has failed, and not the socket under it.
pub fn is_failure(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Failure>())
}

/// For a node's failed handshake: a stable name for counters, and what to do.
pub fn cause(error: &io::Error) -> (&'static str, &'static str) {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Failure(rustls::Error::NoCertificatesPresented)) => {
            ("tls_no_certificate", "give the host KVDOCK_TLS_CERT and KVDOCK_TLS_KEY")
        }
        Some(Failure(rustls::Error::InvalidCertificate(_))) => {
            ("tls_bad_certificate", "give the host a current certificate from --tls-client-ca")
        }
        Some(Failure(rustls::Error::AlertReceived(_))) => (
            "tls_rejected_by_host",
            "check the dates and names in --tls-cert, and the host's KVDOCK_TLS_CA",
        ),
        _ => ("tls_failed", "the host must speak TLS 1.3"),
    }
}

struct Sender<'a>(BorrowedFd<'a>);

impl Write for Sender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        Ok(sendmsg(self.0, from, &mut SendAncillaryBuffer::default(), flags)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
