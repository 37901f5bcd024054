//! SPDK bdevs as flash devices.

mod app;
mod bdev;
mod channels;
mod config;

pub use self::app::Spdk;
pub(super) use self::channels::Channels;

use kvdock_spdk_sys as sys;

/// An SPDK thread. It is run by the thread that made it, which can have one at a time.
#[derive(Debug)]
struct Thread(*mut sys::spdk_thread);

#[allow(unsafe_code)]
impl Thread {
    /// The thread library must be up.
    fn new() -> std::io::Result<Self> {
        // SAFETY: the name is copied, and no mask means any core.
        let thread = unsafe { sys::spdk_thread_create(c"kvdock".as_ptr(), std::ptr::null()) };
        if thread.is_null() {
            return Err(std::io::Error::other("SPDK cannot make a thread"));
        }
        // SAFETY: it has just been made, and no other thread knows of it.
        unsafe { sys::spdk_set_thread(thread) };
        Ok(Self(thread))
    }

    /// Runs its pollers and messages once. True if any had work.
    fn poll(&self) -> bool {
        // SAFETY: it is alive, and the pointer keeps `self` on the thread that made it.
        unsafe { sys::spdk_thread_poll(self.0, 0, 0) > 0 }
    }
}

#[allow(unsafe_code)]
impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: as in `poll`. SPDK forces an exit that takes more than a few seconds.
        unsafe {
            sys::spdk_thread_exit(self.0);
            while !sys::spdk_thread_is_exited(self.0) {
                self.poll();
            }
            sys::spdk_thread_destroy(self.0);
        }
    }
}
