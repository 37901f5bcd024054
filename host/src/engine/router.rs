//! Sends each span of a call to its node, around nodes that are out, by a table that it keeps current.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use kvdock_proto::{Op, Placement, RefusalCode, Route, Routes, Token};

use super::call::{Ask, Call, CallId, Piece};
use super::split::{Share, Split};
use super::{Engine, Stream};
use crate::{Error, Outcome};

/// With every node out, it asks its seeds again at most this often.
const START_OVER_TIME: Duration = Duration::from_secs(1);
/// So long it then refuses a table older than the one it had, which a node that was cut off may
/// have. After that, the fleet may have been founded anew.
const TIME_TO_REMEMBER: Duration = Duration::from_secs(60);

/// Names a node within its router. Ids are not reused.
pub type NodeId = u64;

#[derive(Debug)]
struct Node<S, P> {
    id: NodeId,
    engine: Engine<S, P>,
    /// By the engine's id: the router's call that each is a share of.
    shares: BTreeMap<CallId, (CallId, Share)>,
    is_fetching: bool,
}

/// After any event a driver calls [`Self::flush`], then polls for finished calls and for each
/// engine's dials.
#[derive(Debug)]
pub struct Router<S, P> {
    token: Token,
    connect_timeout: Duration,
    seeds: Vec<String>,
    /// Until a node shows an epoch, the seeds are the table.
    routes: Routes,
    placement: Placement,
    /// In the table's order.
    nodes: Vec<Node<S, P>>,
    calls: BTreeMap<CallId, Split<P>>,
    /// Calls with no share out, until a new table comes.
    parked: Vec<CallId>,
    finished: VecDeque<(CallId, Call<P>)>,
    last_id: u64,
    now: Duration,
    starts_over_from: Duration,
    /// The epoch that it last gave up, and until when that counts.
    remembered: Option<(u64, Duration)>,
}

