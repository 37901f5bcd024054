//! An open adapter, and what it says of itself.

use std::ffi::CStr;
use std::io;
use std::ptr::NonNull;

use rdma_mummy_sys::*;

use super::{blank, check, made};

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub ports: u8,
    pub region: u64,
    pub queue: u32,
    /// Reads that can be in flight, whichever side makes them.
    pub reads: u8,
}

#[derive(Debug)]
pub(super) struct Device {
    pub name: String,
    pub context: NonNull<ibv_context>,
    pub domain: NonNull<ibv_pd>,
    pub limits: Limits,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// The devices that the kernel has now.
pub(super) struct List {
    devices: NonNull<*mut ibv_device>,
    count: usize,
}

impl List {
    pub fn new() -> io::Result<Self> {
        let mut count = 0;
        // SAFETY: it writes one `int`. Without libibverbs it gives null.
        let devices = NonNull::new(unsafe { ibv_get_device_list(&raw mut count) });
        let remedy = "install libibverbs1 and ibverbs-providers, and load the adapter's driver";
        let devices =
            devices.ok_or_else(|| io::Error::other(format!("there is no RDMA; {remedy}")))?;
        Ok(Self { devices, count: count.try_into().unwrap_or(0) })
    }

    /// Those of RoCE and InfiniBand. iWARP connects only through its own manager.
    pub fn names(&self) -> Vec<String> {
        self.usable().map(|(name, _)| name).collect()
    }

    pub fn open(&self, name: &str, largest_region: u64) -> io::Result<Device> {
        let (name, device) =
            self.usable().find(|(own, _)| own == name).ok_or(io::ErrorKind::NotFound)?;
        // SAFETY: the device is on the list, which is alive. A failure closes what was opened.
        unsafe {
            let context = made(&format!("open {name}"), ibv_open_device(device))?;
            let mut has: ibv_device_attr = blank();
            let domain = check("query a device", ibv_query_device(context.as_ptr(), &raw mut has))
                .and_then(|()| made("make a protection domain", ibv_alloc_pd(context.as_ptr())))
                .inspect_err(|_| _ = ibv_close_device(context.as_ptr()))?;
            let limits = Limits {
                ports: has.phys_port_cnt,
                region: has.max_mr_size.min(largest_region),
                queue: has.max_qp_wr.min(has.max_cqe / 2).try_into().unwrap_or(0),
                reads: has
                    .max_qp_rd_atom
                    .min(has.max_qp_init_rd_atom)
                    .try_into()
                    .unwrap_or(u8::MAX),
            };
            Ok(Device { name, context, domain, limits })
        }
    }

    fn usable(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        (0..self.count).filter_map(|at| {
            // SAFETY: the list has so many devices, each with a name that ends in a zero.
            unsafe {
                let device = self.devices.add(at).read();
                let name = CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned();
                ((*device).transport_type == ibv_transport_type::IBV_TRANSPORT_IB)
                    .then_some((name, device))
            }
        })
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: devices that have been opened stay valid.
        unsafe { ibv_free_device_list(self.devices.as_ptr()) };
    }
}

impl Device {
    pub fn port(&self, port: u8) -> io::Result<ibv_port_attr> {
        // SAFETY: it only fills the struct in.
        unsafe {
            let mut has = blank();
            check("query a port", ibv_query_port(self.context.as_ptr(), port, &raw mut has))?;
            Ok(has)
        }
    }

    /// A GID and whether it is RoCE v2's, unless that entry is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<([u8; 16], bool)> {
        // SAFETY: it only fills the struct in, and a GID is any 16 bytes.
        let (gid, kind) = unsafe {
            let (mut entry, context): (ibv_gid_entry, _) = (blank(), self.context.as_ptr());
            let code = ibv_query_gid_ex(context, port.into(), index.into(), &raw mut entry, 0);
            (code == 0).then_some((entry.gid.raw, entry.gid_type))?
        };
        (gid[8..] != [0; 8]).then_some((gid, kind == IBV_GID_TYPE_ROCE_V2))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made on it held a reference to it, and so is gone.
        unsafe {
            ibv_dealloc_pd(self.domain.as_ptr());
            ibv_close_device(self.context.as_ptr());
        }
    }
}
