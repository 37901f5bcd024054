//! The pages of a table that the device has an older form of, in the order to write them.

use std::collections::VecDeque;

/// Why a page should be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    None,
    /// Only the time of a use has changed, which a crash may lose.
    Recency,
    /// It has a new entry, or a tombstone.
    Entries,
    /// An invalidation waits for it.
    Urgent,
}

#[derive(Debug)]
pub(super) struct DirtyPages {
    needs: Vec<Need>,
    /// By need.
    counts: [usize; 4],
    /// First in, first out, so that new pages reach the device in order. A page that has been
    /// written since it was queued is passed over.
    queue: VecDeque<usize>,
    /// Where the search for [`Need::Recency`] goes on.
    cursor: usize,
}

impl DirtyPages {
    pub fn new(pages: usize) -> Self {
        let (needs, counts) = (vec![Need::None; pages], [pages, 0, 0, 0]);
        Self { needs, counts, queue: VecDeque::new(), cursor: 0 }
    }

    /// The pages that have this need, or a greater one.
    pub fn count(&self, least: Need) -> usize {
        self.counts[least as usize..].iter().sum()
    }

    /// False if the page had that need already.
    pub fn mark(&mut self, page: usize, need: Need) -> bool {
        if need <= self.needs[page] {
            return false;
        }
        self.set(page, need);
        match need {
            Need::Urgent => self.queue.push_front(page),
            Need::Entries => self.queue.push_back(page),
            Need::Recency | Need::None => {}
        }
        true
    }

    /// The next page to write, which counts as written from now on.
    pub fn pop(&mut self) -> Option<usize> {
        let mut queued = std::iter::from_fn(|| self.queue.pop_front());
        let page = queued.find(|&page| self.needs[page] >= Need::Entries)?;
        self.set(page, Need::None);
        Some(page)
    }

    /// Queues up to `most` of the pages in which only recency has changed.
    pub fn queue_recency(&mut self, most: usize) {
        for _ in 0..most.min(self.counts[Need::Recency as usize]) {
            while self.needs[self.cursor] != Need::Recency {
                self.cursor = (self.cursor + 1) % self.needs.len();
            }
            self.mark(self.cursor, Need::Entries);
        }
    }

    fn set(&mut self, page: usize, need: Need) {
        self.counts[std::mem::replace(&mut self.needs[page], need) as usize] -= 1;
        self.counts[need as usize] += 1;
    }
}
