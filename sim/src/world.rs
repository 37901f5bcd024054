//! Hosts, connections and a node, moved on one tick at a time.

use fastrand::Rng;
use kvdock::router::{Call, CallId};

use crate::host::Host;
use crate::node::Node;
use crate::oracle::Oracle;
use crate::packet::Packet;
use crate::plan::{Fault, Plan};
use crate::record::Record;
use crate::wire::HostEnd;

/// What every part of a world draws on.
#[derive(Debug)]
pub struct Context {
    pub rng: Rng,
    pub plan: Plan,
    /// True time in milliseconds. The node's clock can differ.
    pub now: u64,
    pub oracle: Oracle,
    pub record: Record,
    /// A reply on its way to the wrong connection.
    pub stray: Option<Packet>,
}

impl Context {
    pub fn strikes(&mut self, fault: Fault) -> bool {
        let rarity = self.plan.rarity(fault);
        let strikes = rarity > 0 && self.rng.u32(..rarity) == 0;
        self.record.faults[fault as usize] += u64::from(strikes);
        strikes
    }

    /// The wall clock runs ten times too fast, so that blocks expire within a run.
    pub fn wall_time(&self) -> u64 {
        1_000_000 + self.now / 100
    }

    /// The same on every width of `usize`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.rng.u32(..u32::try_from(limit).unwrap_or(u32::MAX)) as usize
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    /// How many bytes move at once: mostly all, and sometimes a few.
    pub fn chunk(&mut self) -> usize {
        if self.one_in(8) { 1 + self.below(2000) } else { usize::MAX }
    }
}

/// A call that a host has seen through.
pub type Finished = (usize, CallId, Call<Vec<u8>>);

#[derive(Debug)]
pub struct World {
    pub context: Context,
    pub node: Node,
    pub hosts: Vec<Host>,
}

impl World {
    pub fn new(plan: Plan, rng: Rng, record: Record) -> Self {
        let oracle = Oracle::new(&plan);
        let mut context = Context { rng, plan, now: 0, oracle, record, stray: None };
        let tenants = context.plan.shard.tenants.len();
        let hosts = (0..context.plan.hosts).map(|number| Host::new(number % tenants, 0)).collect();
        Self { node: Node::new(&mut context), context, hosts }
    }

    /// Lets `ms` pass, and gives every part one turn.
    pub fn tick(&mut self, ms: u64) -> Vec<Finished> {
        self.context.now += ms;
        let mut finished = Vec::new();
        for (number, host) in self.hosts.iter_mut().enumerate() {
            let dial = |context: &mut Context| dial(&mut self.node, context, true);
            host.turn(&mut self.context, dial, |id, call| finished.push((number, id, call)));
        }
        self.node.turn(ms, &mut self.context);
        finished
    }
}

pub fn dial(node: &mut Node, context: &mut Context, is_honest: bool) -> Option<HostEnd> {
    (!context.strikes(Fault::RefusedDial)).then(|| node.accept(is_honest))?
}
