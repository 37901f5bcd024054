//! The memory that holds one shard's blocks.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::ptr::null_mut;

use kvdock_core::Memory;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// Bytes of the arena that refused payloads are read into.
pub(crate) const SINK_LEN: u64 = 64 << 10;
/// The huge page of x86-64, and of Arm with 4 KiB pages; one of several with 64 KiB pages.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A private mapping, resident from the start. The kernel writes to it while Rust code runs, so
/// it hands out pointers and not references.
#[derive(Debug)]
pub(crate) struct Arena {
    start: *mut u8,
    length: usize,
    mapped: usize,
    /// Whether it comes from the pool of reserved huge pages.
    pub is_reserved: bool,
}

impl Arena {
    pub fn new(length: u64) -> io::Result<Self> {
        let length = usize::try_from(length).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let mapped = length.next_multiple_of(HUGE_PAGE);
        let map = |length, flags| {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel picks the address, so nothing that exists is replaced.
            unsafe { mmap_anonymous(null_mut(), length, access, MapFlags::PRIVATE | flags) }
        };
        let reserved = map(mapped, MapFlags::HUGETLB | MapFlags::HUGE_2MB);
        let start = reserved.or_else(|_| {
            // Older kernels do not align an ordinary mapping to a huge page, and DMA needs that.
            let loose = map(mapped + HUGE_PAGE, MapFlags::empty())?;
            let before = loose.addr().next_multiple_of(HUGE_PAGE) - loose.addr();
            for (offset, length) in [(0, before), (before + mapped, HUGE_PAGE - before)] {
                // SAFETY: these are the two ends of the new mapping. An empty one is refused.
                let _ = unsafe { munmap(loose.wrapping_byte_add(offset), length) };
            }
            rustix::io::Result::Ok(loose.wrapping_byte_add(before))
        })?;
        for advice in [Advice::LinuxHugepage, Advice::LinuxDontDump] {
            // SAFETY: the range is within the new mapping, and neither advice changes its bytes.
            // A kernel may refuse either, which does no harm.
            let _ = unsafe { madvise(start, length, advice) };
        }
        let start = start.cast::<u8>();
        // A page fault on the data path would cost more than the copy that caused it.
        for offset in (0..length).step_by(rustix::param::page_size()) {
            // SAFETY: the offset is within the mapping, which nothing else knows of yet.
            unsafe { start.add(offset).write_volatile(0) };
        }
        Ok(Self { start, length, mapped, is_reserved: reserved.is_ok() })
    }

    /// All of it, in whole huge pages.
    pub fn mapping(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.mapped)
    }

    /// The memory of `range`, which stays mapped as long as the arena lives.
    pub fn raw(&self, range: Range<u64>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end <= self.length as u64);
        #[allow(clippy::cast_possible_truncation)] // Both are at most a `usize`.
        let (start, end) = (range.start as usize, range.end as usize);
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(start), end - start)
    }
}

impl Memory for Arena {
    fn bytes(&self, range: Range<u64>) -> &[u8] {
        // SAFETY: the range is mapped, and the core asks for no bytes that the kernel is writing.
        unsafe { &*self.raw(range) }
    }

    fn bytes_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        // SAFETY: as above, nor for any that it is reading.
        unsafe { &mut *self.raw(range) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and the owner has ended all I/O on it.
        let _ = unsafe { munmap(self.start.cast(), self.mapped) };
    }
}
