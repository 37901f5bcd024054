//! A host's memory that a link can share with a node.

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{slice_from_raw_parts_mut, with_exposed_provenance_mut};
use std::sync::Mutex;

use kvdock_proto::Link;
use rustix::fs::{FallocateFlags, SealFlags, fallocate, fcntl_get_seals};

use crate::lock;
use crate::mapping::Mapping;

/// What a device has been told of a region. Dropping `_handle` takes that back.
#[derive(Debug)]
struct Grant {
    device: String,
    key: Vec<u8>,
    _handle: Box<dyn Any + Send>,
}

#[derive(Debug)]
enum Memory {
    Own {
        mapping: Mapping,
        file: OwnedFd,
    },
    /// The program's, which it allocated in its own way.
    Foreign {
        address: usize,
        length: usize,
    },
    /// An accelerator's. The CPU cannot touch it, and the address is the accelerator's.
    Device {
        dma_buf: OwnedFd,
        address: usize,
        length: usize,
    },
}

#[derive(Debug)]
pub struct Region {
    grants: Mutex<Vec<Grant>>,
    memory: Memory,
    maker: u32,
}

impl Region {
    /// Zeroed, resident memory that starts on a page boundary. `length` is not zero.
    pub fn new(length: usize) -> io::Result<Self> {
        let (mapping, file) = Mapping::create(length)?;
        Ok(Self::of(Memory::Own { mapping, file }))
    }

    /// # Safety
    /// The bytes stay mapped and writable for as long as a link may be asked to share them.
    pub unsafe fn foreign(bytes: *mut [u8]) -> Self {
        Self::of(Memory::Foreign { address: bytes.expose_provenance(), length: bytes.len() })
    }

    /// The first `length` bytes of a dma-buf, which its accelerator has at `address`.
    pub fn on_device(dma_buf: OwnedFd, address: usize, length: usize) -> Self {
        Self::of(Memory::Device { dma_buf, address, length })
    }

    fn of(memory: Memory) -> Self {
        Self { grants: Mutex::default(), memory, maker: std::process::id() }
    }

    /// Those of a device must not be read or written through this.
    pub fn bytes(&self) -> *mut [u8] {
        match self.memory {
            Memory::Own { ref mapping, .. } => mapping.bytes(),
            Memory::Foreign { address, length } | Memory::Device { address, length, .. } => {
                slice_from_raw_parts_mut(with_exposed_provenance_mut(address), length)
            }
        }
    }

    /// Whether it came from [`Self::new`].
    pub fn is_own(&self) -> bool {
        matches!(self.memory, Memory::Own { .. })
    }

    /// Whether `link` may be asked to share it.
    ///
    /// A program reuses its own memory as soon as a call has failed, so that needs a link whose
    /// [end](crate::HostEnd::revoke) stops a frozen node's copies.
    pub fn suits(&self, link: Link) -> bool {
        match (&self.memory, link) {
            (Memory::Own { .. }, _) => true,
            _ if self.is_inherited() => false,
            (_, Link::Rdma) => true,
            // No real dma-buf has seals, but the memfd of an emulated device may.
            (Memory::Device { dma_buf, .. }, Link::Shm) => {
                fcntl_get_seals(dma_buf).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            }
            _ => false,
        }
    }

    /// What another process can map it by.
    pub(crate) fn file(&self) -> io::Result<BorrowedFd<'_>> {
        match &self.memory {
            Memory::Own { file, .. } | Memory::Device { dma_buf: file, .. } => Ok(file.as_fd()),
            Memory::Foreign { .. } => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    #[cfg(feature = "rdma")]
    pub(crate) fn dma_buf(&self) -> Option<BorrowedFd<'_>> {
        let Memory::Device { dma_buf, .. } = &self.memory else { return None };
        Some(dma_buf.as_fd())
    }

    /// Whether this process is a fork of the one that made it, and so shares its pages.
    pub fn is_inherited(&self) -> bool {
        self.maker != std::process::id()
    }

    /// Its key on a device. Only the first call registers it, and what that gives besides the key
    /// is dropped before the memory goes.
    pub fn key_on(
        &self,
        device: &str,
        register: impl FnOnce(*mut [u8]) -> io::Result<(Vec<u8>, Box<dyn Any + Send>)>,
    ) -> io::Result<Vec<u8>> {
        let mut grants = lock(&self.grants);
        if let Some(grant) = grants.iter().find(|grant| grant.device == device) {
            return Ok(grant.key.clone());
        }
        let (key, _handle) = register(self.bytes())?;
        grants.push(Grant { device: device.into(), key: key.clone(), _handle });
        Ok(key)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let grants = std::mem::take(&mut *lock(&self.grants));
        if self.is_inherited() {
            // A forked child shares the pages and the devices with its parent.
            return std::mem::forget(grants);
        }
        drop(grants);
        if let Memory::Own { mapping, file } = &self.memory {
            // A node keeps its mapping until the slot is bound again, which may be never.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(file, hole, 0, mapping.bytes().len() as u64);
        }
    }
}
