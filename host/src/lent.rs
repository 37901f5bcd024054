//! The caller's memory, lent to whichever thread moves the bytes.

#![allow(unsafe_code)]

use std::ptr::NonNull;

/// A piece of the caller's memory, with its lifetime erased.
#[derive(Debug)]
pub(crate) struct Lent {
    bytes: NonNull<[u8]>,
    is_writable: bool,
}

impl Lent {
    /// # Safety
    /// The bytes stay borrowed until the call that is given this piece is complete.
    pub unsafe fn source(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), is_writable: false }
    }

    /// # Safety
    /// As for [`Self::source`], and the borrow is exclusive.
    pub unsafe fn destination(bytes: &mut [u8]) -> Self {
        Self { bytes: bytes.into(), is_writable: true }
    }
}

// SAFETY: it stands for a `&[u8]` or a `&mut [u8]`, and both can be sent.
unsafe impl Send for Lent {}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the slice stays borrowed until the call is complete, and a call lets go of its
        // pieces before that.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(self.is_writable);
        // SAFETY: as above, and a writable piece was made from an exclusive borrow.
        unsafe { self.bytes.as_mut() }
    }
}
