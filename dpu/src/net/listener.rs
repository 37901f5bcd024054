//! The sockets that hosts connect to.

use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::anyhow;
use kvdock_links::shm;
use rustix::net::sockopt;

use crate::net::peer::Peer;

#[derive(Debug)]
pub(crate) enum Listener {
    Tcp(TcpListener),
    /// With the file to remove at the end.
    Unix(UnixListener, Option<PathBuf>),
}

impl Listener {
    /// Also gives the address that it got.
    pub fn tcp(address: SocketAddr) -> anyhow::Result<(Self, SocketAddr)> {
        let listener = bind(address, "--listen")?;
        let address = listener.local_addr()?;
        Ok((Self::Tcp(listener).widen()?, address))
    }

    /// Also gives the offer. With no path its name is abstract, so nothing is left behind.
    pub fn unix(path: Option<&Path>) -> io::Result<(Self, Vec<u8>)> {
        let path = path.map(std::path::absolute).transpose()?;
        let salt = getrandom::u64().map_err(io::Error::other)?;
        let name = match &path {
            Some(path) => path.clone().into_os_string().into_vec(),
            None => format!("@kvdock-{salt:016x}").into(),
        };
        if let Some(stale) = path.as_ref().filter(|path| is_stale(path)) {
            std::fs::remove_file(stale)?;
        }
        let listener = Self::Unix(UnixListener::bind_addr(&shm::address(&name)?)?, path.clone());
        if let Some(path) = path {
            // As on the TCP port, it is the token that lets a host in.
            std::fs::set_permissions(path, Permissions::from_mode(0o666))?;
        }
        Ok((listener.widen()?, shm::offer(&name, salt)))
    }

    pub fn accept(&self) -> io::Result<Peer> {
        match self {
            Self::Tcp(listener) => {
                let (socket, address) = listener.accept()?;
                tune(&socket).map_err(|_| ErrorKind::ConnectionAborted)?;
                Ok(Peer::new(socket.into(), Some(address)))
            }
            Self::Unix(listener, _) => Ok(Peer::new(listener.accept()?.0.into(), None)),
        }
    }

    fn widen(self) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&self, true)?;
        // A whole fleet connects at once after a restart. The kernel lowers this to its limit.
        rustix::net::listen(&self, i32::MAX)?;
        Ok(self)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(listener) => listener.as_fd(),
            Self::Unix(listener, _) => listener.as_fd(),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, Some(path)) = self {
            let _ = std::fs::remove_file(path);
        }
    }
}

pub(crate) fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("address {address} is already in use; stop what has it or pass another {flag}")
        }
        _ => anyhow!("cannot listen on {address}: {error}; pass another {flag}"),
    })
}

/// Whether it is the socket of a node that was killed.
fn is_stale(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
        && UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// Replies go out at once, and a host that vanishes while idle is found within a minute.
fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(30))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10))?;
    Ok(sockopt::set_tcp_keepcnt(socket, 3)?)
}
