//! The epoll driver, for where io_uring is refused or too old.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use kvdock_core::LinkId;
use kvdock_core::stream::Flow;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

use super::driver::{Bells, Completion, SocketDriver};
use super::transfer::Transfer;

const EVENTS_PER_WAIT: usize = 256;
const DOORBELL: u64 = u64::MAX;
const OTHER_LINKS: u64 = u64::MAX - 1;

/// A transfer that has been started and has moved nothing yet.
#[derive(Clone, Copy)]
struct Attempt {
    link: LinkId,
    socket: RawFd,
    flow: Flow,
    header: *mut libc::msghdr,
}

pub(super) struct Epoll {
    epoll: OwnedFd,
    bells: Bells,
    events: Vec<Event>,
    /// Worth trying now. Each gets one system call a round, so that no link starves another.
    runnable: Vec<Attempt>,
    /// Waiting for their socket to change, by link and flow.
    blocked: Vec<[Option<Attempt>; 2]>,
    cancelled: Vec<LinkId>,
}

impl Epoll {
    pub fn new(bells: Bells, max_links: usize) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &bells.doorbell, EventData::new_u64(DOORBELL), EventFlags::IN)?;
        epoll::add(&epoll, &bells.other_links, EventData::new_u64(OTHER_LINKS), EventFlags::IN)?;
        let (events, runnable) =
            (Vec::with_capacity(EVENTS_PER_WAIT), Vec::with_capacity(2 * max_links));
        let (blocked, cancelled) = (vec![[None; 2]; max_links], Vec::new());
        Ok(Self { epoll, bells, events, runnable, blocked, cancelled })
    }
}

impl SocketDriver for Epoll {
    fn add(&mut self, link: LinkId, socket: BorrowedFd<'_>) -> io::Result<()> {
        let edges = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(link.0 as u64), edges)?)
    }

    unsafe fn start(&mut self, link: LinkId, transfer: &mut Transfer) -> io::Result<()> {
        let (socket, flow) = (transfer.socket, transfer.flow);
        self.runnable.push(Attempt { link, socket, flow, header: transfer.header() });
        Ok(())
    }

    fn cancel_read(&mut self, link: LinkId) -> io::Result<()> {
        let is_read = |attempt: &mut Attempt| (attempt.link, attempt.flow) == (link, Flow::In);
        let runnable = self.runnable.extract_if(.., is_read).next();
        let attempt = runnable.or(self.blocked[link.0][Flow::In as usize].take());
        self.cancelled.extend(attempt.map(|attempt| attempt.link));
        Ok(())
    }

    fn wait(&mut self, timeout: Duration, completions: &mut Vec<Completion>) -> io::Result<bool> {
        let interrupted =
            |link| Completion { link, flow: Flow::In, result: Err(ErrorKind::Interrupted.into()) };
        completions.extend(self.cancelled.drain(..).map(interrupted));
        let timeout = if self.runnable.is_empty() && completions.is_empty() {
            timeout
        } else {
            Duration::ZERO
        };
        let timeout = timeout.try_into().map_err(io::Error::other)?;
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&timeout)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut has_news = false;
        for event in self.events.drain(..) {
            let link = usize::try_from(event.data.u64()).ok();
            match link.and_then(|link| self.blocked.get_mut(link)) {
                Some([read, write]) => {
                    let flags = event.flags;
                    self.runnable.extend(read.take_if(|_| flags != EventFlags::OUT));
                    self.runnable.extend(write.take_if(|_| flags != EventFlags::IN));
                }
                None if event.data.u64() == OTHER_LINKS => has_news = true,
                None => self.bells.doorbell.clear(),
            }
        }
        for attempt in self.runnable.drain(..) {
            match attempt.run() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.blocked[attempt.link.0][attempt.flow as usize] = Some(attempt);
                }
                result => {
                    completions.push(Completion { link: attempt.link, flow: attempt.flow, result })
                }
            }
        }
        Ok(has_news)
    }
}

impl Attempt {
    fn run(self) -> io::Result<usize> {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: whoever called `start` keeps the header and its memory valid until the
        // completion, and this attempt has had none.
        let moved = unsafe {
            match self.flow {
                Flow::In => libc::recvmsg(self.socket, self.header, flags),
                Flow::Out => libc::sendmsg(self.socket, self.header, flags),
            }
        };
        usize::try_from(moved).map_err(|_| io::Error::last_os_error())
    }
}
