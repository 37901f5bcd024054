//! Sums what the shards count for each model under the names that people call the models.

use std::collections::{BTreeMap, BTreeSet};

use kvdock_core::ModelTag;
use kvdock_fleet::admin::ByModel;

use super::plane::Plane;
use super::tenants::tenant_id;

/// So many names of each tenant are shown, because each is a label of several metrics.
const MAX_NAMES: usize = 32;
/// Stands for the rest, and for models that no host has named.
const OTHER: &str = "other";

/// By tenant. A name keeps its place until the node stops, so that no counter falls.
pub(super) type ShownNames = BTreeMap<String, BTreeSet<String>>;

pub(super) async fn collect(plane: &Plane, tenants: Vec<String>) -> ByModel {
    let asked = tenants.clone();
    let answers = plane.shards.ask(move |worker| -> Vec<_> {
        let shard = worker.server.shard();
        asked.iter().map(|name| Some(shard.model_use(tenant_id(shard, name)?))).collect()
    });
    let (answers, mut all) = (answers.await, ByModel::new());
    for (at, tenant) in tenants.into_iter().enumerate() {
        let models = plane.models.borrow().of(&tenant).into_iter();
        let names: BTreeMap<_, _> = models
            .filter_map(|(weights, mut names)| Some((ModelTag::of(&weights), names.pop_first()?)))
            .collect();
        let mut shown = plane.shown_names.borrow_mut();
        let (shown, sums) =
            (shown.entry(tenant.clone()).or_default(), all.entry(tenant).or_default());
        for (model, own) in answers.iter().filter_map(|shard| shard[at].as_ref()).flatten() {
            let name = names.get(model).filter(|&name| {
                shown.contains(name) || (shown.len() < MAX_NAMES && shown.insert(name.clone()))
            });
            sums.entry(name.map_or(OTHER, String::as_str).into()).or_default().0 += *own;
        }
    }
    all
}
