//! How any thread tells the control plane of something for the audit log or the metrics.

use std::fmt::Display;

use kvdock_core::Sighting;
use kvdock_history::Doubt;
use kvdock_proto::{Refusal, RefusalCode};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::common::caller::Caller;
use crate::common::log_limit::Throttle;

/// Events that find the queue full are dropped.
const QUEUE_LEN: usize = 4096;

/// What other threads tell the control plane.
#[derive(Debug)]
pub(crate) enum Event {
    /// A caller was refused: who, and the details for the audit log.
    Refused(Caller, Value),
    /// Blocks were dropped that nobody had asked to drop: whose, and the cause's name.
    Emptied(String, &'static str),
    /// Who has erased how many cache salts.
    Erased(Caller, usize),
    /// The bucket is another node's.
    BucketLost,
    /// It is told again and again, since an event may be dropped.
    Bucket(BucketHealth),
    /// A tenant's name, and the model that it uses.
    Sighted(String, Sighting),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BucketHealth {
    pub is_up: bool,
    pub errors: u64,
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

    /// Logs and audits a refusal. `verb` starts the log line, and says whether the caller had a
    /// session.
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
