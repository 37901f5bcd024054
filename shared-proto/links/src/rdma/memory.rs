//! Memory that a device can reach.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_mummy_sys::{ibv_access_flags, ibv_dereg_mr, ibv_mr, ibv_reg_dmabuf_mr, ibv_reg_mr_iova2};

use super::address::Keys;
use super::device::Device;
use super::made;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    Local,
    Remote,
}

#[derive(Debug)]
pub(super) struct Registered {
    parts: Vec<NonNull<ibv_mr>>,
    /// For whichever side it was registered for.
    pub keys: Keys,
    pub device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

impl Registered {
    /// # Safety
    /// The memory stays mapped until this is dropped.
    pub unsafe fn new(device: &Arc<Device>, memory: *mut [u8], reach: Reach) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::within(device, memory, None, reach) }
    }

    /// With a `dma_buf`, the memory is the first bytes of that, and only names their address.
    ///
    /// # Safety
    /// Without one, as for [`Self::new`].
    pub unsafe fn within(
        device: &Arc<Device>,
        memory: *mut [u8],
        dma_buf: Option<BorrowedFd<'_>>,
        reach: Reach,
    ) -> io::Result<Self> {
        // Nobody reads before a completion, so PCIe may reorder the writes. A device that cannot do
        // that ignores the flag.
        let mut access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE
            | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING;
        if reach == Reach::Remote {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_READ
                | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        }
        let part =
            usize::try_from(device.limits.region).unwrap_or(usize::MAX).min(memory.len()).max(1);
        let keys = Keys { start: memory.addr() as u64, part: part as u64, keys: Vec::new() };
        let mut registered = Self { parts: Vec::new(), keys, device: device.clone() };
        for offset in (0..memory.len()).step_by(part) {
            let (start, length) =
                (memory.cast::<u8>().wrapping_add(offset), part.min(memory.len() - offset));
            // SAFETY: the caller's promise. What the call gives is valid until it is deregistered.
            let (region, key) = unsafe {
                let (domain, address) = (device.domain.as_ptr(), start.addr() as u64);
                let region = match dma_buf.map(|file| file.as_raw_fd()) {
                    None => made(
                        "register memory",
                        ibv_reg_mr_iova2(domain, start.cast(), length, address, access.0),
                    ),
                    Some(file) => {
                        let (offset, access) = (offset as u64, access.0.cast_signed());
                        made(
                            "register a dma-buf",
                            ibv_reg_dmabuf_mr(domain, offset, length, address, file, access),
                        )
                    }
                }?;
                (
                    region,
                    if reach == Reach::Remote {
                        region.as_ref().rkey
                    } else {
                        region.as_ref().lkey
                    },
                )
            };
            registered.parts.push(region);
            registered.keys.keys.push(key);
        }
        Ok(registered)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        for part in &self.parts {
            // SAFETY: it was registered here, and is not used again.
            unsafe { ibv_dereg_mr(part.as_ptr()) };
        }
    }
}
