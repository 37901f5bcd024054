//! The node's history and its journal of invalidations, in the data directory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, anyhow};
use kvdock_core::Invalidation;
use kvdock_core::flash::Label;
use kvdock_history::journal::{self, HEADER_LEN, JournalError, RECORD_LEN};
use kvdock_history::{History, Store};
use serde::{Deserialize, Serialize};

use crate::common::random_id;
use crate::storage::data_dir::{DataDir, check_version, read_if_there, write_durably};

const VERSION: u32 = 2;
/// The journal is rewritten once this many of its entries are of no more use.
const SLACK: u64 = 1 << 16;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Saved {
    version: u32,
    /// Outside etcd, the serial of the fleet state that had the latest purge. A saved state with a
    /// lower one has lost purges.
    pub serial: u64,
    pub history: History,
}

/// Version 1, which knew only whether a store had missed something.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Standings {
    version: u32,
    current: BTreeSet<String>,
    stale: BTreeSet<String>,
    starts: BTreeMap<String, u32>,
}

/// What a start finds. Nothing is written until it becomes a [`DeviceHistory`].
#[derive(Debug)]
pub(crate) struct Past {
    /// Whether no node has ever started in the directory.
    pub is_new: bool,
    pub saved: Saved,
    pub journal: Vec<Invalidation>,
    /// Files of version 1 whose contents are now in the journal.
    migrated: Vec<PathBuf>,
}

impl Past {
    pub fn read(data_dir: &DataDir) -> anyhow::Result<Self> {
        let path = data_dir.file("tiers");
        let damaged = |_| anyhow!("it is damaged; delete it, which empties the flash");
        let read = || {
            let Some(bytes) = read_if_there(&path)? else { return Ok(None) };
            let first: Standings = toml::from_slice(&bytes).map_err(damaged)?;
            if first.version == 1 {
                return Ok(Some(Err(first)));
            }
            check_version(first.version, VERSION)?;
            anyhow::Ok(Some(Ok(toml::from_slice(&bytes).map_err(damaged)?)))
        };
        let found = read().with_context(|| format!("node state {path:?}"))?;
        let mut past = Self {
            is_new: found.is_none() && !data_dir.file("state").exists(),
            saved: Saved { version: VERSION, serial: 0, history: History::new(random_id()?) },
            journal: Vec::new(),
            migrated: Vec::new(),
        };
        match found {
            Some(Ok(saved)) => past.read_journal(saved, data_dir.file("invalidations"))?,
            Some(Err(standings)) => past.migrate(standings, data_dir)?,
            None => {}
        }
        Ok(past)
    }

    fn read_journal(&mut self, saved: Saved, path: PathBuf) -> anyhow::Result<()> {
        let unusable = || format!("node state {path:?}");
        self.saved = saved;
        match journal::decode(&read_if_there(&path).with_context(unusable)?.unwrap_or_default()) {
            Ok((first, entries)) => {
                self.saved.history.journal = first..first;
                self.extend(entries);
            }
            Err(JournalError::Damaged) => {
                tracing::warn!("{path:?} is missing or damaged, so no store can be proved current");
                self.saved.history.start_over(None);
            }
            Err(error) => return Err(error).with_context(unusable),
        }
        Ok(())
    }

    fn migrate(&mut self, standings: Standings, data_dir: &DataDir) -> anyhow::Result<()> {
        let Standings { current, stale, starts, .. } = standings;
        for name in current.iter().chain(&stale) {
            let path = data_dir.file(&format!("cold-{:08x}", crc32fast::hash(name.as_bytes())));
            let unusable = || format!("node state {path:?}");
            let mut is_current = !stale.contains(name);
            if let Some(bytes) = read_if_there(&path).with_context(unusable)? {
                let unsent = kvdock_cold::decode_unsent(&bytes).with_context(unusable)?;
                is_current &= unsent.is_some();
                self.extend(unsent.unwrap_or_default());
                self.migrated.push(path);
            }
            let start = starts.get(name).copied().unwrap_or(0);
            let store = if is_current { Store::Unstamped { start } } else { Store::Failed };
            self.saved.history.stores.insert(name.clone(), store);
        }
        Ok(())
    }

    pub fn extend(&mut self, entries: impl IntoIterator<Item = Invalidation>) {
        self.journal.extend(entries);
        let range = &mut self.saved.history.journal;
        range.end = range.start + self.journal.len() as u64;
    }

