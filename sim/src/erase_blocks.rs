//! A model of how a drive collects its own garbage, which gives its write amplification.
//!
//! The drive appends every page to one open erase block. When it runs short of those, it copies the
//! valid pages out of the one that has fewest, into another that is open for that. Nothing is trimmed.

/// A 30 TB drive erases about 10 GB at a time. The ratio is what matters, so it holds at any size.
const ERASE_BLOCKS: usize = 3000;
/// Spare flash, in percent of the capacity, as on a drive for mostly reads.
const SPARE_PERCENT: usize = 7;
/// An erase block is far larger than any block of the cache, even in a small model.
const LEAST_BLOCKS: usize = 16;
const KEPT_FREE: usize = 2;
/// The two open erase blocks.
const HOST: usize = 0;
const COLLECTOR: usize = 1;
const NOWHERE: u32 = u32::MAX;

#[derive(Debug)]
pub struct EraseBlocks {
    pages_each: usize,
    /// Each logical page's place in the flash, and each place's page.
    places: Vec<u32>,
    pages: Vec<u32>,
    /// By erase block: its valid pages, and whether it has been filled.
    valid: Vec<usize>,
    is_closed: Vec<bool>,
    free: Vec<usize>,
    /// The next place in each.
    open: [usize; 2],
    written: u64,
    copied: u64,
}

impl EraseBlocks {
    /// For a drive of so many pages, which holds blocks of `block_pages`. `None` if it is too large
    /// to model page by page.
    pub fn new(pages: usize, block_pages: usize) -> Option<Self> {
        let pages_each = (pages / ERASE_BLOCKS).max(LEAST_BLOCKS * block_pages);
        let count = (pages * (100 + SPARE_PERCENT) / 100).div_ceil(pages_each) + KEPT_FREE + 2;
        (pages <= 1 << 26).then(|| Self {
            pages_each,
            places: vec![NOWHERE; pages],
            pages: vec![NOWHERE; count * pages_each],
            valid: vec![0; count],
            is_closed: vec![false; count],
            free: (2..count).collect(),
            open: [0, pages_each],
            written: 0,
            copied: 0,
        })
    }

    pub fn write(&mut self, page: usize) {
        self.written += 1;
        self.append(HOST, page);
        while self.free.len() < KEPT_FREE {
            let closed = (0..self.valid.len()).filter(|&at| self.is_closed[at]);
            let Some(victim) = closed.min_by_key(|&at| self.valid[at]) else { return };
            for place in victim * self.pages_each..(victim + 1) * self.pages_each {
                if self.pages[place] != NOWHERE {
                    self.copied += 1;
                    self.append(COLLECTOR, self.pages[place] as usize);
                }
            }
            self.is_closed[victim] = false;
            self.free.push(victim);
        }
    }

    /// Pages written to the flash for each that was written to the drive, once it was full.
    pub fn amplification(&self) -> f64 {
        let since_full = self.written.saturating_sub(self.pages.len() as u64);
        1.0 + self.copied as f64 / since_full.max(1) as f64
    }

    #[allow(clippy::cast_possible_truncation)] // `new` keeps pages and places within 32 bits.
    fn append(&mut self, stream: usize, page: usize) {
        let place = self.open[stream];
        let old = std::mem::replace(&mut self.places[page], place as u32);
        if old != NOWHERE {
            self.pages[old as usize] = NOWHERE;
            self.valid[old as usize / self.pages_each] -= 1;
        }
        self.pages[place] = page as u32;
        self.valid[place / self.pages_each] += 1;
        self.open[stream] += 1;
        if self.open[stream].is_multiple_of(self.pages_each) {
            self.is_closed[place / self.pages_each] = true;
            self.open[stream] = self.free.pop().expect("some are kept free") * self.pages_each;
        }
    }
}
