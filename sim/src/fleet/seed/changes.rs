//! The proof that planned changes cost no hit, and that looking back ends.

use kvdock::Outcome;
use kvdock_core::Shard;
use kvdock_fleet::TableChange;
use kvdock_proto::{BlockId, Op};

use super::{QUIET_MS, Run};
use crate::fleet::host::{Host, TIMEOUT_MS};
use crate::fleet::operator;
use crate::fleet::plan::{LOOK_BACK_S, TENANTS, name};
use crate::oracle::promise;

/// So few that one shard holds them all.
const BLOCKS: u8 = 12;

impl Run {
    pub(super) fn keep_hits(&mut self) {
        for tenant in 0..TENANTS.len() {
            operator::purge(tenant, None, &mut self.store, &mut self.context);
        }
        let [added, drained] = [(); 2].map(|()| self.context.below(self.nodes.len()));
        self.change(&TableChange::Drain(vec![name(added)]));
        let ids = self.chain(b"kept");
        self.expect(Op::Put, &ids, Outcome::Done);

        self.change(&TableChange::Add(vec![name(added)]));
        let changes_spans = self.context.rng.bool();
        if changes_spans {
            self.change(&TableChange::ShortSpans(!self.store.view.state.table.has_short_spans));
        }
        if self.context.rng.bool() {
            self.hosts[0] = Host::new(0, self.hosts[0].tenant, &mut self.context);
        }
        if self.context.rng.bool() {
            self.expect(Op::Put, &ids, Outcome::Exists);
        }
        // The first load sets the blocks moving under the later ones.
        (0..4).for_each(|_| self.expect(Op::Get, &ids, Outcome::Done));
        (0..20).for_each(|_| self.tick(20));

        if self.nodes[drained].has_flash() && !changes_spans {
            self.empty_memory(drained);
        }
        self.change(&TableChange::Drain(vec![name(drained)]));
        self.expect(Op::Lookup, &ids, Outcome::Done);
        (0..80).for_each(|_| self.tick(20));
        // A bucket may have given back a block that had moved.
        let left: u64 = self.nodes[drained].shards().map(Shard::blocks_held).sum();
        promise!("keeps_hits", left == 0 || self.context.plan.has_bucket, "{left} blocks stay");
        self.nodes[drained].crash(&mut self.context);
        self.expect(Op::Get, &ids, Outcome::Done);
    }

    pub(super) fn settle(&mut self) {
        (0..LOOK_BACK_S + 15).for_each(|_| self.tick(1000));
        let ids = self.chain(b"never stored");
        self.expect(Op::Lookup, &ids, Outcome::Absent);
        let before = self.context.oracle.items_answered;
        self.expect(Op::Lookup, &ids, Outcome::Absent);
        let asked = self.context.oracle.items_answered - before;
        promise!("bounded", asked == ids.len(), "a settled fleet was asked for {asked} blocks");
    }

    /// Restarts a node once its blocks are durable on flash.
    fn empty_memory(&mut self, node: usize) {
        (0..30).for_each(|_| self.tick(50));
        self.nodes[node].stop(&mut self.context);
        (0..QUIET_MS / 100).for_each(|_| self.tick(100));
    }

    fn chain(&self, name: &[u8]) -> Vec<BlockId> {
        let mut ids = Vec::new();
        (0..BLOCKS).for_each(|_| ids.push(self.hosts[0].keys[0].named(ids.last(), name)));
        ids
    }

    fn change(&mut self, change: &TableChange) {
        operator::change_table(change, &mut self.store, &mut self.context);
        (0..15).for_each(|_| self.tick(20));
    }

    fn expect(&mut self, op: Op, ids: &[BlockId], outcome: Outcome) {
        self.hosts[0].submit(op, 0, ids, TIMEOUT_MS, &mut self.context);
        while self.hosts[0].has_calls() {
            self.tick(10);
        }
        let outcomes = &self.hosts[0].outcomes;
        let holds = outcomes.iter().all(|own| *own == Some(outcome));
        promise!("keeps_hits", holds, "after a planned change, a {op:?} gave {outcomes:?}");
    }
}
