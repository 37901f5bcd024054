//! One thread's way to the bdevs, polled from its own loop.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use kvdock_core::flash::IoKind;
use kvdock_spdk_sys as sys;

use super::app::NEEDS_HUGE_PAGES;
use super::bdev::Flush;
use super::{Spdk, Thread};
use crate::common::arena::Arena;
use crate::storage::flash::queue::{Ended, FlashDriver, Part};

/// A part that SPDK has, in a box that its callback takes back.
struct Submitted {
    part: Part,
    ended: Rc<RefCell<Vec<Ended>>>,
}

pub(in crate::storage::flash) struct Channels {
    channels: Vec<*mut sys::spdk_io_channel>,
    memory: *mut [u8],
    /// Parts that SPDK had no room for.
    refused: VecDeque<Part>,
    ended: Rc<RefCell<Vec<Ended>>>,
    thread: Thread,
    spdk: Arc<Spdk>,
}

impl Channels {
    /// Makes the arena fit for DMA.
    ///
    /// # Safety
    /// The arena outlives this.
    pub unsafe fn new(spdk: Arc<Spdk>, arena: &Arena) -> io::Result<Self> {
        if spdk.has_pcie_drive && !arena.is_reserved {
            return Err(io::Error::other(NEEDS_HUGE_PAGES));
        }
        let (thread, memory) = (Thread::new()?, arena.mapping());
        // SAFETY: the caller's promise.
        if let code @ ..0 = unsafe { sys::spdk_mem_register(memory.cast(), memory.len()) } {
            return Err(io::Error::from_raw_os_error(-code));
        }
        let (channels, refused, ended) = Default::default();
        let mut own = Self { channels, memory, refused, ended, thread, spdk: spdk.clone() };
        for bdev in &spdk.bdevs {
            // SAFETY: the descriptor is open, and this is an SPDK thread.
            let channel = unsafe { sys::spdk_bdev_get_io_channel(bdev.descriptor) };
            if channel.is_null() {
                return Err(io::Error::other("a bdev has no more channels; lower --shards"));
            }
            own.channels.push(channel);
        }
        Ok(own)
    }
}

impl FlashDriver for Channels {
    unsafe fn submit(&mut self, part: Part) {
        let (bdev, channel) = (&self.spdk.bdevs[part.device], self.channels[part.device]);
        if part.kind == IoKind::Flush && bdev.flush == Flush::Needless {
            return self.ended.borrow_mut().push((part.tag, Ok(())));
        }
        let (kind, offset, length) = (part.kind, part.offset, part.bytes() as u64);
        let mut submitted = Box::new(Submitted { part, ended: self.ended.clone() });
        let pieces = &mut submitted.part.pieces;
        let (list, count) = (pieces.as_mut_ptr().cast(), pieces.len().try_into().unwrap_or(0));
        let (to, own) = (bdev.descriptor, Box::into_raw(submitted).cast());
        // SAFETY: the box keeps the list until the callback, and the caller the memory.
        let code = unsafe {
            match kind {
                IoKind::Read => {
                    sys::spdk_bdev_readv(to, channel, list, count, offset, length, Some(end), own)
                }
                IoKind::Write => {
                    sys::spdk_bdev_writev(to, channel, list, count, offset, length, Some(end), own)
                }
                IoKind::Flush if bdev.flush == Flush::OfNvme => {
                    sys::nvme_flush(to, channel, Some(end), own)
                }
                IoKind::Flush => sys::spdk_bdev_flush(to, channel, 0, bdev.size, Some(end), own),
            }
        };
        if code != 0 {
            // SAFETY: SPDK did not take the box, and will not call back.
            let part = unsafe { Box::from_raw(own.cast::<Submitted>()) }.part;
            match -code {
                libc::ENOMEM => self.refused.push_back(part),
                code => self
                    .ended
                    .borrow_mut()
                    .push((part.tag, Err(io::Error::from_raw_os_error(code)))),
            }
        }
    }

    fn poll(&mut self, ended: &mut Vec<Ended>) {
        self.thread.poll();
        for part in std::mem::take(&mut self.refused) {
            // SAFETY: whoever submitted it first keeps its memory until it has ended.
            unsafe { self.submit(part) };
        }
        ended.append(&mut self.ended.borrow_mut());
    }

    fn rings(&self) -> bool {
        false
    }
}

extern "C" fn end(io: *mut sys::spdk_bdev_io, is_done: bool, submitted: *mut c_void) {
    // SAFETY: SPDK calls this once, on the submitting thread, with the box that `submit` gave it.
    let Submitted { part, ended } = *unsafe {
        sys::spdk_bdev_free_io(io);
        Box::from_raw(submitted.cast())
    };
    let result = if is_done { Ok(()) } else { Err(io::Error::other("the bdev failed")) };
    ended.borrow_mut().push((part.tag, result));
}

impl Drop for Channels {
    fn drop(&mut self) {
        // SAFETY: these are this thread's own, and a queue with I/O in flight is never dropped.
        unsafe {
            self.channels.drain(..).for_each(|channel| sys::spdk_put_io_channel(channel));
            sys::spdk_mem_unregister(self.memory.cast(), self.memory.len());
        }
    }
}
