//! Carries blocks between nodes, as their control planes do.

use kvdock_core::Departure;
use kvdock_proto::Status;

use super::context::Context;
use super::node::Node;
use super::oracle::Commit;
use super::plan::{Fault, number};

#[derive(Debug)]
struct Parcel {
    /// The sender and its count of starts, unless it has given up waiting for the answer.
    from: Option<(usize, u64)>,
    departure: Departure,
    /// What the oracle knew of the block when it left.
    origin: Commit,
    due: u64,
}

#[derive(Debug, Default)]
pub struct Moves(Vec<Parcel>);

impl Moves {
    pub fn turn(&mut self, nodes: &mut [Node], context: &mut Context) {
        for (at, node) in nodes.iter_mut().enumerate() {
            let from = Some((at, node.starts));
            if self.0.iter().any(|parcel| parcel.from == from) {
                continue;
            }
            for departure in node.drivers().flat_map(|driver| driver.poll_departures()) {
                let origin = context.oracle.block_leaves(at, &departure.head);
                let is_late = context.strikes(Fault::DelayedMove);
                let due = context.now + context.rng.u64(..if is_late { 4000 } else { 60 });
                self.0.push(Parcel { from: from.filter(|_| !is_late), departure, origin, due });
            }
        }
        let now = context.now;
        for parcel in self.0.extract_if(.., |parcel| parcel.due <= now) {
            parcel.deliver(nodes, context);
        }
    }
}

impl Parcel {
    fn deliver(self, nodes: &mut [Node], context: &mut Context) {
        let Departure { to, head, bytes, ticket } = self.departure;
        let (to, shard) = (number(&to), usize::from(head.key.shard(context.plan.shards)));
        let Some(driver) = nodes[to].drivers().nth(shard) else { return };
        let status = driver.handle_move(&head, &bytes);
        match status {
            Status::Ok => context.oracle.block_arrives(to, &head, self.origin, &mut context.tally),
            Status::Cancelled => context.tally.mark("move.fenced"),
            _ => {}
        }
        if let Some((from, _)) = self.from.filter(|&(at, starts)| nodes[at].starts == starts)
            && let Some(driver) = nodes[from].drivers().nth(shard)
        {
            driver.server.with_shard(|shard| shard.handle_moved(ticket, status));
        }
    }
}
