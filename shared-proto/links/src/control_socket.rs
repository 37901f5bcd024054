//! The socket that a link was set up on.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use kvdock_proto::{HEADER_LEN, MAX_BODY, REGION_SLOTS};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, Shutdown, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::{invalid, lock};

/// No frame starts with this.
const BELL: u8 = 0;
/// One for each region, and the rings.
const MOST_FILES: usize = REGION_SLOTS as usize + 1;

#[derive(Debug, Default)]
struct Heard {
    files: VecDeque<OwnedFd>,
    last_words: Vec<u8>,
    has_ended: bool,
    has_failed: bool,
}

/// It carries wake-ups, descriptors, and at last the node's reason for closing.
#[derive(Debug)]
pub struct ControlSocket {
    socket: OwnedFd,
    heard: Mutex<Heard>,
}

impl ControlSocket {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, heard: Mutex::default() }
    }

    /// Takes in some of what has arrived. False if there was nothing.
    pub fn listen(&self) -> bool {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut bytes, mut control) = ([0; 512], RecvAncillaryBuffer::new(&mut space));
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags);
        let mut heard = lock(&self.heard);
        match received.map(|message| message.bytes) {
            Ok(0) | Err(Errno::CONNRESET) => heard.has_ended = true,
            Ok(count) => {
                let is_first = heard.last_words.is_empty();
                let words = bytes[..count].iter().skip_while(|&&byte| is_first && byte == BELL);
                heard.last_words.extend(words);
                for message in control.drain() {
                    if let RecvAncillaryMessage::ScmRights(files) = message {
                        heard.files.extend(files);
                    }
                }
                heard.has_failed |= heard.files.len() > MOST_FILES
                    || heard.last_words.len() > HEADER_LEN + MAX_BODY;
                return !heard.has_failed;
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => heard.has_failed = true,
        }
        false
    }

    /// Whether the link is over, by what has been taken in.
    pub fn is_cut(&self) -> bool {
        let heard = lock(&self.heard);
        heard.has_ended || heard.has_failed
    }

    /// Whether the other side has closed or exited. A peer that is merely silent has not.
    pub fn has_peer_left(&self) -> bool {
        while self.listen() {}
        let heard = lock(&self.heard);
        heard.has_ended && !heard.has_failed
    }

    /// Takes some of what the other side said before it closed.
    pub fn read_last_words(&self, into: &mut [u8]) -> usize {
        let words = &mut lock(&self.heard).last_words;
        let count = words.len().min(into.len());
        into[..count].copy_from_slice(words.drain(..count).as_slice());
        count
    }

    /// Sends a frame without waiting. False unless all of it went.
    pub fn say(&self, frame: &[u8]) -> bool {
        self.send(frame, &mut SendAncillaryBuffer::default()) == Ok(frame.len())
    }

    /// Tells the other side that the link is over, and goes on listening.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(self, Shutdown::Write);
    }

    pub(crate) fn ring(&self) {
        // It fails only if it is full, and so readable anyway, or if the link is over.
        self.say(&[BELL]);
    }

    pub(crate) fn send_file(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        let (mut space, files) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        // Not `WouldBlock`, since the caller cannot come back for it.
        self.send(&[BELL], &mut control).map(drop).map_err(io::Error::other)
    }

    pub(crate) fn has_file(&self) -> bool {
        !lock(&self.heard).files.is_empty()
    }

    /// The next descriptor, if it has been sent.
    pub(crate) fn take_file(&self) -> io::Result<Option<OwnedFd>> {
        for _ in 0..MOST_FILES {
            if let Some(file) = lock(&self.heard).files.pop_front() {
                return Ok(Some(file));
            }
            if !self.listen() {
                return Ok(None);
            }
        }
        Err(invalid("the host floods its socket"))
    }

    fn send(
        &self,
        bytes: &[u8],
        control: &mut SendAncillaryBuffer<'_, '_, '_>,
    ) -> rustix::io::Result<usize> {
        sendmsg(self, &[IoSlice::new(bytes)], control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