impl<S: Stream, P: Piece> Router<S, P> {
    /// There is at least one seed.
    pub fn new(token: Token, seeds: Vec<String>, connect_timeout: Duration) -> Self {
        let (routes, placement, nodes, calls, parked, finished) = Default::default();
        let (last_id, now, starts_over_from, remembered) = Default::default();
        let mut router = Self {
            token,
            connect_timeout,
            seeds,
            routes,
            placement,
            nodes,
            calls,
            parked,
            finished,
            last_id,
            now,
            starts_over_from,
            remembered,
        };
        router.start_over();
        router
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    pub fn submit(&mut self, call: Call<P>) -> CallId {
        if self.routes.epoch > 0 && self.now >= self.starts_over_from && !self.has_usable_node() {
            self.start_over();
        }
        self.last_id += 1;
        self.calls.insert(self.last_id, Split::new(call));
        self.dispatch(self.last_id);
        self.last_id
    }

    pub fn cancel(&mut self, id: CallId) {
        let Some(split) = self.calls.get_mut(&id) else { return };
        split.call.error = Some(Error::Cancelled);
        for Node { engine, shares, .. } in &mut self.nodes {
            shares
                .iter()
                .filter(|(_, (of, _))| *of == id)
                .for_each(|(&share, _)| engine.cancel(share));
        }
        self.end_parked(|parked, _| parked == id, &Error::Cancelled);
    }

    pub fn handle_time(&mut self, now: Duration) {
        self.now = now;
        self.nodes.iter_mut().for_each(|node| node.engine.handle_time(now));
        if self.remembered.take_if(|&mut (_, until)| until <= now).is_some() {
            self.set_least_epoch();
        }
        self.end_parked(|_, deadline| deadline <= now, &Error::TimedOut);
    }

    /// When [`Self::handle_time`] is next due. `None` if nothing is going on.
    pub fn next_deadline(&self) -> Option<Duration> {
        let parked = self.parked.iter().map(|id| self.calls[id].call.deadline);
        self.nodes.iter().filter_map(|node| node.engine.next_deadline()).chain(parked).min()
    }

    /// Takes in the shares that have finished, and starts what can be started.
    pub fn flush(&mut self) {
        loop {
            while self.collect() {}
            self.nodes.iter_mut().for_each(|node| node.engine.flush());
            if !self.collect() {
                return;
            }
        }
    }

    /// A finished call. Nothing will touch its pieces again.
    pub fn poll_finished(&mut self) -> Option<(CallId, Call<P>)> {
        self.finished.pop_front()
    }

    /// Each node that has something going on, with its address.
    pub fn engines(&mut self) -> impl Iterator<Item = (NodeId, &str, &mut Engine<S, P>)> {
        let nodes = self.nodes.iter_mut().zip(&self.routes.nodes);
        let busy = nodes
            .filter(|(node, _)| node.engine.has_calls() || node.engine.next_deadline().is_some());
        busy.map(|(node, route)| (node.id, &*route.address, &mut node.engine))
    }

    /// `None` if the node has left the table.
    pub fn engine(&mut self, id: NodeId) -> Option<&mut Engine<S, P>> {
        self.nodes.iter_mut().find(|node| node.id == id).map(|node| &mut node.engine)
    }

    pub fn is_shut_out(&self) -> bool {
        self.nodes.iter().any(|node| node.engine.is_shut_out())
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty() || self.nodes.iter().any(|node| node.engine.has_calls())
    }

    pub fn close(self) {
        self.nodes.into_iter().for_each(|node| node.engine.close());
    }

    fn has_usable_node(&self) -> bool {
        self.nodes
            .iter()
            .zip(&self.routes.nodes)
            .any(|(node, route)| route.weight > 0 && !node.engine.is_out())
    }

    fn dispatch(&mut self, id: CallId) {
        let shares = self.share_out(&self.calls[&id].call);
        let Some(split) = self.calls.get_mut(&id) else { return };
        (split.needs_another_round, split.silent, split.call.stats) = Default::default();
        if shares.is_empty() {
            return self.finish(id, None);
        }
        for (at, share) in shares {
            let node = &mut self.nodes[at];
            node.shares.insert(node.engine.submit(split.take(&share)), (id, share));
        }
    }

    /// There are none if nothing is left to ask.
    fn share_out(&self, call: &Call<P>) -> Vec<(usize, Share)> {
        // What other nodes have said of an invalidation does not spare the last one from it.
        let is_begun = || call.outcomes.iter().any(Option::is_some);
        if self.nodes.len() == 1 && !(call.ask.op() == Some(Op::Invalidate) && is_begun()) {
            return vec![(0, Share::Whole)];
        }
        // Any node may have a block from an earlier table.
        if let op @ (None | Some(Op::Invalidate)) = call.ask.op() {
            let is_asked = |&at: &usize| op.is_some() || !self.routes.nodes[at].is_down;
            return (0..self.nodes.len()).filter(is_asked).map(|at| (at, Share::Copy)).collect();
        }
        let (mut shares, mut span) = (BTreeMap::<usize, Vec<usize>>::new(), None);
        for block in (0..call.items.len()).filter(|&block| call.outcomes[block].is_none()) {
            let placement_key = call.placement_keys[block];
            span.take_if(|&mut (known, _)| known != placement_key);
            let (_, owner) =
                *span.get_or_insert_with(|| (placement_key, self.owner(placement_key)));
            shares.entry(owner).or_default().push(block);
        }
        match shares.len() {
            1 => shares.into_keys().map(|at| (at, Share::Whole)).collect(),
            _ => shares.into_iter().map(|(at, blocks)| (at, Share::Blocks(blocks))).collect(),
        }
    }

    /// In place of a node that is out, it is the one that a table without that node would pick.
    fn owner(&self, placement_key: u64) -> usize {
        let usable = self.placement.owner(placement_key, |at| !self.nodes[at].engine.is_out());
        usable.or_else(|| self.placement.owner(placement_key, |_| true)).unwrap_or(0)
    }

    /// Takes in one finished share or table. False if there is none.
    fn collect(&mut self) -> bool {
        let mut nodes = self.nodes.iter_mut().enumerate();
        let finished = nodes.find_map(|(at, node)| Some((at, node.engine.poll_finished()?)));
        let Some((at, (id, part))) = finished else { return false };
        if matches!(part.ask, Ask::Routes) {
            self.nodes[at].is_fetching = false;
            part.routes
                .filter(|routes| routes.epoch > self.routes.epoch)
                .into_iter()
                .for_each(|routes| self.adopt(routes));
            std::mem::take(&mut self.parked).into_iter().for_each(|id| self.dispatch(id));
        } else if let Some(done) = self.take_back(at, id, part) {
            self.conclude(done);
        }
        true
    }

    /// Gives the share's call, if that has no other share out.
    fn take_back(&mut self, at: usize, id: CallId, mut part: Call<P>) -> Option<CallId> {
        let is_fleet = self.nodes.len() > 1;
        let has_stand_in = is_fleet && self.nodes[at].engine.is_out() && self.has_usable_node();
        let node = &mut self.nodes[at];
        let (id, share) = node.shares.remove(&id)?;
        let (split, mut error) = (self.calls.get_mut(&id)?, part.error.take());
        let is_stale =
            error.as_ref().is_some_and(|error| error.is_refusal(RefusalCode::EpochEnded));
        if node.engine.ahead.is_some()
            && is_stale
            && !std::mem::replace(&mut node.is_fetching, true)
        {
            node.engine.submit(Call::new(Ask::Routes, self.now + self.connect_timeout));
        }
        let is_copy = matches!(share, Share::Copy);
        if is_stale || (error.is_some() && has_stand_in && !is_copy) {
            (split.needs_another_round, error) = (true, None);
            part.outcomes
                .iter_mut()
                .for_each(|outcome| _ = outcome.take_if(|o| *o == Outcome::Failed));
        } else {
            part.outcomes.iter_mut().for_each(|outcome| _ = outcome.get_or_insert(Outcome::Failed));
        }
        let earlier = split.call.error.take();
        split.give_back(&share, part);
        if let Some(error) = error.take_if(|_| is_copy) {
            split.silent.push((self.routes.nodes[at].name.clone(), error));
        }
        split.call.error = earlier.or(error);
        (split.out == 0).then_some(id)
    }

    fn conclude(&mut self, id: CallId) {
        let Some(split) = self.calls.get_mut(&id) else { return };
        if !split.needs_another_round || split.call.error == Some(Error::Cancelled) {
            self.finish(id, None);
        } else if split.call.deadline <= self.now {
            self.finish(id, Some(Error::TimedOut));
        } else if self.nodes.iter().any(|node| node.is_fetching) {
            self.parked.push(id);
        } else {
            self.dispatch(id);
        }
    }

    fn end_parked(&mut self, is_over: impl Fn(CallId, Duration) -> bool, error: &Error) {
        let over: Vec<_> =
            self.parked.extract_if(.., |id| is_over(*id, self.calls[id].call.deadline)).collect();
        over.into_iter().for_each(|id| self.finish(id, Some(error.clone())));
    }

    fn finish(&mut self, id: CallId, error: Option<Error>) {
        let Some(Split { mut call, silent, .. }) = self.calls.remove(&id) else { return };
        call.error = call.error.or(error);
        let (names, causes): (Vec<_>, Vec<_>) = silent.into_iter().unzip();
        let has_copies = self.nodes.len() > 1 || !names.is_empty();
        if matches!(call.ask, Ask::Stats) {
            let down = self
                .routes
                .nodes
                .iter()
                .filter(|route| route.is_down)
                .map(|route| route.name.clone());
            call.error =
                call.error.or(causes.into_iter().next().filter(|_| call.stats.shards == 0));
            (call.stats.epoch, call.stats.nodes) = (self.routes.epoch, self.nodes.len());
            call.stats.unreachable = names.into_iter().chain(down).collect();
        } else if let Some(cause) = causes.into_iter().next() {
            if call.error.is_none() && self.routes.epoch > 0 {
                call.answered.clone_from(&call.outcomes);
            }
            call.error = Some(Error::Unacknowledged { nodes: names, cause: cause.into() });
        }
        if call.ask.op() == Some(Op::Invalidate) && call.error.is_some() && has_copies {
            call.outcomes.fill(Some(Outcome::Failed));
        }
        self.finished.push_back((id, call));
    }

    /// Forgets the table but not its nodes, and takes the next that any of them or of the seeds has.
    fn start_over(&mut self) {
        let mut addresses = self.seeds.clone();
        addresses.extend(self.routes.nodes.iter().map(|route| route.address.clone()));
        addresses.sort();
        addresses.dedup();
        let route =
            |address: String| Route { name: address.clone(), address, weight: 1, is_down: false };
        self.starts_over_from = self.now + START_OVER_TIME;
        self.remembered = Some((self.routes.epoch, self.now + TIME_TO_REMEMBER));
        self.adopt(Routes { epoch: 0, nodes: addresses.into_iter().map(route).collect() });
        std::mem::take(&mut self.parked).into_iter().for_each(|id| self.dispatch(id));
    }

    /// Takes every share back, and parks the calls that are not finished.
    fn adopt(&mut self, routes: Routes) {
        for at in 0..self.nodes.len() {
            self.nodes[at].engine.set_epoch(routes.epoch);
            self.nodes[at].is_fetching = false;
            while let Some((id, part)) = self.nodes[at].engine.poll_finished() {
                match self.take_back(at, id, part) {
                    Some(id)
                        if self.calls[&id].needs_another_round
                            && self.calls[&id].call.error != Some(Error::Cancelled) =>
                    {
                        self.parked.push(id)
                    }
                    Some(id) => self.finish(id, None),
                    None => {}
                }
            }
        }
        let addresses = std::mem::replace(&mut self.routes, routes)
            .nodes
            .into_iter()
            .map(|route| route.address);
        let mut old: BTreeMap<String, Node<S, P>> = addresses.zip(self.nodes.drain(..)).collect();
        for route in &self.routes.nodes {
            self.nodes.push(old.remove(&route.address).unwrap_or_else(|| {
                let mut engine = Engine::new(self.token.clone(), self.connect_timeout);
                engine.handle_time(self.now);
                engine.set_epoch(self.routes.epoch);
                self.last_id += 1;
                Node { id: self.last_id, engine, shares: BTreeMap::new(), is_fetching: false }
            }));
        }
        old.into_values().for_each(|node| node.engine.close());
        self.placement = Placement::new(&self.routes);
        self.set_least_epoch();
    }

    fn set_least_epoch(&mut self) {
        let least = self.remembered.map_or(0, |(epoch, _)| epoch);
        self.nodes.iter_mut().for_each(|node| node.engine.least_epoch = least);
    }
}
