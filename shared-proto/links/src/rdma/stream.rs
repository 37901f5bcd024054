//! A byte stream over a queue pair's sends, and the count of what else is in flight on it.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;

use super::DevicePort;
use super::memory::{Reach, Registered};
use super::queue::{Local, Queue, Verb};
use crate::mapping::Mapping;
use crate::{End, Wants};

/// Both sides must agree on this.
const MESSAGE_LEN: u32 = 2048;
/// Buffers. A work request's id is its buffer's number, the receives first.
const RECEIVES: u32 = 64;
const SENDS: u32 = 16;
const COPY: u64 = u64::MAX;
const MOST_COPIES: u32 = 240;

#[derive(Debug)]
pub(super) struct Stream {
    /// Dropped before its buffers.
    pub queue: Queue,
    registered: Registered,
    buffers: Mapping,
    /// Each message's buffer, and the part of it that is unread.
    received: VecDeque<(u64, u32, u32)>,
    free: Vec<u64>,
    /// A node sends nothing before this, since the host's queue pair would drop it.
    may_send: bool,
    pub copies: u32,
    most_copies: u32,
    failure: Option<String>,
}

impl Stream {
    pub fn new(device_port: &DevicePort, is_host: bool) -> io::Result<Self> {
        let most_copies = if is_host {
            0
        } else {
            device_port.device.limits.queue.saturating_sub(SENDS).clamp(1, MOST_COPIES)
        };
        let (buffers, _) = Mapping::create(((RECEIVES + SENDS) * MESSAGE_LEN) as usize)?;
        // SAFETY: the stream drops the registration before the buffers.
        let registered =
            unsafe { Registered::new(&device_port.device, buffers.bytes(), Reach::Local) }?;
        let stream = Self {
            queue: Queue::new(device_port, (SENDS + most_copies, RECEIVES), is_host)?,
            registered,
            buffers,
            received: VecDeque::new(),
            free: (RECEIVES..RECEIVES + SENDS).map(u64::from).collect(),
            may_send: is_host,
            copies: 0,
            most_copies,
            failure: None,
        };
        (0..RECEIVES).try_for_each(|buffer| stream.post_receive(buffer.into()))?;
        Ok(stream)
    }

    /// Tells the node, with an empty message, that this end is connected.
    pub fn greet(&mut self) -> io::Result<()> {
        self.push_send(&[])?;
        self.post()
    }

    pub fn has_room_to_copy(&self) -> bool {
        self.copies < self.most_copies
    }

    pub fn is_sending(&self) -> bool {
        self.free.len() < SENDS as usize
    }

    /// # Safety
    /// The memory is registered, and is left alone while there are copies and a queue pair.
    pub unsafe fn push_copy(&mut self, verb: Verb, local: Local) {
        self.copies += 1;
        // SAFETY: the caller's promise.
        unsafe { self.queue.push(COPY, verb, local) }
    }

    pub fn post(&mut self) -> io::Result<()> {
        self.queue.post().inspect_err(|error| _ = self.failure.get_or_insert(error.to_string()))
    }

    /// Takes in what has completed. True if a copy has.
    pub fn reap(&mut self) -> bool {
        let before = self.copies;
        let polled = self.queue.poll(|id, result| {
            match (id, &result) {
                (COPY, _) => self.copies -= 1,
                (buffer, _) if buffer >= RECEIVES.into() => self.free.push(buffer),
                (buffer, &Ok(length)) => {
                    self.received.push_back((buffer, 0, length.min(MESSAGE_LEN)));
                    self.may_send = true;
                }
                _ => {}
            }
            self.failure = self.failure.take().or(result.err());
        });
        self.failure = self.failure.take().or(polled.err().map(|error| error.to_string()));
        self.copies < before
    }

    pub fn check(&self) -> io::Result<()> {
        let failed =
            |why| io::Error::other(format!("RDMA on {} failed: {why}", self.queue.device_port));
        self.failure.as_ref().map_or(Ok(()), |why| Err(failed(why)))
    }

    fn can_send(&self) -> bool {
        self.may_send && !self.free.is_empty()
    }

    fn push_send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let buffer = self.free.pop().ok_or(ErrorKind::WouldBlock)?;
        let (start, Local(address, key, _)) = self.buffer(buffer)?;
        let length = u32::try_from(bytes.len()).unwrap_or(u32::MAX).min(MESSAGE_LEN);
        // SAFETY: the buffer is free, has room for so much, and is not free again until it is sent.
        unsafe {
            start.copy_from_nonoverlapping(bytes.as_ptr(), length as usize);
            self.queue.push(buffer, Verb::Send, Local(address, key, length));
        }
        Ok(())
    }

    fn post_receive(&self, buffer: u64) -> io::Result<()> {
        // SAFETY: the buffer is registered, and is not read until it has completed.
        unsafe { self.queue.post_receive(buffer, self.buffer(buffer)?.1) }
    }

    fn buffer(&self, number: u64) -> io::Result<(*mut u8, Local)> {
        let offset = number * u64::from(MESSAGE_LEN);
        let found =
            self.buffers.at(offset, MESSAGE_LEN as usize).zip(self.registered.keys.locate(offset));
        let (start, (address, key, _)) = found.ok_or(ErrorKind::InvalidInput)?;
        Ok((start, Local(address, key, MESSAGE_LEN)))
    }
}

impl End for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.received.is_empty() {
            self.reap();
        }
        let mut filled = 0;
        while let Some((buffer, from, to)) = self.received.pop_front() {
            let count = (to - from).min((into.len() - filled).try_into().unwrap_or(u32::MAX));
            let start = self.buffer(buffer)?.0.wrapping_add(from as usize);
            // SAFETY: the device is done with the buffer, and both ranges are within bounds.
            unsafe { start.copy_to_nonoverlapping(into[filled..].as_mut_ptr(), count as usize) };
            filled += count as usize;
            if from + count < to {
                self.received.push_front((buffer, from + count, to));
                break;
            }
            self.post_receive(buffer)?;
        }
        if filled > 0 { Ok(filled) } else { self.check().and(Err(ErrorKind::WouldBlock.into())) }
    }

    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        if !self.can_send() {
            self.reap();
        }
        self.check()?;
        let mut sent = 0;
        for message in
            from.chunks(MESSAGE_LEN as usize).take(usize::from(self.may_send) * self.free.len())
        {
            self.push_send(message)?;
            sent += message.len();
        }
        self.post()?;
        if sent > 0 { Ok(sent) } else { Err(ErrorKind::WouldBlock.into()) }
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queue.signal())
    }

    fn acknowledge(&mut self) {
        self.queue.acknowledge();
    }

    fn arm(&mut self, wants: Wants) -> bool {
        self.failure =
            self.failure.take().or(self.queue.arm().err().map(|error| error.to_string()));
        self.reap()
            || self.failure.is_some()
            || (wants.read && !self.received.is_empty())
            || (wants.write && self.can_send())
    }
}

/// Gives an end the stream's own ways.
macro_rules! end_over_stream {
    ($end:ty) => {
        impl crate::End for $end {
            fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
                self.stream.read(into)
            }

            fn write(&mut self, from: &[u8]) -> std::io::Result<usize> {
                self.stream.write(from)
            }

            fn signal(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
                self.stream.signal()
            }

            fn acknowledge(&mut self) {
                self.stream.acknowledge();
            }

            fn arm(&mut self, wants: crate::Wants) -> bool {
                self.stream.arm(wants)
            }
        }
    };
}
pub(super) use end_over_stream;
