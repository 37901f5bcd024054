//! Names a host in the logs.

use std::fmt;
use std::net::SocketAddr;

use kvdock_proto::CredentialId;

/// Who is at the other end, for the logs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Caller {
    /// `None` on the Unix socket.
    pub address: Option<SocketAddr>,
    /// The tenant, and the credential that it has proved.
    pub credential: Option<(String, CredentialId)>,
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.map_or(Ok(()), |address| address.fmt(f))?;
        f.write_str(if self.address.is_none() { "a local host" } else { "" })
    }
}
