//! Scores each credit by the hits that it would have had.
//!
//! No cache is simulated. An age histogram says how many bytes were last used in each period, by reuses.
//! From it follows, for each credit, the lowest rank that would still fit in the tier.

use std::sync::atomic::{AtomicU64, Ordering};

use super::CLASSES;

pub(super) const PERIODS_PER_CAPACITY: u64 = 16;
/// Periods that the age histogram covers.
const HORIZON: u64 = 512;
/// What the first reuse earns, in quarters of the time that it takes to fill the tier.
const CREDITS: [i64; 7] = [0, 1, 2, 4, 8, 16, 32];
/// Periods earned at a credit of four quarters, by reuses. Each earns a little less than the last.
const EARNED: [i64; CLASSES] = [0, 16, 28, 39, 49, 58, 67, 76];
/// Scores lose one part in so many each period.
const FORGETTING: u64 = 100;
const WHOLE: u64 = 256;

/// The scores of one tier, summed over a node's shards. A chain lies on all of them, so it would
/// be cut short by whichever chose the credit that suits it least. Each visits once a period.
pub(super) type Scores = [AtomicU64; CREDITS.len()];

#[derive(Clone, Copy, Debug)]
struct Contender {
    /// The lowest rank that fits, and what share of [`WHOLE`] of that rank's bytes do.
    eviction_threshold: (i64, u64),
    unposted: u64,
    /// The node's total at the last visit.
    seen: u64,
    score: u64,
}

#[derive(Debug)]
pub(super) struct ShadowPolicies {
    capacity: u64,
    period: u64,
    age_histogram: Vec<[u64; CLASSES]>,
    contenders: [Contender; CREDITS.len()],
    leader: usize,
}

impl ShadowPolicies {
    pub fn new(capacity: u64, scores: &Scores) -> Self {
        let contenders = std::array::from_fn(|n| Contender {
            eviction_threshold: (-1, WHOLE),
            unposted: 0,
            seen: scores[n].load(Ordering::Relaxed),
            score: 0,
        });
        let age_histogram = (0..HORIZON).map(|_| [0; CLASSES]).collect();
        Self { capacity, period: 0, age_histogram, contenders, leader: 0 }
    }

    pub fn period(&self) -> u64 {
        self.period
    }

    /// The periods that so many reuses earn under the best credit.
    pub fn credit(&self, reuses: u8) -> i64 {
        earned(self.leader, reuses.into())
    }

    /// Counts a block that was last used in `period`.
    pub fn add(&mut self, period: u64, reuses: u8, bytes: u64) {
        if self.period - period < HORIZON {
            self.age_histogram[row(period)][usize::from(reuses)] += bytes;
        }
    }

    pub fn remove(&mut self, period: u64, reuses: u8, bytes: u64) {
        if self.period - period < HORIZON {
            let counted = &mut self.age_histogram[row(period)][usize::from(reuses)];
            *counted = counted.saturating_sub(bytes);
        }
    }

    /// A block that was last used in `period` is wanted again. Each credit that would have kept it
    /// scores.
    pub fn score(&mut self, period: u64, reuses: u8, bytes: u64) {
        let age = (self.period - period).cast_signed();
        for (credit, contender) in self.contenders.iter_mut().enumerate() {
            let ((lowest, share), rank) =
                (contender.eviction_threshold, earned(credit, reuses.into()) - age);
            let kept = if rank == lowest { share } else { WHOLE * u64::from(rank > lowest) };
            contender.unposted = contender.unposted.wrapping_add(bytes * kept / WHOLE);
        }
    }

    pub fn advance_to(&mut self, period: u64, scores: &Scores) {
        let passed = (period - self.period).min(HORIZON);
        (0..passed).for_each(|age| self.age_histogram[row(period - age)] = [0; CLASSES]);
        self.period = period;
        for (credit, total) in scores.iter().enumerate() {
            let eviction_threshold = self.eviction_threshold(credit);
            let Contender { unposted, seen, score, .. } = self.contenders[credit];
            let total = total.fetch_add(unposted, Ordering::Relaxed).wrapping_add(unposted);
            let score = (0..passed).fold(score, |score, _| score - score / FORGETTING);
            let score = score.saturating_add(total.wrapping_sub(seen));
            self.contenders[credit] =
                Contender { eviction_threshold, unposted: 0, seen: total, score };
        }
        let by_score = |&credit: &usize| std::cmp::Reverse(self.contenders[credit].score);
        self.leader = (0..CREDITS.len()).min_by_key(by_score).unwrap_or(0);
    }

    /// Fills the tier from the highest rank down, leaving room for half of the coming period.
    fn eviction_threshold(&self, credit: usize) -> (i64, u64) {
        let mut room = self.capacity - self.capacity / PERIODS_PER_CAPACITY / 2;
        let bonuses: [i64; CLASSES] = std::array::from_fn(|class| earned(credit, class));
        let bottom = -self.period.min(HORIZON).cast_signed();
        for rank in (bottom..=bonuses[CLASSES - 1]).rev() {
            let of_class = |(class, bonus): (usize, &i64)| {
                let age = u64::try_from(bonus - rank).ok().filter(|&age| age < HORIZON)?;
                Some(self.age_histogram[row(self.period.wrapping_sub(age))][class])
            };
            let bytes: u64 = bonuses.iter().enumerate().filter_map(of_class).sum();
            if bytes > room {
                return (rank, room * WHOLE / bytes);
            }
            room -= bytes;
        }
        (bottom, WHOLE)
    }
}

fn row(period: u64) -> usize {
    (period % HORIZON) as usize
}

fn earned(credit: usize, class: usize) -> i64 {
    CREDITS[credit] * EARNED[class] / 4
}
