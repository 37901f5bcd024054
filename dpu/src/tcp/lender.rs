//! Sends blocks without a copy: their pages pass to the socket by reference, through a pipe.
//!
//! Unlike `MSG_ZEROCOPY` this counts against no locked memory, and it spares the copy on loopback
//! too. The kernel never says when it is done with a page, so the core waits for the host's word.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use super::transfer::{MAX_BYTES, Transfer};

/// One pipe serves all of a shard's sockets, so it is empty between calls.
#[derive(Debug)]
pub(super) struct Lender {
    outlet: OwnedFd,
    inlet: OwnedFd,
    nowhere: File,
}

impl Lender {
    /// Fails where a filter refuses the system calls.
    pub fn new() -> io::Result<Self> {
        static PROBE: [u8; 1] = [0];
        let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // Through a smaller pipe it is slower than a copy.
        fcntl_setpipe_size(&inlet, MAX_BYTES).map_err(|error| {
            let advice = "raise fs.pipe-max-size or fs.pipe-user-pages-soft";
            io::Error::other(format!("its pipe cannot grow to 1 MiB ({error}); {advice}"))
        })?;
        let lender =
            Self { outlet, inlet, nowhere: File::options().write(true).open("/dev/null")? };
        let probe = libc::iovec { iov_base: PROBE.as_ptr().cast_mut().cast(), iov_len: 1 };
        // SAFETY: it is static.
        lender.discard(unsafe { lender.fill(&[probe]) }?)?;
        Ok(lender)
    }

    /// Sends what the socket, which does not block, takes now. `frame` is the length of the first
    /// piece if that must be copied. Zero stands for any failure that a plain write should look into.
    ///
    /// # Safety
    /// The pieces are valid, and all but the frame stay unchanged until the host has read them.
    pub unsafe fn send(
        &self,
        socket: BorrowedFd<'_>,
        transfer: &Transfer,
        frame: usize,
    ) -> io::Result<usize> {
        let mut pieces = transfer.pieces();
        if frame > 0 {
            // SAFETY: the caller's promise.
            let bytes = unsafe { std::slice::from_raw_parts(pieces[0].iov_base.cast(), frame) };
            match send(socket, bytes, SendFlags::MORE | SendFlags::NOSIGNAL).unwrap_or(0) {
                sent if sent < frame => return Ok(sent),
                _ => pieces = &pieces[1..],
            }
        }
        // SAFETY: the caller's promise.
        let held = unsafe { self.fill(pieces) }.unwrap_or(0);
        let sent =
            splice(&self.outlet, None, socket, None, held, SpliceFlags::NONBLOCK).unwrap_or(0);
        self.discard(held - sent)?;
        Ok(frame + sent)
    }

    /// # Safety
    /// The pieces are valid memory.
    unsafe fn fill(&self, pieces: &[libc::iovec]) -> io::Result<usize> {
        let (inlet, flags) = (self.inlet.as_raw_fd(), libc::SPLICE_F_NONBLOCK);
        // SAFETY: the caller's promise. On a pipe's write end this only reads.
        let held = unsafe { libc::vmsplice(inlet, pieces.as_ptr(), pieces.len(), flags) };
        usize::try_from(held).map_err(|_| io::Error::last_os_error())
    }

    /// What is left in the pipe would go to the next host, so a failure here ends the lender.
    fn discard(&self, mut held: usize) -> io::Result<()> {
        while held > 0 {
            match splice(&self.outlet, None, &self.nowhere, None, held, SpliceFlags::NONBLOCK) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(dropped) => held -= dropped,
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