    /// For a run that journals nothing: no store from before it can ever be caught up.
    pub fn skip(&mut self) {
        let range = &mut self.saved.history.journal;
        (*range, self.journal) = (range.end + 1..range.end + 1, Vec::new());
    }

    pub fn since(&self, position: u64) -> &[Invalidation] {
        let skipped = usize::try_from(position - self.saved.history.journal.start);
        &self.journal[skipped.unwrap_or(usize::MAX)..]
    }
}

#[derive(Debug)]
pub(crate) struct DeviceHistory {
    path: PathBuf,
    journal_path: PathBuf,
    /// As it is on disk.
    saved: Mutex<Saved>,
}

impl DeviceHistory {
    pub fn create(past: &Past, data_dir: &DataDir) -> anyhow::Result<Self> {
        let (path, journal_path) = (data_dir.file("tiers"), data_dir.file("invalidations"));
        let device_history = Self { path, journal_path, saved: past.saved.clone().into() };
        let first = past.saved.history.journal.start;
        // Each entry is marked as a write of its own, since this file is replaced whole and none
        // can be cut short.
        let one = |(at, entry)| journal::records(at, std::slice::from_ref(entry));
        device_history.rewrite_journal(
            first,
            &(first..).zip(&past.journal).flat_map(one).collect::<Vec<_>>(),
        )?;
        device_history.write(&past.saved)?;
        for path in &past.migrated {
            std::fs::remove_file(path).with_context(|| format!("cannot remove {path:?}"))?;
        }
        Ok(device_history)
    }

    pub fn history(&self) -> History {
        self.lock().history.clone()
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Saved) -> T) -> anyhow::Result<T> {
        let mut saved = self.lock();
        let mut next = saved.clone();
        let result = change(&mut next);
        if next != *saved {
            self.write(&next)?;
            *saved = next;
        }
        Ok(result)
    }

    pub fn record_failure(&self, store: &str) -> anyhow::Result<()> {
        self.update(|saved| _ = saved.history.stores.insert(store.into(), Store::Failed))
    }

    /// Makes the entries durable, and gives the journal's new end. Only one thread may call it.
    pub fn append(&self, entries: &[Invalidation]) -> anyhow::Result<u64> {
        let (range, path) = (self.lock().history.journal.clone(), &self.journal_path);
        let write = || {
            let file = File::options().write(true).open(path)?;
            file.write_all_at(
                &journal::records(range.end, entries),
                offset(range.end - range.start),
            )?;
            file.sync_data()
        };
        write().with_context(|| format!("cannot write {path:?}"))?;
        let end = range.end + entries.len() as u64;
        self.lock().history.journal.end = end;
        Ok(end)
    }

    /// Drops the journal entries that no store needs, and names the stores that are too far behind
    /// to be caught up. Only the thread that appends may call it.
    pub fn trim(&self) -> anyhow::Result<Vec<String>> {
        let (lost, first) = self.update(|saved| saved.history.trim())?;
        let range = self.lock().history.journal.clone();
        if first - range.start >= SLACK {
            let mut kept = vec![0; usize::try_from(range.end - first)? * RECORD_LEN];
            File::open(&self.journal_path)?
                .read_exact_at(&mut kept, offset(first - range.start))?;
            self.rewrite_journal(first, &kept)?;
            self.lock().history.journal.start = first;
        }
        Ok(lost)
    }

    fn rewrite_journal(&self, first: u64, records: &[u8]) -> anyhow::Result<()> {
        let (path, bytes) = (&self.journal_path, [&journal::header(first), records].concat());
        write_durably(path, &bytes).with_context(|| format!("cannot write {path:?}"))
    }

    fn write(&self, saved: &Saved) -> anyhow::Result<()> {
        let written = write_durably(&self.path, toml::to_string(saved)?.as_bytes());
        written.with_context(|| format!("cannot write {:?}", self.path))
    }

    fn lock(&self) -> MutexGuard<'_, Saved> {
        self.saved.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn offset(records: u64) -> u64 {
    HEADER_LEN as u64 + records * RECORD_LEN as u64
}

pub(crate) fn flash_name(label: &Label) -> String {
    format!("flash {:032x}", u128::from_be_bytes(label.id))
}
