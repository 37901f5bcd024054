//! Shared memory, for a node on the host's own machine. The control socket is a Unix socket, over which
//! the host passes a memfd for the rings and one for each region.

mod copy;
mod host;
mod node;
mod rings;

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::SocketAddr;

pub use self::host::dial;
pub use self::node::Port;

/// A socket's name, and a mark for this start of this node. The host gives it all back, since on
/// its machine the same path may lead to another node.
pub fn offer(name: &[u8], mark: u64) -> Vec<u8> {
    [name, &[0], &mark.to_le_bytes()].concat()
}

pub fn name(offer: &[u8]) -> &[u8] {
    offer.split(|&byte| byte == 0).next().unwrap_or(offer)
}

/// The socket that an offer names: a path, or after `@` an abstract name.
pub fn address(offer: &[u8]) -> io::Result<SocketAddr> {
    match name(offer) {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        path => SocketAddr::from_pathname(OsStr::from_bytes(path)),
    }
}
