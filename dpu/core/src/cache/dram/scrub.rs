//! Zeroes the bytes that removed blocks have left in the arena.
//!
//! They lie in free room, and in whatever part of its room a later block has not overwritten. So a
//! round visits every block, and then the free room. It pins each block that it must come back to,
//! including any that takes such room meanwhile.

use std::ops::Range;

use kvdock_proto::fault_point;

use super::{BlockState, Dram, Slot, UNIT};
use crate::Memory;
use crate::cache::erasure::FIRST_ERASURE;
use crate::cache::tasks::SLICE;

/// So much is zeroed in one turn, which takes about a millisecond.
const BYTES_PER_TURN: u64 = 8 << 20;
const WORDS_PER_TURN: usize = 1 << 16;
const WORD: u64 = u64::BITS as u64;

#[derive(Clone, Copy, Debug)]
enum Step {
    Blocks { next: Slot },
    FreeRoom { next: usize },
    Pinned,
}

#[derive(Debug)]
pub(super) struct Scrub {
    /// A bit for each unit that is free, and has held a block since it was last zeroed.
    leftovers: Vec<u64>,
    /// The numbers of erasures.
    asked: u64,
    done: u64,
    round: Option<(u64, Step)>,
    pinned: Vec<Slot>,
}

impl Scrub {
    pub fn new(units: u32) -> Self {
        let leftovers = vec![0; units.div_ceil(u64::BITS) as usize];
        Self {
            leftovers,
            asked: FIRST_ERASURE,
            done: FIRST_ERASURE,
            round: None,
            pinned: Vec::new(),
        }
    }

    #[inline]
    pub fn mark(&mut self, bytes: &Range<u64>, is_leftover: bool) {
        let (start, last) = (bytes.start / UNIT, bytes.end / UNIT - 1);
        let [first_word, last_word] = [start, last].map(|unit| position(unit / WORD));
        let (head, tail) = (u64::MAX << (start % WORD), u64::MAX >> (WORD - 1 - last % WORD));
        let value = if is_leftover { u64::MAX } else { 0 };
        let set = |word: &mut u64, mask: u64| *word = (*word & !mask) | (value & mask);
        match &mut self.leftovers[first_word..=last_word] {
            [first, middle @ .., last] => {
                set(first, head);
                middle.fill(value);
                set(last, tail);
            }
            only => set(&mut only[0], head & tail),
        }
    }

    /// Whether a block that takes room now could carry old bytes past the round.
    pub fn is_searching(&self) -> bool {
        matches!(self.round, Some((_, Step::Blocks { .. } | Step::FreeRoom { .. })))
    }
}

impl Dram {
    /// The blocks of the erasures up to this one have been discarded.
    pub(in crate::cache) fn scrub_for(&mut self, number: u64) {
        self.scrub.asked = number;
    }

    pub fn has_scrubbed(&self, number: u64) -> bool {
        self.scrub.done >= number
    }

    pub(in crate::cache) fn has_scrub_work(&self) -> bool {
        let Scrub { asked, done, round, pinned, .. } = &self.scrub;
        asked > done
            && (!matches!(round, Some((_, Step::Pinned)))
                || pinned.is_empty()
                || pinned.iter().any(|&slot| self.is_at_rest(slot)))
    }

    /// Does a slice of a round.
    pub(in crate::cache) fn scrub(&mut self, memory: &mut impl Memory) {
        if self.scrub.asked == self.scrub.done {
            return;
        }
        let (number, step) =
            self.scrub.round.unwrap_or((self.scrub.asked, Step::Blocks { next: 0 }));
        let step = match step {
            Step::Blocks { next } => {
                let end = self.slots().min(next + SLICE);
                for slot in next..end {
                    match self.get(slot).map(|block| block.state) {
                        Some(BlockState::Committed) => _ = self.zero_unused(slot, memory),
                        Some(_) => self.pin_for_scrub(slot),
                        None => {}
                    }
                }
                if end < self.slots() {
                    Step::Blocks { next: end }
                } else {
                    Step::FreeRoom { next: 0 }
                }
            }
            Step::FreeRoom { next } => self.zero_free_room(next, memory),
            Step::Pinned => step,
        };
        let mut left = BYTES_PER_TURN;
        for slot in std::mem::take(&mut self.scrub.pinned) {
            if left > 0 && self.is_at_rest(slot) {
                left = left.saturating_sub(self.zero_unused(slot, memory));
                self.unpin(slot);
            } else {
                self.scrub.pinned.push(slot);
            }
        }
        self.scrub.round = Some((number, step));
        if matches!(step, Step::Pinned) && self.scrub.pinned.is_empty() {
            (self.scrub.done, self.scrub.round) = (number, None);
        }
    }

    pub(super) fn pin_for_scrub(&mut self, slot: Slot) {
        if !self.scrub.pinned.contains(&slot) {
            self.pin(slot);
            self.scrub.pinned.push(slot);
        }
    }

    /// Whether nothing but the scrub can touch the bytes that the block does not need.
    fn is_at_rest(&self, slot: Slot) -> bool {
        matches!(self[slot].state, BlockState::Committed | BlockState::Reserved)
            || self[slot].pins == 1
    }

    /// Gives the bytes that it has looked at.
    fn zero_unused(&self, slot: Slot, memory: &mut impl Memory) -> u64 {
        let (block, charge) = (&self[slot], self.charge(self[slot].length));
        let used = if block.state == BlockState::Committed { block.length.into() } else { 0 };
        for piece in self.pieces(slot, used..charge) {
            // Flash may be reading a padding that it has zeroed itself.
            if memory.bytes(piece.clone()).iter().any(|&byte| byte != 0) {
                memory.bytes_mut(piece).fill(0);
            }
        }
        charge - used
    }

    fn zero_free_room(&mut self, next: usize, memory: &mut impl Memory) -> Step {
        let mut left = BYTES_PER_TURN;
        for (at, word) in self.scrub.leftovers.iter_mut().enumerate().skip(next) {
            if left == 0 || at - next == WORDS_PER_TURN {
                return Step::FreeRoom { next: at };
            }
            while *word != 0 && !fault_point!(SkipMemoryScrub) {
                let first = word.trailing_zeros();
                let count = (*word >> first).trailing_ones();
                let start = (at as u64 * WORD + u64::from(first)) * UNIT;
                memory.bytes_mut(start..start + u64::from(count) * UNIT).fill(0);
                *word &= u64::MAX.checked_shl(first + count).unwrap_or(0);
                left = left.saturating_sub(u64::from(count) * UNIT);
            }
        }
        Step::Pinned
    }
}

#[allow(clippy::cast_possible_truncation)] // The arena's units fit in 32 bits.
fn position(word: u64) -> usize {
    word as usize
}
