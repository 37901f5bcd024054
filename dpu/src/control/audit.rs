//! The audit log: one JSON object a line, for each admin action, erase and refusal.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use crate::common::caller::Caller;
use crate::common::log_limit::Throttle;

const VERSION: u32 = 1;
/// Past this length the log is renamed to `audit.log.1`, in place of the older one.
const MAX_LEN: u64 = 32 << 20;
/// So that a flood of refusals takes many hours to push an admin action out.
const REFUSALS_PER_PERIOD: u64 = 100;
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct AuditLog {
    path: PathBuf,
    since: Instant,
    refusals: u64,
    /// By credential, the cache salts that it has erased since its first erase of the period.
    later_erases: BTreeMap<String, (Caller, usize)>,
    warnings: Throttle,
}

impl AuditLog {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            since: Instant::now(),
            refusals: 0,
            later_erases: BTreeMap::new(),
            warnings: Throttle::new(),
        }
    }

    pub fn refusal(&mut self, caller: &Caller, details: Value) {
        self.tick();
        self.refusals += 1;
        if self.refusals <= REFUSALS_PER_PERIOD {
            self.record("refused", Some(caller), details);
        }
    }

    /// A credential's first erase of a period gets a line at once, and the rest share one at its end.
    pub fn erase(&mut self, caller: &Caller, cache_salts: usize) {
        self.tick();
        let id = caller.credential.as_ref().map(|(_, id)| id.to_string()).unwrap_or_default();
        if let Some((_, count)) = self.later_erases.get_mut(&id) {
            *count += cache_salts;
        } else {
            self.later_erases.insert(id, (caller.clone(), 0));
            self.record("erase", Some(caller), json!({"cache_salts": cache_salts}));
        }
    }

    /// Called regularly, so that the log says how many refusals it has left out.
    pub fn tick(&mut self) {
        if self.since.elapsed() >= PERIOD {
            self.end_period();
        }
    }

    pub fn end_period(&mut self) {
        self.since = Instant::now();
        for (caller, count) in std::mem::take(&mut self.later_erases).into_values() {
            if count > 0 {
                self.record("erase", Some(&caller), json!({"cache_salts": count}));
            }
        }
        if let count @ 1.. = std::mem::take(&mut self.refusals).saturating_sub(REFUSALS_PER_PERIOD)
        {
            self.record("refusals_left_out", None, json!({"count": count}));
        }
    }

    pub fn record(&mut self, event: &str, caller: Option<&Caller>, details: Value) {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let mut line = json!({"version": VERSION, "time": time, "event": event});
        if let Some(address) = caller.and_then(|caller| caller.address) {
            line["peer"] = json!(address);
        }
        if let Some((tenant, id)) = caller.and_then(|caller| caller.credential.as_ref()) {
            (line["tenant"], line["credential"]) = (json!(tenant), json!(id.to_string()));
        }
        line["details"] = details;
        if let Err(error) = self.append(&format!("{line}\n")) {
            self.warnings
                .warn(format_args!("cannot write {:?}: {error}; it lacks {line}", self.path));
        }
    }

    /// It is opened each time, so that anyone may rotate it.
    fn append(&self, line: &str) -> io::Result<()> {
        if self.path.metadata().is_ok_and(|file| file.len() > MAX_LEN) {
            std::fs::rename(&self.path, self.path.with_extension("log.1"))?;
        }
        File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&self.path)?
            .write_all(line.as_bytes())
    }
}
