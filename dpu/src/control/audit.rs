//! The audit log: one JSON object a line, for each admin action and each refusal.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use kvdock_core::Sighting;
use kvdock_history::Doubt;
use kvdock_proto::{Refusal, RefusalCode};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::net::log_limit::Throttle;
use crate::net::peer::Caller;

const VERSION: u32 = 1;
/// Past this it is renamed, in place of the one before.
const MAX_LEN: u64 = 32 << 20;
/// So that a flood of refusals takes many hours to push an admin action out.
const REFUSALS_PER_PERIOD: u64 = 100;
const PERIOD: Duration = Duration::from_secs(60);
const QUEUE_LEN: usize = 4096;

/// What other threads tell the control plane.
#[derive(Debug)]
pub(crate) enum Event {
    /// Who, and why.
    Refused(Caller, Value),
    /// Blocks were dropped that nobody had asked to drop: whose, and the cause's name.
    Emptied(String, &'static str),
    /// The bucket is another node's.
    BucketLost,
    /// A tenant's name, and the model that it uses.
    Sighted(String, Sighting),
}

/// One thread's way to tell of events. It never waits for the disk.
#[derive(Debug)]
pub(crate) struct Reporter {
    queue: mpsc::Sender<Event>,
    pub warnings: Throttle,
}

impl Clone for Reporter {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), warnings: Throttle::new() }
    }
}

impl Reporter {
    pub fn new() -> (Self, mpsc::Receiver<Event>) {
        let (queue, refusals) = mpsc::channel(QUEUE_LEN);
        (Self { queue, warnings: Throttle::new() }, refusals)
    }

    pub fn audit(&self, caller: &Caller, details: Value) {
        self.tell(Event::Refused(caller.clone(), details));
    }

    pub fn tell(&self, event: Event) {
        let _ = self.queue.try_send(event);
    }

    pub fn emptied(&self, what: &str, doubt: Doubt) {
        tracing::warn!("the blocks of {what} are dropped, because {doubt}");
        self.tell(Event::Emptied(what.into(), doubt.name()));
    }

    /// `verb` says whether it had a session.
    pub fn refuse(&mut self, verb: &str, caller: &Caller, refusal: &Refusal) {
        self.fail(verb, caller, refusal.code.name(), refusal);
    }

    pub fn fail(&mut self, verb: &str, caller: &Caller, cause: &str, why: &dyn Display) {
        self.warnings.warn(format_args!("{verb} {caller}: {why}"));
        self.audit(caller, json!({"cause": cause}));
    }

    /// `refusal` is the node's reason, if the node ended the connection.
    pub fn log_end(&mut self, caller: &Caller, refusal: Option<&Refusal>) {
        match refusal.filter(|refusal| refusal.code != RefusalCode::ShuttingDown) {
            Some(refusal) => self.refuse("closed", caller, refusal),
            None => tracing::debug!("{caller} disconnected"),
        }
    }
}

#[derive(Debug)]
pub(crate) struct AuditLog {
    path: PathBuf,
    since: Instant,
    refusals: u64,
    warnings: Throttle,
}

impl AuditLog {
    pub fn new(path: PathBuf) -> Self {
        Self { path, since: Instant::now(), refusals: 0, warnings: Throttle::new() }
    }

    pub fn refusal(&mut self, caller: &Caller, details: Value) {
        self.tick();
        self.refusals += 1;
        if self.refusals <= REFUSALS_PER_PERIOD {
            self.record("refused", Some(caller), details);
        }
    }

    /// Called now and then, so that what was left out is told of.
    pub fn tick(&mut self) {
        if self.since.elapsed() >= PERIOD {
            self.end_period();
        }
    }

    pub fn end_period(&mut self) {
        self.since = Instant::now();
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
