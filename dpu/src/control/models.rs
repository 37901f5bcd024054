//! The models that each tenant has used here, so that a purge can say what it has matched.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use kvdock_core::Sighting;
use kvdock_fleet::admin::Models;
use serde::{Deserialize, Serialize};

use crate::storage::data_dir::{check_version, read_if_there, write_durably};

const VERSION: u32 = 1;
/// The most models kept for one tenant. Past it, the quarter that was seen longest ago is
/// forgotten.
const MAX_MODELS: usize = 16_384;
const MAX_NAMES: usize = 4;
const SAVE_GAP: Duration = Duration::from_secs(1);

#[derive(Debug, Default, Deserialize, Serialize)]
struct Model {
    names: BTreeSet<String>,
    /// The value of `Saved::sightings` when this model was last seen.
    seen: u64,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
struct Saved {
    version: u32,
    sightings: u64,
    tenants: BTreeMap<String, BTreeMap<String, Model>>,
}

#[derive(Debug)]
pub(super) struct Directory {
    path: PathBuf,
    saved: Saved,
    is_dirty: bool,
    last_save: Option<Instant>,
}

impl Directory {
    /// A damaged file is started anew, since hosts show their models again.
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let read = || {
            let found = read_if_there(&path)?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
            let saved = found.unwrap_or(Saved { version: VERSION, ..Saved::default() });
            check_version(saved.version, VERSION).map(|()| saved)
        };
        let saved = read().with_context(|| format!("node state {path:?}"))?;
        Ok(Self { path, saved, is_dirty: false, last_save: None })
    }

    pub fn add(&mut self, tenant: String, Sighting { weights, name, .. }: Sighting) {
        let models = self.saved.tenants.entry(tenant).or_default();
        let is_new = !models.contains_key(&weights);
        let model = models.entry(weights).or_default();
        self.saved.sightings += 1;
        model.seen = self.saved.sightings;
        let has_new_name =
            name.is_some_and(|name| model.names.len() < MAX_NAMES && model.names.insert(name));
        self.is_dirty |= is_new || has_new_name;
        if models.len() > MAX_MODELS {
            let mut seen: Vec<_> = models.values().map(|model| model.seen).collect();
            let least = *seen.select_nth_unstable(MAX_MODELS / 4).1;
            models.retain(|_, model| model.seen >= least);
        }
    }

    pub fn of(&self, tenant: &str) -> Models {
        let models = self.saved.tenants.get(tenant).into_iter().flatten();
        models.map(|(weights, model)| (weights.clone(), model.names.clone())).collect()
    }

    /// Keeps only the tenants that `exists` picks.
    pub fn save(&mut self, is_last: bool, exists: impl Fn(&str) -> bool) {
        let is_due = is_last || self.last_save.is_none_or(|at| at.elapsed() >= SAVE_GAP);
        if is_due && std::mem::take(&mut self.is_dirty) {
            self.saved.tenants.retain(|tenant, _| exists(tenant));
            let bytes = serde_json::json!(self.saved).to_string();
            if let Err(error) = write_durably(&self.path, bytes.as_bytes()) {
                tracing::warn!("cannot write {:?}: {error}", self.path);
            }
            self.last_save = Some(Instant::now());
        }
    }
}
