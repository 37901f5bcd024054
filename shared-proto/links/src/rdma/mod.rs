//! RDMA over RoCE or InfiniBand: one reliable connection for each link. Frames are sends, and the
//! node reads and writes the host's regions. It gives a host no access to its own memory.

mod address;
mod device;
mod device_port;
mod fabric;
mod host;
mod memory;
mod node;
mod port;
mod probe;
mod queue;
mod stream;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use rustix::process::{Resource, getrlimit};

pub use self::device_port::{DevicePort, Devices};
pub use self::fabric::Fabric;
pub use self::port::Port;

/// For the calls that return an error number.
fn check(what: &str, code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(failure(what, io::Error::from_raw_os_error(code))),
        _ => Err(failure(what, io::Error::last_os_error())),
    }
}

/// For the calls that return null and set `errno`.
fn made<T>(what: &str, object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| failure(what, io::Error::last_os_error()))
}

/// Never `WouldBlock`, which callers take for no failure.
fn failure(what: &str, error: io::Error) -> io::Error {
    let may_lack_locked_memory = getrlimit(Resource::Memlock).current.is_some();
    let remedy = match error.kind() {
        io::ErrorKind::OutOfMemory if may_lack_locked_memory => {
            "; raise the limit on locked memory (`ulimit -l`), or if that does not help, the \
             device's own limits that `ibv_devinfo -v` shows"
        }
        // An RDMA cgroup says that the call would block.
        io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock => {
            "; the device or its cgroup allows no more queues or regions, so use a function with \
             higher limits (`ibv_devinfo -v`), or fewer lanes or shards"
        }
        _ => "",
    };
    io::Error::other(format!("cannot {what}: {error}{remedy}"))
}

/// # Safety
/// `T` is one of the library's structs of integers and pointers.
unsafe fn blank<T>() -> T {
    // SAFETY: the caller's promise.
    unsafe { std::mem::zeroed() }
}
