//! Remembers which flash devices and buckets have missed an invalidation. Such a tier could bring
//! back a block that was withdrawn, so it is emptied when it is next attached.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, anyhow, ensure};
use kvdock_core::flash::Label;
use serde::{Deserialize, Serialize};

use crate::data_dir::{check_version, read_if_there, write_durably};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct Standings {
    version: u32,
    current: BTreeSet<String>,
    stale: BTreeSet<String>,
    /// The last start that each flash device had here.
    starts: BTreeMap<String, u32>,
}

#[derive(Debug)]
pub(crate) struct Ledger {
    path: PathBuf,
    /// As it is on disk.
    tiers: Mutex<Standings>,
    attached: BTreeSet<String>,
}

impl Ledger {
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let read = || {
            let Some(bytes) = read_if_there(&path)? else {
                return Ok(Standings { version: VERSION, ..Standings::default() });
            };
            let damaged =
                || anyhow!("it is damaged; delete it, and erase the flash and the bucket");
            let tiers: Standings = toml::from_slice(&bytes).map_err(|_| damaged())?;
            ensure!(tiers.version > 0, damaged());
            check_version(tiers.version, VERSION)?;
            Ok(tiers)
        };
        let tiers = Mutex::new(read().with_context(|| format!("node state {path:?}"))?);
        Ok(Self { path, tiers, attached: BTreeSet::new() })
    }

    pub fn is_stale(&self, tier: &str) -> bool {
        self.tiers.lock().unwrap_or_else(PoisonError::into_inner).stale.contains(tier)
    }

    /// Also true of an older copy of a device, such as a backup.
    pub fn is_stale_flash(&self, label: &Label) -> bool {
        let (tiers, name) =
            (self.tiers.lock().unwrap_or_else(PoisonError::into_inner), flash_name(label));
        tiers.stale.contains(&name)
            || tiers.starts.get(&name).is_some_and(|&last| label.start < last)
    }

    pub fn record_start<'a>(
        &self,
        start: u32,
        devices: impl Iterator<Item = &'a String>,
    ) -> anyhow::Result<()> {
        self.update(|tiers| tiers.starts.extend(devices.map(|name| (name.clone(), start))))
    }

    /// These tiers are in use, and those that were `emptied` no longer hold anything stale.
    pub fn attach(&mut self, tiers: BTreeSet<String>, emptied: &[String]) -> anyhow::Result<()> {
        self.attached = tiers;
        self.update(|tiers| {
            for set in [&mut tiers.current, &mut tiers.stale] {
                set.retain(|tier| !emptied.contains(tier));
            }
            tiers.current.extend(self.attached.iter().cloned());
        })
    }

    /// Those that an invalidation would make stale.
    pub fn absent_tiers(&self) -> Vec<String> {
        let tiers = self.tiers.lock().unwrap_or_else(PoisonError::into_inner);
        tiers.current.difference(&self.attached).cloned().collect()
    }

    /// Makes every tier that is away stale.
    pub fn record_invalidation(&self) -> anyhow::Result<()> {
        self.make_stale(|tier| !self.attached.contains(tier))
    }

    pub fn record_failure(&self, failed: &str) -> anyhow::Result<()> {
        self.make_stale(|tier| tier == failed)
    }

    fn make_stale(&self, is_stale: impl Fn(&String) -> bool) -> anyhow::Result<()> {
        self.update(|tiers| {
            let (stale, current) =
                std::mem::take(&mut tiers.current).into_iter().partition(is_stale);
            tiers.current = current;
            tiers.stale.extend::<BTreeSet<String>>(stale);
        })
    }

    fn update(&self, change: impl FnOnce(&mut Standings)) -> anyhow::Result<()> {
        let mut saved = self.tiers.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tiers = saved.clone();
        change(&mut tiers);
        if tiers != *saved {
            let written = write_durably(&self.path, toml::to_string(&tiers)?.as_bytes());
            written.with_context(|| format!("cannot write {:?}", self.path))?;
            *saved = tiers;
        }
        Ok(())
    }
}

pub(crate) fn flash_name(label: &Label) -> String {
    format!("flash {:032x}", u128::from_be_bytes(label.id))
}
