//! One thread's I/O between its arena and the devices, over any driver.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use kvdock_core::flash::IoKind;
use slab::Slab;

use crate::common::arena::Arena;

/// The kernel takes up to 1,024.
const MAX_PIECES: usize = 512;
/// A driver that must be polled is polled without a pause for so long, and then at this interval.
const SPIN: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(1));

/// As much of a job as one system call takes.
#[derive(Debug)]
pub(super) struct Part {
    pub tag: usize,
    pub device: usize,
    pub kind: IoKind,
    pub offset: u64,
    pub pieces: Vec<libc::iovec>,
}

// SAFETY: the pieces are only addresses. Whoever submits them answers for their memory.
unsafe impl Send for Part {}

impl Part {
    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.iov_len).sum()
    }

    /// Takes what a system call says that it moved.
    pub fn check(&self, moved: io::Result<usize>) -> io::Result<()> {
        match moved? == self.bytes() {
            true => Ok(()),
            false => Err(io::Error::other("it is shorter than it was, or its file system is full")),
        }
    }
}

/// A part's tag, and its result.
pub(super) type Ended = (usize, io::Result<()>);

pub(super) trait FlashDriver {
    /// # Safety
    /// Until the part has ended its memory stays valid, and nothing else writes to it, nor reads
    /// it if this is a read.
    unsafe fn submit(&mut self, part: Part);

    /// Starts what has been submitted, and appends what has ended. It does not wait.
    fn poll(&mut self, ended: &mut Vec<Ended>);

    /// Whether the doorbell rings when something ends. If not, the driver must be polled.
    fn rings(&self) -> bool {
        true
    }
}

struct Job<T> {
    name: T,
    parts_left: usize,
    result: io::Result<()>,
}

/// Jobs, each named by a `T`.
pub struct Queue<T> {
    driver: Box<dyn FlashDriver>,
    jobs: Slab<Job<T>>,
    ended: Vec<Ended>,
    /// When a job last began or ended, if the driver must be polled.
    last_news: Option<Instant>,
}

impl<T> std::fmt::Debug for Queue<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Queue of {} jobs", self.jobs.len())
    }
}

impl<T> Queue<T> {
    pub(super) fn new(driver: Box<dyn FlashDriver>) -> Self {
        Self { driver, jobs: Slab::new(), ended: Vec::new(), last_news: None }
    }

    /// # Safety
    /// Until the job has ended, the queue and the arena live, and nothing else writes to the
    /// pieces, nor reads them if this is a read.
    pub(crate) unsafe fn submit(
        &mut self,
        name: T,
        (device, kind, mut offset): (usize, IoKind, u64),
        pieces: &[Range<u64>],
        arena: &Arena,
    ) {
        self.note_news();
        let parts_left = pieces.len().div_ceil(MAX_PIECES).max(1);
        let tag = self.jobs.insert(Job { name, parts_left, result: Ok(()) });
        let mut chunks = pieces.chunks(MAX_PIECES);
        for _ in 0..parts_left {
            let memory = chunks.next().unwrap_or(&[]).iter().map(|piece| arena.raw(piece.clone()));
            let pieces =
                memory.map(|m| libc::iovec { iov_base: m.cast(), iov_len: m.len() }).collect();
            let part = Part { tag, device, kind, offset, pieces };
            offset += part.bytes() as u64;
            // SAFETY: the caller's promise.
            unsafe { self.driver.submit(part) };
        }
    }

    /// Calls `end` for each job that has ended.
    pub(crate) fn poll(&mut self, mut end: impl FnMut(T, io::Result<()>)) {
        self.driver.poll(&mut self.ended);
        if !self.ended.is_empty() {
            self.note_news();
        }
        for (tag, result) in self.ended.drain(..) {
            let job = &mut self.jobs[tag];
            job.parts_left -= 1;
            if result.is_err() {
                job.result = result;
            }
            if job.parts_left == 0 {
                let Job { name, result, .. } = self.jobs.remove(tag);
                end(name, result);
            }
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// The longest that its thread may sleep. A device that hangs must not keep a core busy.
    pub(crate) fn longest_nap(&self) -> Duration {
        match self.last_news.filter(|_| !self.is_idle()) {
            Some(last) if last.elapsed() < SPIN.0 => Duration::ZERO,
            Some(_) => SPIN.1,
            None => Duration::MAX,
        }
    }

    fn note_news(&mut self) {
        self.last_news = (!self.driver.rings()).then(Instant::now);
    }
}
