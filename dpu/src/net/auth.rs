//! What the acceptor lets in. The control plane keeps it current.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvdock_links::tls::ServerConfig;
use kvdock_proto::{CredentialId, Token};

#[derive(Debug, Default)]
pub(crate) struct Rules {
    pub tokens: BTreeMap<CredentialId, Token>,
    pub tls: Option<Arc<ServerConfig>>,
    /// Handshakes that were refused, by cause.
    pub refused: BTreeMap<&'static str, u64>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct AuthTable(Arc<Mutex<Rules>>);

impl AuthTable {
    pub fn lock(&self) -> MutexGuard<'_, Rules> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
