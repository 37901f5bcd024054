//! The shim's real router, and the application above it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvdock::router::{Ask, Call, CallId, Router};
use kvdock::{Error, Outcome};
use kvdock_fleet::FleetState;
use kvdock_proto::{BlockId, CacheIdentity, Deferral, Item, KeySpace, Op, SaltTag};

use super::context::Context;
use super::network::{End, Network};
use super::node::Node;
use super::oracle::{Asked, payload};
use super::plan::{Fault, MODELS, TENANTS, name, number, token};
use super::store::Store;
use crate::dials::{Dials, move_bytes};
use crate::oracle::promise;

/// The shim's defaults.
const CONNECT_TIMEOUT_MS: u64 = 3000;
pub const TIMEOUT_MS: u64 = 5000;
const CALLS_PER_HOST: usize = 3;
/// So few, that hosts meet on the same blocks.
const PROMPTS: u8 = 3;
const BLOCKS_PER_PROMPT: u8 = 8;
/// That of the last prompt.
const CACHE_SALT: &[u8] = b"user";

#[derive(Debug)]
pub struct Host {
    number: usize,
    pub tenant: usize,
    router: Router<End, Vec<u8>>,
    dials: Dials<End>,
    /// By model.
    pub keys: [Arc<KeySpace>; MODELS.len()],
    prompts: Vec<(usize, Vec<BlockId>)>,
    open: BTreeMap<CallId, Asked>,
    /// Those of the last call to finish.
    pub outcomes: Vec<Option<Outcome>>,
}

impl Host {
    pub fn new(number: usize, tenant: usize, context: &mut Context) -> Self {
        let keys = MODELS.map(|model| KeySpace::new(CacheIdentity::opaque(TENANTS[tenant], model)));
        let keys = keys.map(|keys| Arc::new(keys.expect("it is valid")));
        let prompt = |prompt: u8| {
            let (model, mut ids) = (usize::from(prompt) % MODELS.len(), Vec::<BlockId>::new());
            let keys =
                keys[model].with_cache_salt(if prompt == PROMPTS - 1 { CACHE_SALT } else { b"" });
            (0..BLOCKS_PER_PROMPT).for_each(|_| ids.push(keys.named(ids.last(), &[prompt])));
            (model, ids)
        };
        let prompts = (0..PROMPTS).map(prompt).collect();
        let seeds = (0..=context.below(2)).map(|_| name(context.below(context.plan.nodes)));
        let router = Router::new(seeds.collect(), Duration::from_millis(CONNECT_TIMEOUT_MS));
        let dials = Dials::new(token(tenant), CONNECT_TIMEOUT_MS);
        let mut host = Self {
            number,
            tenant,
            router,
            dials,
            keys,
            prompts,
            open: BTreeMap::new(),
            outcomes: vec![],
        };
        context.oracle.host_starts(number);
        host.show_table(context);
        host
    }

    pub fn has_calls(&self) -> bool {
        self.router.has_calls() || !self.open.is_empty()
    }

    pub fn close(self) {
        self.router.close();
    }

    /// Makes or cancels a call.
    pub fn act(&mut self, context: &mut Context) {
        if context.strikes(Fault::HostRestart) {
            *self = Self::new(self.number, self.tenant, context);
        } else if let Some(&id) = self.open.keys().next()
            && context.strikes(Fault::CancelledCall)
        {
            self.router.cancel(id);
        } else if context.strikes(Fault::Erase) {
            let keys = KeySpace::new(CacheIdentity::of_erase(TENANTS[self.tenant]));
            let ask = Ask::blocks(Op::Erase, Arc::new(keys.expect("it is valid")));
            let mut call = Call::new(ask, Duration::from_millis(context.now + TIMEOUT_MS));
            call.push_item(Item::new(SaltTag::of_salt(CACHE_SALT).key()));
            self.start(call, 0, context);
        } else if self.open.len() < CALLS_PER_HOST && context.one_in(3) {
            let ops = [Op::Put, Op::Put, Op::Get, Op::Get, Op::Get, Op::Lookup, Op::Invalidate];
            let op = ops[context.below(ops.len())];
            let (model, ids) = &self.prompts[context.below(self.prompts.len())];
            let ids: Vec<_> = ids.iter().copied().filter(|_| context.rng.bool()).collect();
            let is_hasty = !context.plan.is_calm && context.one_in(3);
            let timeout = if is_hasty { context.rng.u64(20..1500) } else { TIMEOUT_MS };
            self.submit(op, *model, &ids, timeout, context);
        }
    }

