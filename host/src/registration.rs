//! The program's own memory, offered to the node.

#![allow(unsafe_code)]

use kvdock_links::Region;
use kvdock_proto::MAX_REGION;

use crate::Error;
use crate::shared::Listed;

/// While it lives, a node on RDMA copies straight to and from memory that the program allocated in
/// its own way, such as an engine's host pool.
///
/// On other links, or if the adapter will not take the memory, calls pay the second copy as before.
/// Those links cannot stop a frozen node's copy, so they need a [`SharedBuffer`](crate::SharedBuffer).
#[derive(Debug)]
pub struct Registration {
    _listed: Listed,
}

impl Registration {
    /// Takes up to 1 TiB, none of which is registered or in a shared buffer. The first call that
    /// uses any of it on RDMA locks all of it in memory.
    ///
    /// # Safety
    /// The bytes stay mapped and writable until this is dropped, and every call on them has ended.
    pub unsafe fn new(bytes: *mut [u8]) -> Result<Self, Error> {
        let length = bytes.len();
        let fail = |why| Error::Setup(format!("cannot register {length} bytes: {why}"));
        let is_in_range = !bytes.is_null() && bytes.addr().checked_add(length).is_some();
        if !is_in_range || !(1..=MAX_REGION).contains(&(length as u64)) {
            return Err(fail("give 1 byte to 1 TiB of mapped memory"));
        }
        // SAFETY: the caller's promise. A link shares only what a call uses.
        let listed = Listed::new(unsafe { Region::foreign(bytes) });
        let _listed =
            listed.ok_or_else(|| fail("some are registered or shared already; leave those out"))?;
        Ok(Self { _listed })
    }
}
