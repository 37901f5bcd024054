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
mod stream;
mod wire;

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::rc::Rc;

use kvdock_doca_sys as sys;

use self::channel::Limits;
use self::device::Representor;
use self::dma::Dma;
use self::engine::Engine;
pub use self::host::dial;
pub use self::node::Port;

/// PCI addresses, such as `0000:03:00.0` or `03:00.0`.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The DPU's own device.
    pub device: String,
    /// The host's function, as that device represents it.
    pub representor: String,
}

/// Checks that a [`Port`] has what it needs, and gives the device's limits in one line.
pub fn probe(settings: &Settings) -> io::Result<String> {
    let representor = Representor::open(settings)?;
    let device = representor.device();
    let Limits { message, sends, clients, .. } = Limits::of(device)?;
    let dma = Dma::new(&Rc::new(Engine::new()?), device)?;
    let clients = if clients == 0 { "any number of".into() } else { clients.to_string() };
    Ok(format!(
        "device {}, representor {}: Comch messages of {message} bytes, {sends} send tasks and \
         {clients} clients a shard; DMA tasks of {} bytes, {} at once",
        device.address, representor.address, dma.longest, dma.pool,
    ))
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
