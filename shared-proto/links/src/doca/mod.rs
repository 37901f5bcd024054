//! DOCA, for the host on the DPU's own PCIe. Comch carries the frames and DOCA DMA the payloads.
//! The control socket is the TCP connection on which the host proved its token.
//!
//! This driver has run only against the test double in `kvdock-doca-sys`, and not on a card.

mod channel;
mod copies;
mod device;
mod dma;
mod engine;
mod host;
mod hub;
mod memory;
mod node;
mod pending_connections;
mod probe;
mod stream;
mod wire;

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;

use kvdock_doca_sys as sys;

pub use self::host::dial;
pub use self::node::Port;
pub use self::probe::probe;

/// PCI addresses, such as `0000:03:00.0` or `03:00.0`.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The DPU's own device.
    pub device: String,
    /// The host's function, as that device represents it.
    pub representor: String,
}

/// `doing` follows "cannot".
fn check(status: sys::doca_error_t, doing: &str) -> io::Result<()> {
    if status == sys::DOCA_SUCCESS {
        return Ok(());
    }
    // SAFETY: it gives a static string for any value.
    let cause = unsafe { CStr::from_ptr(sys::doca_error_get_descr(status)) };
    Err(io::Error::other(format!("DOCA cannot {doing}: {}", cause.to_string_lossy())))
}

/// Makes a call that has one result.
///
/// # Safety
/// If `call` succeeds, it has written to its argument.
unsafe fn ask<T>(doing: &str, call: impl FnOnce(*mut T) -> sys::doca_error_t) -> io::Result<T> {
    let mut result = MaybeUninit::uninit();
    check(call(result.as_mut_ptr()), doing)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { result.assume_init() })
}

/// Like [`check`], but false if a pool or queue is full for now.
fn check_room(status: sys::doca_error_t, doing: &str) -> io::Result<bool> {
    let is_full = status == sys::DOCA_ERROR_AGAIN || status == sys::DOCA_ERROR_NO_MEMORY;
    if is_full { Ok(false) } else { check(status, doing).map(|()| true) }
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}
