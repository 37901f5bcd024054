//! Eviction follows the traffic. Each load here is a seeded series of chains.

use std::collections::VecDeque;

use kvdock_core::{Scoreboard, ShardConfig};
use kvdock_proto::{Op, RequestHead, Status};

use crate::rig::{Block, Host, Rig, block_version, config};

const CAPACITY: u64 = 200;
const CHAIN: u64 = 5;

/// With empty payloads, since no byte matters.
struct Cache(Rig, Host);

impl Cache {
    fn new(scoreboard: &Scoreboard) -> Self {
        let config =
            ShardConfig { scoreboard: scoreboard.clone(), ..config(CAPACITY.try_into().unwrap()) };
        let (rig, host) = Rig::with_host(config);
        Self(rig, host)
    }

    fn blocks(chain: u64) -> Vec<Block> {
        let block = |depth: u64| {
            let mut block = block_version(chain * CHAIN + depth, 0, 0);
            block.item.depth = depth.try_into().unwrap();
            block
        };
        (0..CHAIN).map(block).collect()
    }

    fn holds(&mut self, chain: u64) -> Vec<bool> {
        let is_there = |block| self.0.status(&mut self.1, Op::Lookup, block) == Status::Ok;
        Self::blocks(chain).iter().map(is_there).collect()
    }

    fn hit_ratio(&mut self, chains: &[u64]) -> f64 {
        let mut play = |&chain: &u64| {
            let (Self(rig, host), blocks) = (&mut *self, Self::blocks(chain));
            let hits =
                blocks.iter().take_while(|b| rig.status(host, Op::Get, b) == Status::Ok).count();
            blocks[hits..].iter().for_each(|block| _ = rig.run(host, Op::Put, block));
            hits
        };
        chains.iter().map(&mut play).sum::<usize>() as f64 / (chains.len() as u64 * CHAIN) as f64
    }
}

fn lru_hit_ratio(chains: &[u64]) -> f64 {
    let mut held = VecDeque::new();
    let is_hit = |chain: &&u64| {
        let was_held = held.iter().position(|other| other == *chain).and_then(|at| held.remove(at));
        held.push_front(**chain);
        held.truncate((CAPACITY / CHAIN).try_into().unwrap());
        was_held.is_some()
    };
    chains.iter().filter(is_hit).count() as f64 / chains.len() as f64
}

/// A third of the prompts are a few popular ones, and the rest never come again.
fn popular_among_one_offs(first: u64, count: u64) -> Vec<u64> {
    let mut rng = fastrand::Rng::with_seed(first);
    (1000..1000 + count).map(|n| first + if rng.u8(..3) == 0 { rng.u64(..30) } else { n }).collect()
}

/// Each prompt comes three times in quick succession, and then never again.
fn bursts(first: u64, count: u64) -> Vec<u64> {
    (first..first + count / 3).flat_map(|n| [n + 20, n + 10, n]).collect()
}

#[test]
fn reuse_earns_a_longer_stay_where_that_pays() {
    let chains = popular_among_one_offs(0, 3000);
    let (own, lru) =
        (Cache::new(&Scoreboard::default()).hit_ratio(&chains), lru_hit_ratio(&chains));
    assert!(own > 0.29 && lru < 0.14, "{own} against {lru}");
}

#[test]
fn it_is_lru_where_reuse_predicts_nothing() {
    let chains = bursts(0, 3000);
    let (own, lru) =
        (Cache::new(&Scoreboard::default()).hit_ratio(&chains), lru_hit_ratio(&chains));
    assert!(own >= lru - 0.005 && lru > 0.6, "{own} against {lru}");
}

#[test]
fn it_follows_a_change_of_traffic_both_ways() {
    let mut cache = Cache::new(&Scoreboard::default());
    cache.hit_ratio(&popular_among_one_offs(0, 3000));
    cache.hit_ratio(&bursts(100_000, 600));
    assert!(cache.hit_ratio(&bursts(200_000, 3000)) > 0.65);
    cache.hit_ratio(&popular_among_one_offs(300_000, 1500));
    assert!(cache.hit_ratio(&popular_among_one_offs(300_000, 3000)[1500..]) > 0.29);
}

#[test]
fn a_shard_learns_from_the_others() {
    let shared = Scoreboard::default();
    let (mut taught, mut alone) = (Cache::new(&shared), Cache::new(&Scoreboard::default()));
    Cache::new(&shared).hit_ratio(&popular_among_one_offs(0, 3000));
    let reused_then_flooded: Vec<u64> = [7, 7, 7].into_iter().chain(100..160).collect();
    for (cache, stays) in [(&mut taught, true), (&mut alone, false)] {
        cache.hit_ratio(&reused_then_flooded);
        assert_eq!(cache.holds(7), [stays; 5]);
    }
}

#[test]
fn blocks_seldom_outlive_an_earlier_one_of_their_chain() {
    let (mut cache, mut rng) = (Cache::new(&Scoreboard::default()), fastrand::Rng::with_seed(1));
    for _ in 0..1000 {
        let Cache(rig, host) = &mut cache;
        let blocks = Cache::blocks(rng.u64(..70));
        for block in &blocks[..rng.usize(1..=blocks.len())] {
            if rig.status(host, Op::Get, block) != Status::Ok {
                rig.run(host, Op::Put, block);
            }
        }
    }
    assert!(cache.0.stat(0, "evictions") > 100);
    // A block can push out the one just before it, if that is the lowest of all.
    let stranded = |chain| {
        cache.holds(chain).into_iter().skip_while(|&held| held).filter(|&held| held).count()
    };
    assert!((0..70).map(stranded).sum::<usize>() <= 2);
}

#[test]
fn a_reorder_puts_a_chains_tail_first_and_counts_as_no_use() {
    for (reorders, left) in
        [(false, [false, false, true, true, true]), (true, [true, true, true, false, false])]
    {
        let (mut cache, blocks) = (Cache::new(&Scoreboard::default()), Cache::blocks(0));
        let Cache(rig, host) = &mut cache;
        for block in &blocks {
            let mut lane = rig.connect(0);
            rig.run(&mut lane, Op::Put, block);
            rig.shard.handle_goodbye(lane.handle);
            rig.closed(&lane);
        }
        rig.fill(host, 1000..1100);
        let head = RequestHead { reserve_ms: reorders.into(), ..host.head(Op::Lookup) };
        rig.send(host, head, &blocks);
        assert_eq!(rig.stats(0).get("lookup.ok").is_some_and(|&hits| hits > 0), !reorders);
        rig.assert_counts_add_up(0);
        for name in 2000.. {
            if rig.stat(0, "evictions") == 2 {
                break;
            }
            rig.fill(host, name..name + 1);
        }
        assert_eq!(cache.holds(0), left);
    }
}
