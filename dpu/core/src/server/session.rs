//! An authenticated host's session with one shard.

use kvdock_proto::{CredentialId, Limits, NAMESPACE_SLOTS, Op, Status};

use crate::cache::Chain;
use crate::namespaces::{NamespaceId, Namespaces};
use crate::sampler::Trail;
use crate::server::dedup::DedupWindow;
use crate::{Rights, TenantId};

/// The driver's name for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(pub usize);

/// Who moves payloads on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkMode {
    /// They follow their message in one byte stream, as on TCP.
    Streamed,
    /// The node copies them from and to the host's memory and then replies, as on RDMA and DMA.
    NodeInitiated,
}

/// A session on one link. It stops working once the session leaves that link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionHandle {
    pub(crate) position: usize,
    /// Differs for each time that any session is given a link.
    pub(crate) attachment: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attachment {
    pub id: LinkId,
    pub mode: LinkMode,
    pub attachment: u64,
}

#[derive(Debug)]
pub(crate) struct Session {
    pub id: u64,
    pub credential: CredentialId,
    pub rights: Rights,
    pub was_denied: [bool; Op::ALL.len()],
    pub tenant: TenantId,
    pub limits: Limits,
    pub link: Option<Attachment>,
    /// When the session ends if it has no link.
    pub lapses_at: u64,
    /// The last epoch that its host was shown.
    pub known_epoch: u64,
    pub dedup: DedupWindow,
    pub chain: Chain,
    pub trail: Trail,
    /// A registration has no reply, so its failure is kept for the requests that rely on it.
    bindings: [Result<NamespaceId, Status>; NAMESPACE_SLOTS as usize],
}

impl Session {
    pub fn new(
        id: u64,
        (credential, rights): (CredentialId, Rights),
        tenant: TenantId,
        limits: Limits,
    ) -> Self {
        Self {
            rights,
            was_denied: Default::default(),
            id,
            credential,
            tenant,
            limits,
            link: None,
            lapses_at: 0,
            known_epoch: 0,
            dedup: DedupWindow::new(limits.window),
            chain: Chain::default(),
            trail: Trail::default(),
            bindings: [Err(Status::UnknownNamespace); NAMESPACE_SLOTS as usize],
        }
    }

    pub fn namespace(&self, slot: u16) -> Result<NamespaceId, Status> {
        *self.bindings.get(usize::from(slot)).unwrap_or(&Err(Status::UnknownNamespace))
    }

    /// Releases what `slot` was bound to, then binds it to what `acquire` gives.
    pub fn bind(
        &mut self,
        slot: u16,
        namespaces: &mut Namespaces,
        acquire: impl FnOnce(&mut Namespaces) -> Result<NamespaceId, Status>,
    ) {
        if let Some(binding) = self.bindings.get_mut(usize::from(slot)) {
            if let Ok(old) = *binding {
                namespaces.release(old);
            }
            *binding = acquire(namespaces);
        }
    }

    pub fn bound(&mut self) -> impl Iterator<Item = &mut NamespaceId> {
        self.bindings.iter_mut().flatten()
    }

    pub fn unbind_all(&mut self, namespaces: &mut Namespaces) {
        for slot in 0..NAMESPACE_SLOTS {
            self.bind(slot, namespaces, |_| Err(Status::UnknownNamespace));
        }
    }
}
