//! This run of the node, as its fleet and its stores are told of it.

use std::sync::Arc;
use std::time::Duration;

use kvdock_fleet::{PurgeSalts, Run};
use kvdock_history::Stamp;
use tokio::sync::{mpsc, oneshot};

use crate::storage::device_history::DeviceHistory;
use crate::storage::recorder::NewSalts;

/// The longest that a purge waits for the stores to take the new salts.
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) struct OwnRun {
    pub device_history: Arc<DeviceHistory>,
    pub start: u32,
    pub new_salts: Option<mpsc::UnboundedSender<NewSalts>>,
}

impl OwnRun {
    pub(super) fn record(&self) -> Run {
        let Stamp { history, run: id, position } = self.device_history.history().stamp();
        Run { history, id, position, start: self.start, ..Run::default() }
    }

    /// Whether the node's history includes the run `last`, so that it has missed none of that run's
    /// invalidations.
    pub(super) fn follows(&self, last: &Run) -> bool {
        self.device_history.history().includes(stamp_of(last))
    }

    /// Returns once a node that took the stores over would know of the purge.
    pub(super) async fn spread_salts(&self, salts: &PurgeSalts, serial: u64) {
        let (reply, is_done) = oneshot::channel();
        if let Some(recorder) = &self.new_salts
            && recorder.send((salts.encode().into(), serial, reply)).is_ok()
        {
            let _ = tokio::time::timeout(TIMEOUT, is_done).await;
        }
    }
}

pub(super) fn stamp_of(run: &Run) -> Stamp {
    Stamp { history: run.history, run: run.id, position: run.position }
}
