//! The identities that have blocks or sessions on this shard.

use std::collections::BTreeMap;

use kvdock_proto::Status;
use slab::Slab;

use crate::{TenantId, narrow};

pub(crate) type NamespaceId = u32;

#[derive(Debug)]
struct Namespace {
    tenant: TenantId,
    digest: [u8; 32],
    /// Blocks and registrations.
    users: u64,
}

#[derive(Debug)]
pub(crate) struct Namespaces {
    table: Slab<Namespace>,
    by_tenant: Vec<BTreeMap<[u8; 32], NamespaceId>>,
    limit_per_tenant: usize,
}

impl Namespaces {
    pub fn new(tenants: usize, limit_per_tenant: usize) -> Self {
        Self { table: Slab::new(), by_tenant: vec![BTreeMap::new(); tenants], limit_per_tenant }
    }

    /// Finds or adds the identity with `digest`, and retains it.
    pub fn acquire(&mut self, tenant: TenantId, digest: [u8; 32]) -> Result<NamespaceId, Status> {
        let known = &mut self.by_tenant[tenant];
        if known.len() >= self.limit_per_tenant && !known.contains_key(&digest) {
            return Err(Status::TableFull);
        }
        let add = || narrow(self.table.insert(Namespace { tenant, digest, users: 0 }));
        let id = *known.entry(digest).or_insert_with(add);
        self.retain(id);
        Ok(id)
    }

    pub fn find(&self, tenant: TenantId, digest: &[u8; 32]) -> Option<NamespaceId> {
        self.by_tenant[tenant].get(digest).copied()
    }

    pub fn retain(&mut self, id: NamespaceId) {
        self.table[id as usize].users += 1;
    }

    pub fn release(&mut self, id: NamespaceId) {
        let namespace = &mut self.table[id as usize];
        namespace.users -= 1;
        if namespace.users == 0 {
            self.by_tenant[namespace.tenant].remove(&namespace.digest);
            self.table.remove(id as usize);
        }
    }

    pub fn tenant(&self, id: NamespaceId) -> TenantId {
        self.table[id as usize].tenant
    }

    pub fn digest(&self, id: NamespaceId) -> &[u8; 32] {
        &self.table[id as usize].digest
    }

    pub fn count(&self, tenant: TenantId) -> usize {
        self.by_tenant[tenant].len()
    }
}
