//! A fleet's keys in etcd, as one node last saw them.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Context;
use kvdock_fleet::{FleetState, Pages, Report, Reports};

use super::etcd::{Entry, Etcd};

const STATE: &str = "state";
const PAGES: &str = "pages/";
/// By default etcd takes 128 operations and 1.5 MiB in a transaction. A page has up to 256 KiB.
const PAGES_AT_ONCE: usize = 4;
const DELETES_AT_ONCE: usize = 100;
/// Each running node has one key here, under its lease.
const NODES: &str = "nodes/";

#[derive(Debug, Default)]
pub(super) struct WatchCache {
    pub state: Option<Rc<FleetState>>,
    pub reports: Reports,
    root: Option<Vec<u8>>,
    pages: Pages,
    /// By key.
    revisions: BTreeMap<String, i64>,
}

impl WatchCache {
    /// Reads all the fleet's keys. Also gives the revision to watch from.
    pub async fn read(etcd: &Etcd) -> anyhow::Result<(Self, i64)> {
        let ((entries, revision), mut watch_cache) = (etcd.list().await?, Self::default());
        watch_cache.update(entries)?;
        Ok((watch_cache, revision))
    }

    pub fn update(&mut self, entries: Vec<Entry>) -> anyhow::Result<()> {
        let has_new_root = entries.iter().any(|entry| entry.key == STATE);
        for Entry { key, value, revision } in entries {
            if key == STATE {
                self.root.clone_from(&value);
            } else if let Some(name) = key.strip_prefix(PAGES) {
                match &value {
                    Some(page) => self.pages.insert(name.into(), page.clone()),
                    None => self.pages.remove(name),
                };
            } else if let Some(name) = key.strip_prefix(NODES) {
                match value.as_deref().and_then(|bytes| serde_json::from_slice(bytes).ok()) {
                    Some(report) => self.reports.insert(name.into(), report),
                    None => self.reports.remove(name),
                };
            }
            match value {
                Some(_) => self.revisions.insert(key, revision),
                None => self.revisions.remove(&key),
            };
        }
        // The watch brings whole transactions, so by now the pages are this root's.
        if has_new_root {
            let state = self.root.as_deref().map(|root| FleetState::from_pages(root, &self.pages));
            self.state = state.transpose().context("the fleet's state")?.map(Rc::new);
        }
        Ok(())
    }

    /// Puts `next` in place of this state. Gives its serial, unless another node was first.
    pub async fn replace_state(
        &self,
        etcd: &Etcd,
        next: FleetState,
    ) -> anyhow::Result<Option<u64>> {
        let next = FleetState { serial: next.serial + 1, ..next };
        let ((root, pages), guard) = (next.to_pages(), (STATE, self.revision(STATE)));
        let new = pages.iter().filter(|(name, _)| !self.pages.contains_key(*name));
        let mut changes: Vec<_> =
            new.map(|(name, page)| (format!("{PAGES}{name}"), Some(&page[..]))).collect();
        while changes.len() > PAGES_AT_ONCE {
            if !etcd.swap(guard, &changes.split_off(changes.len() - PAGES_AT_ONCE), None).await? {
                return Ok(None);
            }
        }
        let unused = self.pages.keys().filter(|name| !pages.contains_key(*name));
        changes.extend(unused.take(DELETES_AT_ONCE).map(|name| (format!("{PAGES}{name}"), None)));
        changes.push((STATE.into(), Some(&root)));
        Ok(etcd.swap(guard, &changes, None).await?.then_some(next.serial))
    }

    pub async fn replace_report(
        &self,
        etcd: &Etcd,
        name: &str,
        report: &Report,
    ) -> anyhow::Result<bool> {
        let key = format!("{NODES}{name}");
        let report = serde_json::to_vec(report)?;
        let put = [(key.clone(), Some(&report[..]))];
        etcd.swap((&key, self.revision(&key)), &put, etcd.lease.get()).await
    }

    fn revision(&self, key: &str) -> i64 {
        self.revisions.get(key).copied().unwrap_or(0)
    }
}
