//! What each of a tenant's models holds, and how its requests have fared.

use std::collections::BTreeMap;

use kvdock_proto::counters::ModelUse;
use kvdock_proto::{Item, Op, Status};

use super::Shard;
use crate::{ModelTag, TenantId};

/// A tenant's further models are counted together, as unknown.
const MAX_MODELS: usize = 16_384;

#[derive(Clone, Debug, Default)]
pub(crate) struct ModelCounters(BTreeMap<ModelTag, ModelUse>);

impl ModelCounters {
    /// Each block that is loaded stands for so many `tokens`.
    pub fn count(&mut self, (model, tokens): (ModelTag, u32), op: Op, items: &[Item]) {
        if !matches!(op, Op::Lookup | Op::Get)
            || items.iter().all(|own| own.status == Status::WrongEpoch)
        {
            return;
        }
        let has_room = self.0.len() < MAX_MODELS || self.0.contains_key(&model);
        let own = self.0.entry(if has_room { model } else { ModelTag::UNKNOWN }).or_default();
        let found = items.iter().filter(|item| item.status == Status::Ok).count() as u64;
        if op == Op::Lookup {
            (own.lookups, own.hits) = (own.lookups + items.len() as u64, own.hits + found);
        } else {
            own.tokens_saved += found * u64::from(tokens);
        }
    }
}

impl Shard {
    pub fn model_use(&self, tenant: TenantId) -> BTreeMap<ModelTag, ModelUse> {
        let mut models = self.counters[tenant].models.0.clone();
        for (model, bytes) in self.cache.dram.namespaces.bytes(tenant) {
            models.entry(model).or_default().memory_bytes += bytes;
        }
        for (model, bytes) in self.cache.flash().into_iter().flat_map(|own| own.model_bytes(tenant))
        {
            models.entry(model).or_default().flash_bytes += bytes;
        }
        models
    }
}