    pub fn submit(
        &mut self,
        op: Op,
        model: usize,
        ids: &[BlockId],
        timeout: u64,
        context: &mut Context,
    ) {
        let (deadline, version) = (context.now + timeout, context.rng.u64(1..));
        let ask = Ask::blocks(op, self.keys[model].clone());
        let mut call = Call::new(ask, Duration::from_millis(deadline));
        for id in ids {
            call.push_block(id);
            if matches!(op, Op::Put | Op::Get) {
                let mut bytes = payload(&id.key(), version);
                if op == Op::Get {
                    bytes.fill(0);
                }
                let rest = bytes.split_off(context.below(2) * context.below(bytes.len()));
                [bytes, rest].into_iter().for_each(|piece| call.push_piece(piece));
            }
        }
        self.start(call, model, context);
    }

    fn start(&mut self, call: Call<Vec<u8>>, model: usize, context: &mut Context) {
        let asked = context.oracle.host_asks((self.tenant, model), &call, self.router.routes());
        self.router.handle_time(Duration::from_millis(context.now));
        self.open.insert(self.router.submit(call), asked);
        self.show_table(context);
    }

    /// Does what the shim's driver does each time that it wakes.
    pub fn turn(
        &mut self,
        network: &mut Network,
        nodes: &mut [Node],
        store: &mut Store,
        context: &mut Context,
    ) {
        move_bytes(&mut self.router, End::is_readable);
        self.show_table(context);
        self.router.handle_time(Duration::from_millis(context.now));
        self.dials.turn(&mut self.router, context.now, |dial| {
            let node = number(&dial.address);
            let (own, theirs) = network.connect(self.number, node);
            nodes[node].accept(theirs).then_some((own, [0; 32]))
        });
        self.router.flush();
        self.show_table(context);
        while let Some((id, mut call)) = self.router.poll_finished() {
            defer(&mut call, self.router.routes().epoch, nodes, store, context);
            let asked = self.open.remove(&id).expect("a call finishes once");
            let Context { oracle, tally, plan, now, .. } = context;
            oracle.call_ends(&asked, &call, self.router.routes(), plan.is_calm, tally);
            tally.operations += call.items.len() as u64;
            tally.witness(&now.to_le_bytes());
            call.outcomes.iter().flatten().for_each(|o| tally.witness(o.name().as_bytes()));
            self.outcomes = call.outcomes;
        }
        let now = Duration::from_millis(context.now);
        let late = self.open.values().find(|asked| asked.deadline <= now);
        promise!("bounded", late.is_none(), "a call outlived its deadline: {late:?}");
        // A driver sleeps until then.
        let first = self.open.values().map(|asked| asked.deadline).min();
        let wakes = first.is_none_or(|end| self.router.next_deadline().is_some_and(|at| at <= end));
        promise!("bounded", wakes, "the engine would sleep past a call's deadline");
    }

    fn show_table(&mut self, context: &mut Context) {
        let Context { oracle, tally, .. } = context;
        oracle.host_routes_by(self.number, self.router.routes(), tally);
    }
}

/// As the shim does: an invalidation succeeds once the fleet keeps it for nodes that do not run.
fn defer(
    call: &mut Call<Vec<u8>>,
    epoch: u64,
    nodes: &[Node],
    store: &mut Store,
    context: &mut Context,
) {
    let (Ask::Blocks { keys, .. }, Some(Error::Unacknowledged { nodes: silent, .. })) =
        (&call.ask, &call.error)
    else {
        return;
    };
    // It takes a node that has answered to reach the fleet.
    let is_answered = |outcome: &Option<_>| outcome.is_some_and(|own| own != Outcome::Failed);
    if call.answered.is_empty()
        || !call.answered.iter().all(is_answered)
        || store.out_until > context.now
    {
        return;
    }
    let is_held = |node: &&String| {
        let (identity, keys) =
            (keys.identity().clone(), call.items.iter().map(|own| own.key).collect());
        let (deferral, mut next) = (
            Deferral { identity, node: (*node).clone(), epoch, keys },
            FleetState::clone(&store.view.state),
        );
        next.defer(&deferral, context.rng.u64(..)).is_ok()
            && store.swap(next, context)
            && !nodes[number(node)].is_running()
    };
    if silent.iter().filter(is_held).count() == silent.len() {
        (call.outcomes, call.error) = (std::mem::take(&mut call.answered), None);
        context.tally.mark("host.deferred");
    }
}
