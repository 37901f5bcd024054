//! Which bytes of the arenas a transfer may be touching.

use std::ops::Range;

use super::{Oracle, promise};

/// A transfer's hold on arena bytes, from its start to its completion.
#[derive(Debug)]
pub struct Claim(u64);

#[derive(Debug)]
struct Held {
    claim: u64,
    shard: u16,
    ranges: Vec<Range<u64>>,
    is_write: bool,
}

#[derive(Debug, Default)]
pub struct Memory {
    held: Vec<Held>,
    claims: u64,
}

impl Oracle {
    /// `is_write` says whether the transfer writes to the arena.
    pub fn claim(&mut self, shard: u16, ranges: Vec<Range<u64>>, is_write: bool) -> Claim {
        let memory = &mut self.memory;
        if ranges.is_empty() {
            return Claim(0);
        }
        for other in memory.held.iter().filter(|other| other.shard == shard) {
            let meets =
                |a: &Range<u64>| other.ranges.iter().any(|b| a.start < b.end && b.start < a.end);
            if ranges.iter().any(meets) {
                promise!(
                    "drain_before_reuse",
                    !other.is_write,
                    "{ranges:?} is still being written"
                );
                promise!("pins_hold", !is_write, "{ranges:?} is still being read");
            }
        }
        memory.claims += 1;
        memory.held.push(Held { claim: memory.claims, shard, ranges, is_write });
        Claim(memory.claims)
    }

    /// `ranges` is what the core now says the transfer's memory is.
    pub fn release(&mut self, claim: Claim, ranges: &[Range<u64>]) {
        let position = self.memory.held.iter().position(|held| held.claim == claim.0);
        let held = position.map(|position| self.memory.held.swap_remove(position).ranges);
        let held = held.unwrap_or_default();
        promise!("drain_before_reuse", held == ranges, "{held:?} became {ranges:?} in flight");
    }
}
