//! Random interleavings of requests, cut links and late transfers, judged by a map.

use std::collections::HashMap;

use kvdock_core::{Action, ShardConfig, TransferEnd};
use kvdock_proto::{BlockKey, Op, Status};

use crate::rig::{Block, Host, PAGE, Rig, Started, blank, block_version, config};

const NAMES: u64 = 12;

/// A host with at most one request in progress.
struct Actor {
    host: Host,
    request: Option<(Op, Started)>,
}

struct World {
    rig: Rig,
    rng: fastrand::Rng,
    /// The bytes committed under each tenant, key and generation.
    committed: HashMap<(usize, BlockKey, u64), Vec<u8>>,
    /// Transfers whose link is gone. They can still land.
    strays: Vec<Started>,
    hits: u64,
}

impl World {
    fn block(&mut self) -> Block {
        let name = self.rng.u64(..NAMES);
        let mut block =
            block_version(name, 1 + u32::try_from(name).unwrap() * 700, self.rng.u64(..));
        block.item.depth = self.rng.u32(..5);
        block
    }

    fn begin(&mut self, actor: &mut Actor) {
        let likely =
            [Op::Put, Op::Get, Op::Put, Op::Get, self.rng.choice(Op::ALL).copied().unwrap()];
        let op = self.rng.choice(likely).unwrap();
        let mut blocks: Vec<Block> = (0..self.rng.usize(1..=3)).map(|_| self.block()).collect();
        if op == Op::Get {
            blocks = blocks.iter().map(blank).collect();
        }
        let head = actor.host.head(op);
        actor.request = Some((op, self.rig.start(&actor.host, head, &blocks)));
    }

    fn finish(&mut self, actor: &mut Actor, op: Op, started: Started) {
        let end = if self.rng.u8(..10) == 0 { TransferEnd::Failed } else { TransferEnd::Complete };
        for block in self.rig.end(started, end).unwrap() {
            let name = (actor.host.tenant, block.item.key, block.item.generation);
            match (op, block.item.status) {
                (Op::Put, Status::Ok) => {
                    assert!(self.committed.insert(name, block.bytes).is_none())
                }
                (Op::Get, Status::Ok) => {
                    assert!(self.committed[&name] == block.bytes, "a wrong block was a hit");
                    self.hits += 1;
                }
                (_, status) => assert_ne!(status, Status::Corrupt),
            }
        }
    }

    fn reconnect(&mut self, actor: &mut Actor) {
        self.rig.shard.handle_link_down(actor.host.handle, None);
        self.strays.extend(actor.request.take().map(|(_, started)| started));
        actor.host = self.rig.resume(&actor.host);
    }

    fn step(&mut self, actor: &mut Actor) {
        if self.rig.closed(&actor.host).is_some() || self.rng.u8(..30) == 0 {
            self.reconnect(actor);
        } else if let Some((op, started)) = actor.request.take() {
            self.finish(actor, op, started);
        } else {
            self.begin(actor);
        }
        if self.rng.u8(..20) == 0
            && let Some(stray) = self.strays.pop()
        {
            self.land(stray);
        }
        if self.rng.u8(..40) == 0 {
            let ms = self.rng.u64(..3000);
            self.rig.pass(ms);
        }
    }

    fn land(&mut self, stray: Started) {
        let was_answered = matches!(stray.action, Action::Reply(_));
        assert_eq!(self.rig.end(stray, TransferEnd::Complete).is_some(), was_answered);
    }
}

#[test]
fn any_interleaving_gives_right_hits_and_leaks_nothing() {
    let mut hits = 0;
    for seed in 0..100 {
        let mut config = ShardConfig { reservations_per_tenant: 3, ..config(12) };
        config.tenants[0].guaranteed = u64::from(3 * PAGE);
        config.tenants[1].cap = u64::from(8 * PAGE);
        let (rig, rng) = (Rig::new(config), fastrand::Rng::with_seed(seed));
        let mut world = World { rig, rng, committed: HashMap::new(), strays: Vec::new(), hits: 0 };
        let mut actors =
            [0, 0, 1, 1].map(|tenant| Actor { host: world.rig.connect(tenant), request: None });
        for _ in 0..1000 {
            let actor = &mut actors[world.rng.usize(..4)];
            world.step(actor);
            world.rig.assert_counts_add_up(actor.host.tenant);
            assert!(world.rig.stat(1, "used_bytes") <= u64::from(8 * PAGE), "seed {seed}");
        }
        actors.iter_mut().for_each(|actor| world.reconnect(actor));
        while let Some(stray) = world.strays.pop() {
            world.land(stray);
        }
        world.rig.pass(6000);
        world.rig.assert_at_rest(0);
        world.rig.assert_at_rest(1);
        hits += world.hits;
    }
    assert!(hits > 1000, "only {hits} hits, so the run shows little");
}
