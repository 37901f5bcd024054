//! The calls that say what should become of blocks. They change only what is evicted next, and
//! where a block waits.

use std::time::Duration;

use kvdock_proto::{BlockId, BlockKey, Item, Op, retention_name};

use crate::lent::Lent;
use crate::router::Call;
use crate::{Namespace, Report};

impl Namespace {
    /// Keeps blocks ahead of the tenant's others until `time` has passed, or 49 days at most. They
    /// need not be stored yet. To set a new end, retain them all again under the same `session_id`.
    /// An empty one stands for the last of the blocks.
    pub fn retain(&self, ids: &[BlockId], time: Duration, session_id: &str) -> Report {
        self.lanes.run(named(self.call_on(Op::Retain, ids), ids, session_id).lasting(time))
    }

    /// Retains blocks until `session_id` is released, and ahead of those that are only retained.
    pub fn pin(&self, ids: &[BlockId], session_id: &str) -> Report {
        self.lanes.run(named(self.call_on(Op::Retain, ids), ids, session_id).flagged())
    }

    /// Ends all that `session_id` retains or pins. Those blocks and `ids` are then the first to be
    /// evicted, unless another session id retains them or they are used again.
    pub fn release(&self, ids: &[BlockId], session_id: &str) -> Report {
        let mut ending = self.call(Op::Release, 1).flagged();
        ending.push_item(Item::new(BlockKey::default()));
        let ended = self.lanes.run(named(ending, ids, session_id));
        let mut report = self.lanes.run(self.call_on(Op::Release, ids));
        report.error = ended.into_result().err().or(report.error);
        report
    }

    /// Starts to bring blocks from flash or the cold tier into the node's memory, and does not wait
    /// for them. The report is like a lookup's, but every length is zero.
    pub fn prefetch(&self, ids: &[BlockId]) -> Report {
        self.lanes.run(self.call_on(Op::Prefetch, ids))
    }
}

fn named(mut call: Call<Lent>, ids: &[BlockId], session_id: &str) -> Call<Lent> {
    let last = ids.last().filter(|_| session_id.is_empty()).map(BlockId::key);
    let name = retention_name(last.as_ref().map_or(session_id.as_bytes(), |key| &key.0));
    call.items.iter_mut().for_each(|item| item.generation = name);
    call
}
