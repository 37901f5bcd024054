//! This run of the node, as its fleet and its stores are told of it.

use std::sync::Arc;
use std::time::Duration;

use kvdock_fleet::{Marks, Run};
use kvdock_history::Stamp;
use tokio::sync::{mpsc, oneshot};

use crate::storage::history::Ledger;
use crate::storage::recorder::NewMarks;

/// A purge waits so long for a device that is slow to take its marks.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct OwnRun {
    pub ledger: Arc<Ledger>,
    pub start: u32,
    pub new_marks: Option<mpsc::UnboundedSender<NewMarks>>,
}

impl OwnRun {
    pub(super) fn record(&self) -> Run {
        let Stamp { history, run: id, position } = self.ledger.history().stamp();
        Run { history, id, position, start: self.start, ..Run::default() }
    }

    /// Whether the node has seen all that `last` did.
    pub(super) fn follows(&self, last: &Run) -> bool {
        self.ledger.history().includes(stamp_of(last))
    }

    /// Returns once a node that took the stores over would know of the purge.
    pub(super) async fn spread_marks(&self, marks: &Marks, serial: u64) {
        let (reply, is_done) = oneshot::channel();
        if let Some(recorder) = &self.new_marks
            && recorder.send((marks.encode().into(), serial, reply)).is_ok()
        {
            let _ = tokio::time::timeout(PATIENCE, is_done).await;
        }
    }
}

pub(super) fn stamp_of(run: &Run) -> Stamp {
    Stamp { history: run.history, run: run.id, position: run.position }
}
