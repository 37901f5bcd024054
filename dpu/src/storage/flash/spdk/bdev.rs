//! Opens a bdev, and finds out how to make its writes durable.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{bail, ensure};
use kvdock_core::flash::PAGE;
use kvdock_spdk_sys as sys;

/// These are made of a file or of memory, and of no other bdev.
const LEAF_MODULES: [&CStr; 3] = [c"aio", c"malloc", c"uring"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flush {
    Needless,
    OfBdev,
    /// SPDK's NVMe bdev reports a flush as done without sending it, so it is sent as a raw command.
    OfNvme,
}

#[derive(Debug)]
pub(super) struct Bdev {
    pub descriptor: *mut sys::spdk_bdev_desc,
    pub size: u64,
    pub flush: Flush,
}

// SAFETY: SPDK lets any of its threads use a descriptor. Only the one that opened it closes it.
unsafe impl Send for Bdev {}
// SAFETY: as above.
unsafe impl Sync for Bdev {}

impl Bdev {
    /// # Safety
    /// This is SPDK's app thread, and the subsystems have started.
    pub unsafe fn open(name: &Path) -> anyhow::Result<Self> {
        // A bdev that is removed fails its I/O, which takes it out of use.
        extern "C" fn ignore(_: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, _: *mut c_void) {
        }
        let (name, mut descriptor) = (CString::new(name.as_os_str().as_bytes())?, null_mut());
        // SAFETY: the caller's promise, and the name outlives the call.
        match unsafe {
            sys::spdk_bdev_open_ext(
                name.as_ptr(),
                true,
                Some(ignore),
                null_mut(),
                &raw mut descriptor,
            )
        } {
            0 => {}
            code if code == -libc::ENODEV => bail!("the config makes no bdev of this name"),
            code => return Err(io::Error::from_raw_os_error(-code).into()),
        }
        // SAFETY: the open descriptor keeps its bdev alive.
        let (block, blocks, flush) = unsafe {
            let bdev = sys::spdk_bdev_desc_get_bdev(descriptor);
            (
                sys::spdk_bdev_get_block_size(bdev),
                sys::spdk_bdev_get_num_blocks(bdev),
                flush_of(bdev)?,
            )
        };
        let fits = PAGE.is_multiple_of(block.into());
        ensure!(fits, "its blocks have {block} bytes; format it with 512 or 4096, and no metadata");
        Ok(Self { descriptor, size: u64::from(block) * blocks, flush })
    }
}

/// # Safety
/// This is SPDK's app thread, so no bdev goes away meanwhile, and this one is alive.
unsafe fn flush_of(bdev: *mut sys::spdk_bdev) -> anyhow::Result<Flush> {
    // SAFETY: the caller's promise. A module's name is static.
    unsafe {
        let module = |bdev| CStr::from_ptr(sys::spdk_bdev_get_module_name(bdev));
        let is_volatile = |bdev: *mut sys::spdk_bdev| {
            module(bdev) == c"nvme" && sys::spdk_bdev_has_write_cache(bdev)
        };
        if module(bdev) == c"nvme" {
            return Ok(if is_volatile(bdev) { Flush::OfNvme } else { Flush::Needless });
        }
        let can_flush = sys::spdk_bdev_io_type_supported(bdev, sys::SPDK_BDEV_IO_TYPE_FLUSH);
        // SPDK does not say what a bdev is stacked on, so any such drive may be beneath it.
        let alive = |bdev: *mut sys::spdk_bdev| Some(bdev).filter(|bdev| !bdev.is_null());
        let first = alive(sys::spdk_bdev_first());
        let mut all = std::iter::successors(first, |&own| alive(sys::spdk_bdev_next(own)));
        ensure!(
            LEAF_MODULES.contains(&module(bdev))
                || (sys::NVME_CAN_FLUSH && can_flush)
                || !all.any(is_volatile),
            "its flushes would not reach an NVMe drive's volatile cache, so a power cut could bring \
             invalidated blocks back; name the drive's own bdev, or stack one that passes flushes on \
             under SPDK 25.09 or later"
        );
        Ok(if can_flush { Flush::OfBdev } else { Flush::Needless })
    }
}
