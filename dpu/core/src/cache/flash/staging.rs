//! The memory through which a zone's table passes, to and from its device.

use std::ops::Range;

use super::format::PAGE;
use super::geometry::Geometry;
use super::io::{IoKind, TableIo};

const MOST_PAGES: u64 = 64;

#[derive(Debug)]
pub(super) struct Staging {
    pub geometry: Geometry,
    start: u64,
}

impl Staging {
    pub fn bytes(geometry: &Geometry) -> u64 {
        (2 * geometry.table_pages).min(MOST_PAGES) * PAGE
    }

    /// At this position in the driver's memory.
    pub fn new(geometry: Geometry, start: u64) -> Self {
        Self { geometry, start }
    }

    pub fn pages(&self) -> usize {
        (Self::bytes(&self.geometry) / PAGE).try_into().unwrap_or(0)
    }

    pub fn page(&self, staged: usize) -> Range<u64> {
        let start = self.start + staged as u64 * PAGE;
        start..start + PAGE
    }

    /// Reads one copy of the pages with these numbers, into the memory from page `staged` on.
    pub fn reads(&self, copy: u64, numbers: &[u64], staged: usize) -> Vec<TableIo> {
        self.moves(IoKind::Read, copy, numbers, staged)
    }

    pub fn writes(&self, copy: u64, numbers: &[u64], staged: usize) -> Vec<TableIo> {
        self.moves(IoKind::Write, copy, numbers, staged)
    }

    /// Pages that are neighbours on the device move together.
    fn moves(&self, kind: IoKind, copy: u64, numbers: &[u64], staged: usize) -> Vec<TableIo> {
        let mut ios: Vec<TableIo> = Vec::new();
        for (staged, &number) in (staged..).zip(numbers) {
            let (offset, memory) = (self.geometry.page_offset(copy, number), self.page(staged));
            match ios.last_mut() {
                Some(last) if last.offset + (last.memory.end - last.memory.start) == offset => {
                    last.memory.end = memory.end;
                }
                _ => ios.push(TableIo { kind, offset, memory }),
            }
        }
        ios
    }
}
