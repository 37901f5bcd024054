//! The shim's logic: it routes calls to shards, follows the route table and keeps deadlines.
//!
//! It has no sockets, clock or threads, so that a simulator can drive it. It is not part of the
//! crate's stable interface.

#![allow(missing_docs)]

mod call;
mod connection;
mod handshake;
mod node;
mod payload;
mod search;
mod session;
mod stream;
mod table;

use std::collections::BTreeMap;
use std::time::Duration;

use kvdock_proto::fault_point;
use kvdock_proto::{LONGEST_REMOVAL, Op, Resume, Routes, Welcome};

use self::call::Calls;
pub(crate) use self::call::Checks;
pub use self::call::{Ask, Call, CallId, Piece};
pub use self::handshake::{Handshake, Step};
use self::node::Node;
use self::search::Place;
use self::session::{Event, Part};
pub(crate) use self::stream::{FrameReader, written};
pub use self::stream::{Stream, unexpected};
use self::table::Table;
use crate::{Error, Outcome};

const RECHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// A node's position in the table, and one of its shards.
pub type StreamId = (usize, usize);

/// A connection that the router needs.
#[derive(Clone, Debug)]
pub struct Dial {
    id: u64,
    pub address: String,
    pub shard: u16,
    pub resume: Option<Resume>,
}

/// Calls on a fleet, over one stream `S` to each shard. `P` is a piece of a block's memory.
///
/// A driver reports what has happened with `submit`, `cancel` and the `handle_*` methods. Then it
/// calls [`Self::flush`], and drains [`Self::poll_dial`] and [`Self::poll_finished`]. It may then
/// sleep until one of [`Self::streams`] is ready, or until [`Self::next_deadline`].
#[derive(Debug)]
pub struct Router<S, P> {
    connect_timeout: Duration,
    table: Table,
    /// In the table's order.
    nodes: Vec<Node<S>>,
    calls: Calls<P>,
    now: Duration,
    /// No call's deadline is before this.
    earliest: Duration,
    dials: u64,
}

impl<S: Stream, P: Piece> Router<S, P> {
    /// There is at least one seed.
    pub fn new(seeds: Vec<String>, connect_timeout: Duration) -> Self {
        let table = Table::new(seeds);
        let nodes = table.routes().nodes.iter().map(|_| Node::new()).collect();
        let (now, earliest) = (Duration::ZERO, Duration::MAX);
        Self { connect_timeout, table, nodes, calls: Calls::new(), now, earliest, dials: 0 }
    }

    pub fn routes(&self) -> &Routes {
        self.table.routes()
    }

    pub fn submit(&mut self, mut call: Call<P>) -> CallId {
        if call.ask.is_removal() {
            call.deadline = call.deadline.min(self.now + LONGEST_REMOVAL);
        }
        if self.table.may_start_over(self.now) && !self.has_usable_node() {
            let seeds = self.table.start_over(self.now);
            self.adopt(seeds);
        }
        self.earliest = self.earliest.min(call.deadline);
        let (blocks, id) = (0..call.items.len(), self.calls.insert(call));
        if self.calls[id].deadline <= self.now {
            self.calls[id].error = Some(Error::TimedOut);
        } else if self.calls[id].ask.is_broadcast() {
            self.broadcast(id);
        } else {
            self.route(id, blocks);
        }
        self.calls.end_part(id);
        id
    }

    /// Finishes a call now. Other calls' requests on a connection that it was using are resent.
    pub fn cancel(&mut self, id: CallId) {
        if self.calls.live.contains_key(&id) {
            self.abort(id, &Error::Cancelled);
        } else if let Some((_, call)) = self.calls.finished.iter_mut().find(|own| own.0 == id) {
            call.end_search(&Error::Cancelled);
        }
    }

    pub fn handle_time(&mut self, now: Duration) {
        self.now = now;
        self.table.handle_time(now);
        for at in 0..self.nodes.len() {
            self.nodes[at].handle_time(now);
            self.take_back(at);
        }
        if self.earliest <= now && !fault_point!(IgnoreDeadline) {
            let deadlines = self.calls.live.iter().map(|(&id, call)| (id, call.deadline));
            let (late, later): (Vec<_>, Vec<_>) = deadlines.partition(|&(_, end)| end <= now);
            self.earliest = later.iter().map(|&(_, end)| end).min().unwrap_or(Duration::MAX);
            late.into_iter().for_each(|(id, _)| self.abort(id, &Error::TimedOut));
        }
    }

    /// Takes a stream whose handshake is over, or the reason that there is none.
    pub fn handle_dialed(&mut self, dial: &Dial, dialed: Result<(S, Welcome), Error>) {
        let shard = usize::from(dial.shard);
        // The router may have given up on it.
        let Some(at) = self.nodes.iter().position(|node| node.is_dialing(shard, dial.id)) else {
            return;
        };
        self.nodes[at].handle_dialed(shard, dialed, &self.table, self.now);
        self.take_back(at);
    }

