//! Scores each credit by the hits that it would have had.
//!
//! No cache is simulated. A census says how many bytes were last used in each epoch, by reuses.
//! From it follows, for each credit, the lowest rank that would still fit in the tier.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{CLASSES, MOST_REUSES, Standing};

pub(super) const EPOCHS_PER_CAPACITY: u64 = 16;
/// Epochs that the census covers.
const HORIZON: usize = 512;
/// What the first reuse earns, in quarters of the time that it takes to fill the tier.
const CREDITS: [i64; 7] = [0, 1, 2, 4, 8, 16, 32];
/// Epochs earned at a credit of four quarters, by reuses. Each earns a little less than the last.
const EARNED: [i64; CLASSES] = [0, 16, 28, 39, 49, 58, 67, 76];
/// Scores lose one part in so many each epoch.
const FORGETTING: u64 = 100;
const WHOLE: u64 = 256;

/// The scores of one tier, summed over a node's shards. A chain lies on all of them, so it would
/// be cut short by whichever chose the credit that suits it least. Each visits once an epoch.
#[derive(Clone, Debug, Default)]
pub struct Scoreboard(Arc<[AtomicU64; CREDITS.len()]>);

#[derive(Clone, Copy, Debug)]
struct Candidate {
    /// The lowest rank that fits, and what share of [`WHOLE`] of that rank's bytes do.
    waterline: (i64, u64),
    unposted: u64,
    /// The scoreboard's total at the last visit.
    seen: u64,
    score: u64,
}

#[derive(Debug)]
pub(super) struct Contest {
    capacity: u64,
    epoch: u32,
    census: Vec<[u64; CLASSES]>,
    candidates: [Candidate; CREDITS.len()],
    leader: usize,
    scoreboard: Scoreboard,
}

impl Contest {
    pub fn new(capacity: u64, scoreboard: Scoreboard) -> Self {
        let candidates = std::array::from_fn(|n| Candidate {
            waterline: (-1, WHOLE),
            unposted: 0,
            seen: scoreboard.0[n].load(Ordering::Relaxed),
            score: 0,
        });
        let census = vec![[0; CLASSES]; HORIZON];
        Self { capacity, epoch: 0, census, candidates, leader: 0, scoreboard }
    }

    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    pub fn rank(&self, standing: Standing) -> i64 {
        earned(self.leader, standing.reuses.into()) - i64::from(self.age(standing))
    }

    pub fn lowest_rank(&self) -> i64 {
        self.candidates[self.leader].waterline.0
    }

    /// Counts a block that is used now.
    pub fn enter(&mut self, reuses: u8, bytes: u64) -> Standing {
        let reuses = reuses.min(MOST_REUSES);
        self.census[self.epoch as usize % HORIZON][usize::from(reuses)] += bytes;
        Standing { epoch: self.epoch, reuses }
    }

    /// A block is wanted again. Each credit that would have kept it scores.
    pub fn score(&mut self, standing: Standing, bytes: u64) {
        let (age, class) = (self.age(standing), usize::from(standing.reuses));
        if age as usize >= HORIZON {
            return;
        }
        let counted = &mut self.census[standing.epoch as usize % HORIZON][class];
        *counted = counted.saturating_sub(bytes);
        for (credit, candidate) in self.candidates.iter_mut().enumerate() {
            let ((lowest, share), rank) =
                (candidate.waterline, earned(credit, class) - i64::from(age));
            let kept = if rank == lowest { share } else { WHOLE * u64::from(rank > lowest) };
            candidate.unposted = candidate.unposted.wrapping_add(bytes * kept / WHOLE);
        }
    }

    pub fn end_epoch(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.census[self.epoch as usize % HORIZON] = [0; CLASSES];
        for (credit, total) in self.scoreboard.0.iter().enumerate() {
            let waterline = self.waterline(credit);
            let Candidate { unposted, seen, score, .. } = self.candidates[credit];
            let total = total.fetch_add(unposted, Ordering::Relaxed).wrapping_add(unposted);
            let score = (score - score / FORGETTING).saturating_add(total.wrapping_sub(seen));
            self.candidates[credit] = Candidate { waterline, unposted: 0, seen: total, score };
        }
        let by_score = |&credit: &usize| std::cmp::Reverse(self.candidates[credit].score);
        self.leader = (0..CREDITS.len()).min_by_key(by_score).unwrap_or(0);
    }

    /// Fills the tier from the highest rank down, leaving room for half of the coming epoch.
    fn waterline(&self, credit: usize) -> (i64, u64) {
        let mut room = self.capacity - self.capacity / EPOCHS_PER_CAPACITY / 2;
        let bonuses: [i64; CLASSES] = std::array::from_fn(|class| earned(credit, class));
        let bottom = -i64::from(self.epoch).min(HORIZON.try_into().unwrap_or(i64::MAX));
        for rank in (bottom..=bonuses[CLASSES - 1]).rev() {
            let of_class = |(class, bonus): (usize, &i64)| {
                let age = usize::try_from(bonus - rank).ok().filter(|&age| age < HORIZON)?;
                Some(self.census[(self.epoch as usize).wrapping_sub(age) % HORIZON][class])
            };
            let bytes: u64 = bonuses.iter().enumerate().filter_map(of_class).sum();
            if bytes > room {
                return (rank, room * WHOLE / bytes);
            }
            room -= bytes;
        }
        (bottom, WHOLE)
    }

    fn age(&self, standing: Standing) -> u32 {
        self.epoch.wrapping_sub(standing.epoch)
    }
}

fn earned(credit: usize, class: usize) -> i64 {
    CREDITS[credit] * EARNED[class] / 4
}
