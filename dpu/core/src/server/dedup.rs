//! A session's dedup records, which give a repeated mutation its first outcome.
//!
//! There is one record for each id of the window, so a live one is never in another's way. Only
//! the host's ack watermark frees them; no clock does.

use kvdock_proto::fault_point;
use kvdock_proto::{Item, MAX_ITEMS, RequestHead, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Running,
    /// Its link was lost before it committed anything, so a repeat runs it.
    Abandoned,
    Finished,
}

#[derive(Clone, Debug)]
pub(crate) struct Record {
    id: u64,
    arguments: u64,
    progress: Progress,
    /// Item `n` was offered this generation plus `n`.
    pub first_generation: u64,
    pub statuses: [Status; MAX_ITEMS as usize],
}

#[derive(Debug)]
pub(crate) struct DedupWindow {
    ack_watermark: u64,
    records: Box<[Option<Record>]>,
}

impl DedupWindow {
    pub fn new(window: u16) -> Self {
        Self { ack_watermark: 0, records: vec![None; window.into()].into() }
    }

    pub fn has_live_records(&self) -> bool {
        self.records.iter().flatten().any(|record| record.id >= self.ack_watermark)
    }

    /// Moves the ack watermark, then gives the request's first outcome, or `None` if it is to run.
    /// `arguments` hashes what the request asks for.
    pub fn check(
        &mut self,
        head: &RequestHead,
        arguments: impl FnOnce() -> u64,
    ) -> Result<Option<&Record>, Status> {
        let ack_watermark = self.ack_watermark.max(head.ack_watermark);
        if head.id.checked_sub(ack_watermark).is_none_or(|ahead| ahead >= self.records.len() as u64)
        {
            return Err(Status::OutsideWindow);
        }
        self.ack_watermark = ack_watermark;
        match self.record(head.id) {
            None => Ok(None),
            Some(record) if record.arguments != arguments() && !fault_point!(IgnoreConflict) => {
                Err(Status::Conflict)
            }
            Some(record) => match record.progress {
                Progress::Running => Err(Status::InProgress),
                Progress::Abandoned => Ok(None),
                Progress::Finished if fault_point!(RunRepeatAgain) => Ok(None),
                Progress::Finished => Ok(Some(record)),
            },
        }
    }

    /// Opens the record of a mutation that [`Self::check`] let run.
    pub fn begin(&mut self, id: u64, arguments: u64, first_generation: u64) {
        let (progress, statuses) = (Progress::Running, [Status::Ok; MAX_ITEMS as usize]);
        *self.slot(id) = Some(Record { id, arguments, progress, first_generation, statuses });
    }

    pub fn finish(&mut self, id: u64, items: &[Item]) {
        if let Some(record) = self.record(id) {
            record.progress = Progress::Finished;
            for (status, item) in record.statuses.iter_mut().zip(items) {
                *status = item.status;
            }
        }
    }

    pub fn abandon(&mut self, id: u64) {
        if let Some(record) = self.record(id) {
            record.progress = Progress::Abandoned;
        }
    }

    fn record(&mut self, id: u64) -> Option<&mut Record> {
        self.slot(id).as_mut().filter(|record| record.id == id)
    }

    #[allow(clippy::cast_possible_truncation)] // The remainder is below a `usize`.
    fn slot(&mut self, id: u64) -> &mut Option<Record> {
        &mut self.records[(id % self.records.len() as u64) as usize]
    }
}
