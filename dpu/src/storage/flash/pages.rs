//! Reads and writes scattered pages of one device, for the core's migration.

use std::io;
use std::ops::Range;
use std::slice;

use kvdock_core::Memory;
use kvdock_core::flash::{Device, IoKind, PAGE, Page};

use super::Blocking;

/// So many pages are in flight at a time.
const DEPTH: usize = 128;

/// Its memory has room for [`DEPTH`] pages.
pub(super) struct Pages<'a> {
    pub io: &'a mut Blocking,
    pub device: usize,
}

impl Pages<'_> {
    /// Moves the first pages of the memory, each from or to its offset.
    fn run(
        &mut self,
        kind: IoKind,
        offsets: impl Iterator<Item = u64>,
    ) -> io::Result<Vec<io::Result<()>>> {
        let pieces: Vec<Range<u64>> = (0..DEPTH).map(nth_page).collect();
        let job = |(offset, piece)| ((self.device, kind, offset), slice::from_ref(piece));
        self.io.run_all(offsets.zip(&pieces).map(job).collect::<Vec<_>>())
    }
}

impl Device for Pages<'_> {
    fn read(&mut self, offsets: &[u64]) -> io::Result<Vec<Option<Page>>> {
        let mut pages = Vec::with_capacity(offsets.len());
        for batch in offsets.chunks(DEPTH) {
            for (nth, result) in self.run(IoKind::Read, batch.iter().copied())?.iter().enumerate() {
                let read = self.io.memory().bytes(nth_page(nth)).try_into().ok();
                pages.push(read.filter(|_| result.is_ok()));
            }
        }
        Ok(pages)
    }

    fn write(&mut self, pages: &[(u64, Page)]) -> io::Result<()> {
        for batch in pages.chunks(DEPTH) {
            for (nth, (_, page)) in batch.iter().enumerate() {
                self.io.memory().bytes_mut(nth_page(nth)).copy_from_slice(page);
            }
            let results = self.run(IoKind::Write, batch.iter().map(|(offset, _)| *offset))?;
            results.into_iter().collect::<io::Result<()>>()?;
        }
        self.io.run((self.device, IoKind::Flush, 0), &[])
    }
}

fn nth_page(nth: usize) -> Range<u64> {
    nth as u64 * PAGE..(nth as u64 + 1) * PAGE
}
