//! Memory maps, and the buffers that name pieces of them.

use std::ffi::c_void;
use std::io;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::Arc;

use kvdock_doca_sys as sys;

use super::device::Device;
use super::{ask, check};

#[derive(Debug)]
pub(super) struct Map {
    raw: *mut sys::doca_mmap,
    device: Arc<Device>,
}

// SAFETY: a map is tied to no thread, and is not `Sync`.
unsafe impl Send for Map {}

impl Map {
    /// For the device's own use. It cannot be exported.
    ///
    /// # Safety
    /// The memory outlives the map.
    pub unsafe fn local(device: &Arc<Device>, memory: *mut [u8]) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::start(device, memory, sys::DOCA_ACCESS_FLAG_LOCAL_READ_WRITE) }
    }

    /// Gives the descriptor with which the DPU reaches the memory, until the map is dropped.
    ///
    /// # Safety
    /// The memory outlives the map.
    pub unsafe fn export(device: &Arc<Device>, memory: *mut [u8]) -> io::Result<(Self, Vec<u8>)> {
        let access = sys::DOCA_ACCESS_FLAG_LOCAL_READ_WRITE | sys::DOCA_ACCESS_FLAG_PCI_READ_WRITE;
        let (mut bytes, mut length) = (null(), 0);
        // SAFETY: the caller's promise. The descriptor belongs to the map, and is copied.
        unsafe {
            let map = Self::start(device, memory, access)?;
            let status =
                sys::doca_mmap_export_pci(map.raw, device.raw, &raw mut bytes, &raw mut length);
            check(status, "export a region")?;
            Ok((map, std::slice::from_raw_parts(bytes.cast(), length).to_vec()))
        }
    }

    pub fn import(device: &Arc<Device>, descriptor: &[u8]) -> io::Result<Self> {
        let (bytes, length) = (descriptor.as_ptr().cast(), descriptor.len());
        // SAFETY: the call reads the slice, and gives the map.
        let raw = unsafe {
            ask("use the host's key to a region", |out| {
                sys::doca_mmap_create_from_export(null(), bytes, length, device.raw, out)
            })
        }?;
        Ok(Self { raw, device: device.clone() })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    unsafe fn start(device: &Arc<Device>, memory: *mut [u8], access: u32) -> io::Result<Self> {
        let doing = "register memory (is `ulimit -l` high enough?)";
        // SAFETY: the map is new, and the caller vouches for the memory.
        unsafe {
            let raw = ask(doing, |out| sys::doca_mmap_create(out))?;
            let map = Self { raw, device: device.clone() };
            check(sys::doca_mmap_add_dev(raw, device.raw), doing)?;
            check(sys::doca_mmap_set_permissions(raw, access), doing)?;
            check(sys::doca_mmap_set_memrange(raw, memory.cast(), memory.len()), doing)?;
            check(sys::doca_mmap_start(raw), doing)?;
            Ok(map)
        }
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: its buffers have held it until now.
        unsafe { sys::doca_mmap_destroy(self.raw) };
    }
}

/// An address in a map, which may be another machine's.
#[derive(Clone, Debug)]
pub(super) struct Spot {
    pub map: Rc<Map>,
    pub address: usize,
}

#[derive(Debug)]
pub(super) struct Inventory(*mut sys::doca_buf_inventory);

impl Inventory {
    pub fn new(buffers: usize) -> io::Result<Rc<Self>> {
        let doing = "make an inventory of buffers";
        // SAFETY: the first call gives the inventory.
        unsafe {
            let new = Self(ask(doing, |out| sys::doca_buf_inventory_create(buffers, out))?);
            check(sys::doca_buf_inventory_start(new.0), doing).map(|()| Rc::new(new))
        }
    }

    /// A buffer of `length` bytes. The first `data` of them are its data: a copy reads those, or
    /// writes after them.
    pub fn take(self: &Rc<Self>, spot: &Spot, length: usize, data: usize) -> io::Result<Buffer> {
        let (map, at) =
            (spot.map.raw, std::ptr::with_exposed_provenance_mut::<c_void>(spot.address));
        // SAFETY: both are started, the data is within the buffer, and DOCA checks the range.
        let raw = unsafe {
            ask("find a range in its region", |out| {
                let data = data.min(length);
                sys::doca_buf_inventory_buf_get_by_args(self.0, map, at, length, at, data, out)
            })
        }?;
        Ok(Buffer { raw, _holds: (self.clone(), spot.map.clone()) })
    }
}

impl Drop for Inventory {
    fn drop(&mut self) {
        // SAFETY: its buffers have held it until now.
        unsafe { sys::doca_buf_inventory_destroy(self.0) };
    }
}

#[derive(Debug)]
pub(super) struct Buffer {
    pub raw: *mut sys::doca_buf,
    _holds: (Rc<Inventory>, Rc<Map>),
}

impl Buffer {
    pub fn data_length(&self) -> io::Result<usize> {
        // SAFETY: the buffer is alive, and the call gives the length.
        unsafe { ask("measure a copy", |out| sys::doca_buf_get_data_len(self.raw, out)) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the only reference, and a task in flight owns its buffers.
        unsafe { sys::doca_buf_dec_refcount(self.raw, null_mut()) };
    }
}