    /// It may change the table, and so what an id means. A read or a write that was meant for
    /// another stream does no harm.
    pub fn handle_readable(&mut self, (at, shard): StreamId) {
        let Some(node) = self.nodes.get_mut(at) else { return };
        let event = node.read(shard, &mut self.calls, &self.table, self.now);
        self.take_back(at);
        match event {
            Some(Event::Routes(routes)) if self.table.is_news(routes.epoch) => self.adopt(routes),
            Some(Event::Stats(id, stats)) => {
                let name = self.table.routes().nodes[at].name.clone();
                self.calls[id].shard_stats.insert((name, shard), stats);
                self.calls.end_part(id);
            }
            _ => {}
        }
    }

    pub fn handle_writable(&mut self, (at, shard): StreamId) {
        let (Some(node), epoch) = (self.nodes.get_mut(at), self.table.epoch()) else { return };
        if let Err(error) = node.write(shard, &mut self.calls, epoch, self.now) {
            // The node may have said why before it closed.
            self.handle_readable((at, shard));
            if self.table.epoch() == epoch && self.nodes[at].is_connected(shard) {
                self.nodes[at].handle_break(shard, error, self.now);
                self.take_back(at);
            }
        }
    }

    /// Starts new requests on each stream that is not known to be full.
    pub fn flush(&mut self) {
        for at in 0..self.nodes.len() {
            let mut from = 0;
            while let Some(shard) = self.nodes.get(at).and_then(|node| node.next_to_flush(from)) {
                self.handle_writable((at, shard));
                from = shard + 1;
            }
        }
    }

    /// Answer with [`Self::handle_dialed`].
    pub fn poll_dial(&mut self) -> Option<Dial> {
        let (id, deadline) = (self.dials, self.now.saturating_add(self.connect_timeout));
        self.nodes.iter_mut().zip(&self.table.routes().nodes).find_map(|(node, route)| {
            let (shard, resume) = node.start_dial(id, deadline, self.now)?;
            self.dials += 1;
            Some(Dial { id, address: route.address.clone(), shard, resume })
        })
    }

    /// A finished call. Nothing will touch its pieces again.
    pub fn poll_finished(&mut self) -> Option<(CallId, Call<P>)> {
        let (id, mut call) = loop {
            let (id, mut call) = self.calls.finished.pop_front()?;
            if call.deadline <= self.now {
                call.end_search(&Error::TimedOut);
            }
            let is_usable = |at: usize| self.nodes[at].outage().is_none();
            let Some(blocks) = call.next_round(&self.table, &is_usable) else { break (id, call) };
            (self.earliest, call.parts) = (self.earliest.min(call.deadline), 1);
            self.calls.live.insert(id, call);
            self.route(id, blocks);
            self.calls.end_part(id);
        };
        call.conclude(self.table.routes());
        self.recheck_corrupt_blocks(&call);
        Some((id, call))
    }

    /// Each stream to watch for reading, and whether to watch for writing too.
    pub fn streams(&mut self) -> impl Iterator<Item = (StreamId, &mut S, bool)> {
        self.nodes.iter_mut().enumerate().flat_map(|(at, node)| {
            node.streams().map(move |(shard, stream, writes)| ((at, shard), stream, writes))
        })
    }

    /// When [`Self::handle_time`] is next due. `None` if nothing is going on.
    pub fn next_deadline(&self) -> Option<Duration> {
        let nodes = self.nodes.iter().filter_map(|node| node.next_deadline(self.now));
        nodes.chain(self.has_calls().then_some(self.earliest)).min()
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.live.is_empty()
    }

    /// If not, new calls fail at once.
    pub fn has_usable_node(&self) -> bool {
        let mut nodes = self.nodes.iter().zip(&self.table.routes().nodes);
        nodes.any(|(node, route)| route.weight > 0 && node.outage().is_none())
    }

    /// Whether a node has no room for this router's connections, though it may serve others.
    pub fn is_shut_out(&self) -> bool {
        self.nodes.iter().filter_map(Node::outage).any(Error::is_lack_of_room)
    }

    /// Ends the sessions, so that the nodes need not keep them for a resume.
    pub fn close(self) {
        self.nodes.into_iter().for_each(Node::say_goodbye);
    }

