//! The move from one route epoch to the next.

use std::sync::Arc;

use kvdock_proto::{Op, Refusal, RefusalCode, Routes};

use super::StreamServer;
use super::connection::{Connection, Stage};
use crate::LinkId;

impl StreamServer {
    /// Stops serving for at most `longest_ms`, until [`Self::adopt`]. Writes are stopped now, and
    /// reads may finish. The driver keeps new connections waiting meanwhile.
    pub fn begin_handover(&mut self, longest_ms: u64) {
        if self.closing_for.is_none() {
            self.closing_for = Some(RefusalCode::EpochEnded);
            self.handover_ends = self.shard.now() + longest_ms;
            self.refuse_where(RefusalCode::EpochEnded, |connection| {
                let is_paused_read = connection.paused_request.is_some_and(|(op, _)| op != Op::Put);
                (connection.is_answered() && !is_paused_read) || has_only_writes_left(connection)
            });
        }
    }

    pub fn is_handing_over(&self) -> bool {
        self.closing_for == Some(RefusalCode::EpochEnded)
    }

    /// Ends every session of the old epoch, whatever it is in the middle of, and serves the new one.
    pub fn adopt(&mut self, routes: Arc<Routes>, is_member: bool) {
        self.with_shard(|shard| shard.adopt(routes, is_member));
        self.closing_for.take_if(|&mut cause| cause == RefusalCode::EpochEnded);
    }

    pub(super) fn must_stop_writes(&self, connection: &Connection) -> bool {
        self.is_handing_over() && connection.requests.iter().any(|request| request.op == Op::Put)
    }

    /// In a handover, puts that overlapped are given up once the finished ones are answered.
    pub(super) fn due_refusal(&self, link: LinkId) -> Option<Refusal> {
        (self.is_handing_over() && has_only_writes_left(&self.connections[link.0]))
            .then(|| RefusalCode::EpochEnded.into())
    }
}

fn has_only_writes_left(connection: &Connection) -> bool {
    connection.requests.front().is_some_and(|request| {
        request.op == Op::Put && matches!(request.stage, Stage::Receiving | Stage::Copying(_))
    })
}
