//! A host's memory that any link can share with a node.

use std::any::Any;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::fs::{FallocateFlags, fallocate};

use crate::lock;
use crate::mapping::Mapping;

/// What a device has been told of a region. Dropping `_handle` takes that back.
#[derive(Debug)]
struct Grant {
    device: String,
    key: Vec<u8>,
    _handle: Box<dyn Any + Send>,
}

/// Zeroed, resident memory that starts on a page boundary.
#[derive(Debug)]
pub struct Region {
    grants: Mutex<Vec<Grant>>,
    mapping: Mapping,
    file: OwnedFd,
    maker: u32,
}

impl Region {
    /// `length` is not zero.
    pub fn new(length: usize) -> io::Result<Self> {
        let (mapping, file) = Mapping::create(length)?;
        Ok(Self { grants: Mutex::default(), mapping, file, maker: std::process::id() })
    }

    pub fn bytes(&self) -> *mut [u8] {
        self.mapping.bytes()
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

impl AsFd for Region {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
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
        // A node keeps its mapping until the slot is bound again, which may be never.
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&self.file, hole, 0, self.bytes().len() as u64);
    }
}
