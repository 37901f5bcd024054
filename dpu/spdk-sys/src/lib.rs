//! Bindings to the installed SPDK, and one face for the calls that differ between its releases.

#![cfg(feature = "spdk")]
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};

pub use bindings::*;

#[allow(warnings, clippy::all, clippy::pedantic, clippy::restriction)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

/// Whether the NVMe bdev has the option `enable_flush`.
pub const NVME_CAN_FLUSH: bool = SPDK_VERSION_MAJOR * 100 + SPDK_VERSION_MINOR >= 2509;

/// Sends NVMe's own Flush command.
///
/// # Safety
/// As for `spdk_bdev_flush`.
pub unsafe fn nvme_flush(
    descriptor: *mut spdk_bdev_desc,
    channel: *mut spdk_io_channel,
    done: spdk_bdev_io_completion_cb,
    argument: *mut c_void,
) -> c_int {
    // Its opcode is zero, and the bdev fills in the namespace.
    let command = [0_u64; 8];
    // SAFETY: the caller's promise. A command has 64 bytes, which the call copies.
    unsafe {
        let (command, no_data) = (command.as_ptr().cast(), std::ptr::null_mut());
        spdk_bdev_nvme_io_passthru(descriptor, channel, command, no_data, 0, done, argument)
    }
}

/// The default options. `None` if this release cannot do without huge pages, and would have to.
#[allow(clippy::field_reassign_with_default)] // Only some releases have the fields.
pub fn env_options(has_huge_pages: bool) -> Option<spdk_env_opts> {
    let mut options = spdk_env_opts::default();
    #[cfg(has_opts_size)]
    (options.opts_size = size_of::<spdk_env_opts>());
    // SAFETY: it only fills the struct in.
    unsafe { spdk_env_opts_init(&raw mut options) };
    #[cfg(has_no_huge)]
    (options.no_huge = !has_huge_pages);
    (has_huge_pages || cfg!(has_no_huge)).then_some(options)
}

/// Starts the subsystems from a JSON config, which is in `file` and is also given as `json`.
/// `wait` starts a step with a callback and its argument, and polls until that has a result.
///
/// # Safety
/// This is SPDK's app thread, and the subsystems have not been started.
pub unsafe fn start_subsystems(
    file: &CStr,
    json: &mut [u8],
    socket: &CStr,
    wait: impl Fn(&mut dyn FnMut(spdk_subsystem_init_fn, *mut c_void)) -> Result<(), c_int>,
) -> Result<(), c_int> {
    #[cfg(has_load_config)]
    {
        let _ = (file, socket);
        let (bytes, length) = (json.as_mut_ptr().cast(), json.len().cast_signed());
        // SAFETY: the caller's promise, and the text outlives the wait.
        let mut load = |done, argument| unsafe {
            spdk_subsystem_load_config(bytes, length, done, argument, true)
        };
        wait(&mut load)?;
        // SAFETY: the caller's promise.
        wait(&mut |done, argument| unsafe { spdk_subsystem_init(done, argument) })?;
        // SAFETY: it only sets a variable. The second load runs the calls that need subsystems.
        unsafe { spdk_rpc_set_state(SPDK_RPC_RUNTIME) };
        wait(&mut load)
    }
    #[cfg(not(has_load_config))]
    {
        let _ = json;
        let (file, socket) = (file.as_ptr(), socket.as_ptr());
        // SAFETY: the caller's promise, and both names outlive the wait.
        wait(&mut |done, argument| unsafe {
            spdk_subsystem_init_from_json_config(file, socket, done, argument, true)
        })
    }
}
