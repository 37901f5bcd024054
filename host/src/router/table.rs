//! The route table that calls follow, and what to do when every node in it is out.

use std::time::Duration;

use kvdock_proto::fault_point;
use kvdock_proto::{Placement, PlacementKeys, Route, Routes, Spans};

/// With every node out, the seeds are asked again at most this often.
const START_OVER_TIME: Duration = Duration::from_secs(1);
/// For so long after that, an older table is refused, since a node that was cut off may have one.
/// Later on, the fleet may have been founded anew.
const TIME_TO_REMEMBER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Table {
    seeds: Vec<String>,
    /// Until a node shows an epoch, the seeds are the table.
    routes: Routes,
    placement: Placement,
    /// Of earlier tables, each with when it is no longer looked at.
    past: Vec<(Placement, Spans, Duration)>,
    starts_over_from: Duration,
    /// The epoch that was last given up, and until when that counts.
    remembered: Option<(u64, Duration)>,
}

impl Table {
    pub fn new(seeds: Vec<String>) -> Self {
        let routes = routes_of(seeds.clone());
        let placement = Placement::new(&routes);
        let (past, starts_over_from) = (Vec::new(), START_OVER_TIME);
        Self { seeds, routes, placement, past, starts_over_from, remembered: None }
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    pub fn epoch(&self) -> u64 {
        self.routes.epoch
    }

    /// Whether a node at this epoch may have missed its own removal, or a purge.
    pub fn is_stale(&self, epoch: u64) -> bool {
        epoch < self.remembered.map_or(0, |(least, _)| least).max(self.epoch())
    }

    /// Whether a table of this epoch should replace this one.
    pub fn is_news(&self, epoch: u64) -> bool {
        (epoch > self.epoch() && !self.is_stale(epoch))
            || (epoch != self.epoch() && fault_point!(TakeOlderTable))
    }

    /// In place of a node that is not usable, it is the one that a table without that node would pick.
    pub fn owner(&self, keys: PlacementKeys, is_usable: impl Fn(usize) -> bool) -> usize {
        if self.routes.nodes.len() == 1 {
            return 0;
        }
        let placement_key = keys.under(self.routes.spans);
        let usable = self.placement.owner(placement_key, is_usable);
        usable.or_else(|| self.placement.owner(placement_key, |_| true)).unwrap_or(0)
    }

    pub fn looks_back(&self) -> bool {
        !self.past.is_empty()
    }

    /// The running nodes, apart from its owner, that earlier tables gave a span. The latest first.
    pub fn earlier_owners(&self, keys: PlacementKeys) -> Vec<usize> {
        let mut owners = Vec::new();
        for (placement, spans, _) in &self.past {
            let is_other = |at: &usize| !owners.contains(at) && *at != self.owner(keys, |_| true);
            let owner = placement.owner(keys.under(*spans), |_| true).filter(is_other);
            owners.extend(owner.filter(|&at| !self.routes.nodes[at].is_down));
        }
        owners
    }

    /// Gives the old routes.
    pub fn replace(&mut self, routes: Routes, now: Duration) -> Routes {
        self.placement = Placement::new(&routes);
        let past = routes.past.iter().map(|layout| {
            let until = now + Duration::from_secs(layout.lasts_s.into());
            (self.placement.under(layout), layout.spans, until)
        });
        self.past = past.collect();
        std::mem::replace(&mut self.routes, routes)
    }

    pub fn handle_time(&mut self, now: Duration) {
        self.remembered.take_if(|&mut (_, until)| until <= now);
        self.past.retain(|&(.., until)| now < until || fault_point!(LookBackForEver));
    }

    pub fn may_start_over(&self, now: Duration) -> bool {
        self.epoch() > 0 && now >= self.starts_over_from
    }

    /// A table of the seeds and the known nodes, so that any of them can give the next.
    pub fn start_over(&mut self, now: Duration) -> Routes {
        self.starts_over_from = now + START_OVER_TIME;
        self.remembered = Some((self.epoch(), now + TIME_TO_REMEMBER));
        let known = self.routes.nodes.iter().map(|route| &route.address);
        routes_of(self.seeds.iter().chain(known).cloned().collect())
    }
}

fn routes_of(mut addresses: Vec<String>) -> Routes {
    addresses.sort();
    addresses.dedup();
    let route =
        |address: String| Route { name: address.clone(), address, weight: 1, is_down: false };
    Routes { nodes: addresses.into_iter().map(route).collect(), ..Routes::default() }
}
