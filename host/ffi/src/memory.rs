//! Memory that the node can copy to and from by itself.

use std::ffi::c_void;

use kvdock::{Error, Registration, SharedBuffer};

use crate::boundary::{Failure, free, guard, invalid, kvdock_status, output, required};

/// Memory that saves the second copy on every link but TCP, which needs none. Make a few large
/// ones and keep them. A forked child must make its own.
///
/// If a transfer fails while the node is frozen in the middle of a copy, that copy may still land.
/// After a `KVDOCK_MISS` or a cancel, therefore, leave the transfer's part of the buffer unused
/// until `kvdock_buffer_reclaim` succeeds. Every transfer on the buffer misses until then.
#[derive(Debug)]
pub struct kvdock_buffer(SharedBuffer);

/// Memory of your own, such as a pinned pool, that a node on RDMA copies to and from by itself. On
/// other links it costs the second copy as before. Nothing touches it after a transfer has ended.
#[derive(Debug)]
pub struct kvdock_registration {
    _registration: Registration,
}

/// Makes a buffer of `length` zeroed bytes, up to 1 TiB. `data` is set to the first, which is on a
/// page boundary.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_buffer_new(
    length: usize,
    buffer: *mut *mut kvdock_buffer,
    data: *mut *mut c_void,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers.
        let (out, data) = unsafe { (output("buffer", buffer)?, output("data", data)?) };
        let buffer = SharedBuffer::new(length)?;
        *data = buffer.as_raw().cast();
        *out = Box::into_raw(Box::new(kvdock_buffer(buffer)));
        Ok(())
    })
}

/// It is `KVDOCK_OK` if no node can still write to the buffer for a transfer that has ended, and
/// `KVDOCK_PENDING` until that node has answered or exited. It never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_buffer_reclaim(buffer: *const kvdock_buffer) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires a valid pointer.
        match required("buffer", unsafe { buffer.as_ref() })?.0.reclaim() {
            true => Ok(()),
            false => Err(Failure(kvdock_status::KvdockPending, Error::Retired.to_string())),
        }
    })
}

/// Frees a buffer, which may be null, once its transfers have ended. It need not be reclaimed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_buffer_free(buffer: *mut kvdock_buffer) {
    // SAFETY: it is null or came from `kvdock_buffer_new`, and is not used again.
    unsafe { free(buffer) }
}

/// Registers writable memory, of which no byte is registered or in a buffer. It must stay mapped
/// until `kvdock_unregister`. Its first transfer on RDMA locks all of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_register(
    data: *mut c_void,
    length: usize,
    registration: *mut *mut kvdock_registration,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers, and the memory to stay mapped.
        let (out, made) = unsafe {
            let bytes = std::ptr::slice_from_raw_parts_mut(data.cast(), length);
            (output("registration", registration)?, Registration::new(bytes))
        };
        let _registration =
            made.map_err(|error| invalid("data", &format!("is refused: {error}")))?;
        *out = Box::into_raw(Box::new(kvdock_registration { _registration }));
        Ok(())
    })
}

/// Ends a registration, which may be null, once the transfers on its memory have ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_unregister(registration: *mut kvdock_registration) {
    // SAFETY: it is null or came from `kvdock_register`, and is not used again.
    unsafe { free(registration) }
}
