//! Estimates the hit ratio that the node would have at other capacities.
//!
//! It runs the real eviction policy on the sampled keys alone, once for each capacity, with each
//! block standing for all those that were not sampled. A stack distance would give only LRU's curve.
//! Misses are scaled up, and divided by the true count of blocks, so it does not matter whether a
//! block that every request shares is in the sample.

use std::collections::HashMap;

use foldhash::fast::FixedState;
use slab::Slab;

use crate::cache::policy::{AccessRecord, Policy, Recency};
use crate::sampler::{Sample, Sampler, is_sampled};
use crate::{Scoreboard, ShardConfig};

/// In quarters of the node's own capacity.
const CAPACITIES: [u64; 6] = [1, 2, 4, 8, 16, 32];
/// The share of keys is halved when a model would hold more blocks than this.
const MOST_BLOCKS: usize = 32_768;
/// It is also halved, at most so many times, when one update has more samples than this.
const BUSY: (u32, usize) = (4, 25_000);
/// With more, a host is sending keys that are made to be sampled.
const MOST_SHIFT: u32 = 24;

/// What the node would have done since its start with this capacity.
#[derive(Clone, Copy, Debug)]
pub struct CurvePoint {
    /// A multiple of the node's own, and the same in bytes.
    pub times: f64,
    pub capacity: u64,
    /// Until it is full, a larger capacity would have done no better.
    pub used: u64,
    /// The blocks that were loaded or stored, and those of them that it would not have had.
    pub blocks: u64,
    pub misses: u64,
}

#[derive(Debug)]
struct Miniature {
    point: CurvePoint,
    /// Each with its name and what it weighs.
    blocks: Slab<(u64, u64)>,
    slots: HashMap<u64, usize, FixedState>,
    recency: Recency,
    policy: Policy,
}

#[derive(Debug)]
pub struct Curve {
    sampler: Sampler,
    miniatures: Vec<Miniature>,
    /// A block takes at least so much of the last tier.
    least_bytes: u64,
    samples: Vec<Sample>,
}

impl Curve {
    /// For the last tier that a load can wait for, in a node with shards like this one.
    pub fn new(config: &ShardConfig, sampler: Sampler) -> Self {
        let (capacity, least_bytes) = match &config.flash {
            Some(flash) => (flash.capacity(), flash.least_weight()),
            None => (config.memory.arena_bytes(), crate::cache::dram::MIN_CHARGE),
        };
        let miniature = |quarters| {
            let capacity = capacity * u64::from(config.shards) * quarters / 4;
            Miniature {
                point: CurvePoint {
                    times: quarters as f64 / 4.0,
                    capacity,
                    used: 0,
                    blocks: 0,
                    misses: 0,
                },
                blocks: Slab::new(),
                slots: HashMap::with_hasher(FixedState::with_seed(config.hash_seed)),
                recency: Recency::new(MOST_BLOCKS),
                policy: Policy::new((capacity, 1), MOST_BLOCKS, Scoreboard::default(), 0),
            }
        };
        Self {
            sampler,
            miniatures: CAPACITIES.map(miniature).into(),
            least_bytes,
            samples: Vec::new(),
        }
    }

    /// Takes in the samples. Call it about four times a second.
    pub fn update(&mut self) {
        let mut samples = std::mem::take(&mut self.samples);
        self.sampler.take(&mut samples);
        if samples.len() > BUSY.1 && self.sampler.shift() < BUSY.0 {
            self.halve();
        }
        for sample in samples.drain(..) {
            let is_full = |own: &Miniature| own.blocks.len() == MOST_BLOCKS;
            if self.miniatures.iter().any(is_full) && self.sampler.shift() < MOST_SHIFT {
                self.halve();
            }
            let (shift, bytes) = (self.sampler.shift(), self.least_bytes.max(sample.length.into()));
            self.miniatures.iter_mut().for_each(|own| own.take(&sample, bytes, shift));
        }
        self.samples = samples;
    }

    /// By rising capacity.
    pub fn points(&self) -> impl Iterator<Item = CurvePoint> {
        self.miniatures.iter().map(|own| own.point)
    }

    fn halve(&mut self) {
        self.sampler.halve();
        let shift = self.sampler.shift();
        for own in &mut self.miniatures {
            let dropped = own.blocks.iter().filter(|(_, (name, _))| !is_sampled(*name, shift));
            dropped
                .map(|(slot, _)| slot)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|at| own.remove(at));
            own.blocks.iter_mut().for_each(|(_, (_, weight))| *weight *= 2);
            own.point.used *= 2;
        }
    }
}

impl Miniature {
    fn take(&mut self, sample: &Sample, bytes: u64, shift: u32) {
        self.point.blocks += u64::from(sample.blocks);
        if !is_sampled(sample.name, shift) {
            return;
        }
        let (slot, access_record) = match self.slots.get(&sample.name) {
            Some(&slot) => {
                self.recency.remove(0, slot);
                (slot, self.policy.reuse(self.recency.access_record(slot), self.blocks[slot].1))
            }
            None => {
                self.point.misses += u64::from(sample.counts) << shift;
                self.admit(sample.name, bytes << shift)
            }
        };
        let before = sample.after.and_then(|name| self.slots.get(&name).copied());
        let before = before.filter(|&other| other != slot);
        let access_record = before.map_or(access_record, |other| {
            self.policy.backdate(
                access_record,
                self.recency.access_record(other).tick,
                self.blocks[slot].1,
            )
        });
        self.recency.insert(0, slot, access_record, before);
    }

    fn admit(&mut self, name: u64, weight: u64) -> (usize, AccessRecord) {
        while (self.point.used + weight > self.point.capacity || self.blocks.len() == MOST_BLOCKS)
            && let Some((_, slot)) = self.recency.least(0, &self.policy)
        {
            self.policy.note_evicted(self.blocks[slot].0, self.recency.access_record(slot));
            self.remove(slot);
        }
        let slot = self.blocks.insert((name, weight));
        self.slots.insert(name, slot);
        self.point.used += weight;
        (slot, self.policy.admit(name, weight))
    }

    fn remove(&mut self, slot: usize) {
        let (name, weight) = self.blocks.remove(slot);
        self.recency.remove(0, slot);
        self.slots.remove(&name);
        self.point.used -= weight;
    }
}
