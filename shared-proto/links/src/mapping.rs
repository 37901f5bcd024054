//! Memory that two processes map.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::null_mut;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::fs::{fallocate, fcntl_add_seals, fcntl_get_seals, fstat, fstatfs, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use crate::invalid;

const TMPFS_MAGIC: i128 = 0x0102_1994;
/// Mapping more than this of a host's pages at once would hold up the shard.
const MAPPED_AT_ONCE: usize = 64 << 20;

/// The other process may write at any time, so it hands out pointers and not references.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: *mut u8,
    length: usize,
}

// SAFETY: a mapping belongs to the process, and this only names it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Resident zeroes, and the descriptor that lets another process map them.
    pub fn create(length: usize) -> io::Result<(Self, OwnedFd)> {
        let machine = rustix::system::sysinfo();
        // The kernel would sooner kill processes than refuse.
        if length as u128 > u128::from(machine.totalram) * u128::from(machine.mem_unit) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let file = memfd_create("kvdock", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::io::retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), 0, length as u64))?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file, length, MapFlags::POPULATE)?, file))
    }

    /// Maps what a host has sent, unless touching it could raise a signal or wait on a device.
    pub fn accept(file: OwnedFd, length: u64) -> io::Result<Self> {
        if !fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(invalid("shared memory is not sealed against shrinking"));
        }
        // A hole in huge pages raises SIGBUS once their pool is empty.
        if i128::from(fstatfs(&file)?.f_type) != TMPFS_MAGIC {
            return Err(invalid("shared memory is not an ordinary memfd"));
        }
        let size = fstat(&file)?;
        // The node would be charged for each page that it is the first to touch.
        if i128::from(size.st_size).min(i128::from(size.st_blocks) * 512) < length.into() {
            return Err(invalid("shared memory is shorter than the host says, or not allocated"));
        }
        let length = usize::try_from(length).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let flags = if length <= MAPPED_AT_ONCE { MapFlags::POPULATE } else { MapFlags::empty() };
        Self::map(&file, length, flags)
    }

    fn map(file: impl AsFd, length: usize, flags: MapFlags) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let start = unsafe { mmap(null_mut(), length, access, MapFlags::SHARED | flags, file, 0) }?;
        // SAFETY: this is the new mapping, and the advice does not change its bytes.
        let _ = unsafe { madvise(start, length, Advice::LinuxDontDump) };
        Ok(Self { start: start.cast(), length })
    }

    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.length)
    }

    /// The start of `length` bytes at `offset`, if all of them are mapped.
    pub fn at(&self, offset: u64, length: usize) -> Option<*mut u8> {
        let offset = usize::try_from(offset).ok()?;
        (offset.checked_add(length)? <= self.length).then(|| self.start.wrapping_add(offset))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and its pointers are not used past its life.
        let _ = unsafe { munmap(self.start.cast(), self.length) };
    }
}