    /// Queues each block on its shard. A node that is out is passed over, if another can stand in.
    fn route(&mut self, id: CallId, blocks: impl IntoIterator<Item = usize>) {
        let (call, mut span) = (&mut self.calls[id], None);
        for block in blocks {
            let keys = call.placement_keys[block];
            span.take_if(|&mut (known, _)| known != keys);
            let is_usable = |at: usize| self.nodes[at].outage().is_none();
            let place = || (keys, call.place(block, &self.table, &is_usable));
            let at = match span.get_or_insert_with(place).1 {
                Place::Node(at) => at,
                Place::Held => {
                    call.search.hold(block);
                    continue;
                }
                Place::Nowhere => continue,
            };
            if let Some(field) = call.ask.op().and_then(|op| call.items[block].placement_key_in(op))
            {
                *field = keys.under(self.table.routes().spans);
            }
            match self.nodes[at].outage() {
                Some(error) => _ = call.error.get_or_insert_with(|| error.clone()),
                None => self.nodes[at].push_block(id, call, block),
            }
        }
    }

    /// Asks every node, since any of them may have a block from an earlier table.
    fn broadcast(&mut self, id: CallId) {
        let call = &mut self.calls[id];
        call.silent.clear();
        call.shard_stats.clear();
        for (node, route) in self.nodes.iter_mut().zip(&self.table.routes().nodes) {
            match node.outage() {
                _ if route.is_down && !call.ask.is_removal() => {}
                _ if route.weight == 0 && fault_point!(SpareDrainedNodes) => {}
                Some(error) => call.fail(&route.name, error),
                None => node.push_all(id, call),
            }
        }
    }

    /// Finds a new place for each part that a node has given back, or fails it.
    fn take_back(&mut self, at: usize) {
        for (Part { call: id, blocks }, error) in std::mem::take(&mut self.nodes[at].returned) {
            let has_stand_in = self.nodes[at].outage().is_some() && self.has_usable_node();
            let (call, name) = (&mut self.calls[id], &self.table.routes().nodes[at].name);
            match (error, call.ask.is_broadcast()) {
                (None, true) if call.ask.op().is_none() => {
                    call.shard_stats.retain(|(node, _), _| node != name);
                    self.nodes[at].push_all(id, call);
                }
                (None, true) => self.nodes[at].push_broadcast(id, call, blocks),
                (Some(error), is_broadcast) if is_broadcast || !has_stand_in => {
                    call.fail(name, &error);
                }
                _ => self.route(id, blocks),
            }
            self.calls.end_part(id);
        }
    }

    /// Finishes a call at once. Closing its connections is what stops its bytes from moving.
    fn abort(&mut self, id: CallId, error: &Error) {
        for (node, route) in self.nodes.iter_mut().zip(&self.table.routes().nodes) {
            if node.withdraw(id, error, self.now) {
                self.calls[id].fail(&route.name, error);
            }
        }
        self.calls[id].end_search(error);
        self.calls.finish(id);
    }

    /// Routes all that has not been sent by a new table. Connections to nodes that stay are kept,
    /// and a request that one of them refuses for its epoch is routed when it comes back.
    fn adopt(&mut self, routes: Routes) {
        // A node may have died in an epoch that was skipped, and left sockets that would only hang.
        let has_skipped = self.table.epoch() > 0 && routes.epoch != self.table.epoch() + 1;
        let addresses =
            self.table.replace(routes, self.now).nodes.into_iter().map(|route| route.address);
        let mut old: BTreeMap<String, Node<S>> = addresses.zip(self.nodes.drain(..)).collect();
        let mut parts = Vec::new();
        for route in &self.table.routes().nodes {
            let mut node = old.remove(&route.address).unwrap_or_else(Node::new);
            let closes = |is_busy: bool| route.is_down || (has_skipped && !is_busy);
            node.handle_new_table(closes, self.now, &mut parts);
            self.nodes.push(node);
        }
        for mut node in old.into_values() {
            node.handle_new_table(|is_busy| is_busy, self.now, &mut parts);
            node.say_goodbye();
        }
        let broadcasts = self.calls.live.iter().filter(|(_, call)| call.ask.is_broadcast());
        for id in broadcasts.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.broadcast(id);
        }
        for Part { call: id, blocks } in parts {
            if !self.calls[id].ask.is_broadcast() {
                self.route(id, blocks);
            }
            self.calls.end_part(id);
        }
    }

    /// Has the node verify its own copies of blocks that failed their checksum here.
    fn recheck_corrupt_blocks(&mut self, call: &Call<P>) {
        let is_corrupt = |&block: &usize| call.outcomes[block] == Some(Outcome::Corrupt);
        let mut corrupt = (0..call.items.len()).filter(is_corrupt).peekable();
        if let (Ask::Blocks { keys, .. }, Some(_)) = (&call.ask, corrupt.peek()) {
            let ask = Ask::blocks(Op::Recheck, keys.clone());
            let mut recheck = Call::new(ask, self.now + RECHECK_TIMEOUT);
            corrupt.for_each(|block| recheck.push(call.items[block], call.placement_keys[block]));
            self.submit(recheck);
        }
    }
}
