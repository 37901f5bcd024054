//! Plain rustls over a blocking socket, with kvdock's ciphers and none of its other code.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;
use std::ops::DerefMut;
use std::path::Path;
use std::sync::Arc;

use rustls::{ClientConnection, ConnectionCommon, SideData, StreamOwned};

/// rustls asks for a few KiB at a time, which must not each cost a system call.
const BUFFER_LEN: usize = 256 << 10;

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

struct Buffered(BufReader<TcpStream>);

impl Read for Buffered {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }
}

impl Write for Buffered {
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(from)
    }

    fn write_vectored(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(from)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// To a server on 127.0.0.1.
pub fn connect(socket: TcpStream, ca: &Path) -> anyhow::Result<Box<dyn Stream>> {
    let config = Arc::new(kvdock_links::tls::client_config(ca, None)?);
    Ok(wrap(ClientConnection::new(config, "127.0.0.1".try_into()?)?, socket))
}

pub fn wrap<S: SideData + 'static>(
    connection: impl DerefMut<Target = ConnectionCommon<S>> + Send + 'static,
    socket: TcpStream,
) -> Box<dyn Stream> {
    Box::new(StreamOwned::new(connection, Buffered(BufReader::with_capacity(BUFFER_LEN, socket))))
}
