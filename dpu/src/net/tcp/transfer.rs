//! One read or write, described the way that the kernel wants it.

#![allow(unsafe_code)]

use std::ops::ControlFlow;
use std::os::fd::RawFd;

use kvdock_core::stream::Flow;

const MAX_PIECES: usize = 128;

/// A socket and a list of memory. It is kept in a box, since the kernel is given its address.
#[derive(Debug)]
pub(crate) struct Transfer {
    pub socket: RawFd,
    pub flow: Flow,
    pieces: Vec<libc::iovec>,
    pub bytes: usize,
    most_bytes: usize,
    header: libc::msghdr,
}

impl Transfer {
    pub fn new(socket: RawFd, flow: Flow) -> Box<Self> {
        // SAFETY: a `msghdr` is integers and pointers, and all zeroes is the empty one.
        let header = unsafe { std::mem::zeroed() };
        let pieces = Vec::with_capacity(MAX_PIECES);
        Box::new(Self { socket, flow, pieces, bytes: 0, most_bytes: 0, header })
    }

    pub fn reset(&mut self, most_bytes: usize) {
        self.pieces.clear();
        (self.bytes, self.most_bytes) = (0, most_bytes);
    }

    /// Adds memory to the list, and breaks once the list is long enough.
    pub fn push(&mut self, memory: *mut [u8]) -> ControlFlow<()> {
        let length = memory.len().min(self.most_bytes - self.bytes);
        self.pieces.push(libc::iovec { iov_base: memory.cast(), iov_len: length });
        self.bytes += length;
        let has_room = self.pieces.len() < MAX_PIECES && self.bytes < self.most_bytes;
        if has_room { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// The list's only piece, if it has just one. Such a transfer has a cheaper system call.
    pub fn single(&self) -> Option<(*mut u8, u32)> {
        let [piece] = self.pieces[..] else { return None };
        Some((piece.iov_base.cast(), piece.iov_len.try_into().ok()?))
    }

    /// The argument for `recvmsg` or `sendmsg`. It is valid until the transfer is next changed.
    pub fn header(&mut self) -> *mut libc::msghdr {
        self.header.msg_iov = self.pieces.as_mut_ptr();
        // The field's type depends on the C library.
        self.header.msg_iovlen = self.pieces.len() as _;
        &raw mut self.header
    }
}
