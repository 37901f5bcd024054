//! A byte stream over messages.
//!
//! Comch cannot refuse a message, so a side may have only [`WINDOW`] messages with bytes that the
//! other has not paid a credit back for. Each message starts with its number, modulo 256, and the
//! credits that it pays back. The number is there because later sends may outlive a failed one.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

use crate::invalid;

const HEADER: usize = 2;
const WINDOW: u8 = 64;
/// A peer that has stopped receiving holds no more of the shared send tasks than this.
const MOST_SENDING: usize = 16;

#[derive(Debug)]
pub(super) struct Stream {
    message: usize,
    inbox: VecDeque<Vec<u8>>,
    /// How much of the first message has been read.
    at: usize,
    credits: u8,
    owed: u8,
    next_in: u8,
    next_out: u8,
    sending: usize,
    failure: Option<(ErrorKind, String)>,
}

impl Stream {
    /// `message` is the agreed size.
    pub fn new(message: u32) -> Self {
        Self {
            message: message as usize,
            inbox: VecDeque::new(),
            at: HEADER,
            credits: WINDOW,
            owed: 0,
            next_in: 0,
            next_out: 0,
            sending: 0,
            failure: None,
        }
    }

    /// What has arrived can still be read. False if it had failed before.
    pub fn fail(&mut self, error: &io::Error) -> bool {
        let is_first = self.failure.is_none();
        self.failure.get_or_insert_with(|| (error.kind(), error.to_string()));
        is_first
    }

    pub fn check(&self) -> io::Result<()> {
        self.failure.clone().map_or(Ok(()), |(kind, cause)| Err(io::Error::new(kind, cause)))
    }

    pub fn can_read(&self) -> bool {
        !self.inbox.is_empty()
    }

    pub fn can_write(&self) -> bool {
        self.credits > 0 && self.sending < MOST_SENDING
    }

    pub fn is_sending(&self) -> bool {
        self.sending > 0
    }

    /// Whether credits are worth a message of their own.
    pub fn is_in_debt(&self) -> bool {
        self.owed >= WINDOW / 2 && self.failure.is_none()
    }

    pub fn receive(&mut self, message: Vec<u8>) {
        if self.failure.is_none()
            && let Err(error) = self.take_in(message)
        {
            self.fail(&error);
        }
    }

    pub fn sent(&mut self, result: io::Result<()>) {
        self.sending = self.sending.saturating_sub(1);
        if let Err(error) = result {
            self.fail(&error);
        }
    }

    pub fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut count = 0;
        while let Some(message) = self.inbox.front().filter(|_| count < into.len()) {
            let length = (message.len() - self.at).min(into.len() - count);
            into[count..][..length].copy_from_slice(&message[self.at..][..length]);
            (count, self.at) = (count + length, self.at + length);
            if self.at == message.len() {
                self.inbox.pop_front();
                (self.at, self.owed) = (HEADER, self.owed + 1);
            }
        }
        self.unless_none(count)
    }

    /// `send` gives false if it has no room.
    pub fn write(&mut self, from: &[u8], mut send: impl Sender) -> io::Result<usize> {
        let mut count = 0;
        for piece in from.chunks(self.message - HEADER) {
            if !self.can_write() || !self.post(piece, &mut send) {
                break;
            }
            (count, self.credits) = (count + piece.len(), self.credits - 1);
        }
        self.unless_none(count)
    }

    pub fn pay(&mut self, mut send: impl Sender) {
        if self.is_in_debt() && self.sending < MOST_SENDING {
            self.post(&[], &mut send);
        }
    }

    fn post(&mut self, bytes: &[u8], send: &mut impl Sender) -> bool {
        if self.failure.is_some() {
            return false;
        }
        let result = send([&[self.next_out, self.owed], bytes].concat());
        let is_sent = result.inspect_err(|error| _ = self.fail(error)).unwrap_or(false);
        if is_sent {
            (self.next_out, self.owed) = (self.next_out.wrapping_add(1), 0);
            self.sending += 1;
        }
        is_sent
    }

    fn take_in(&mut self, message: Vec<u8>) -> io::Result<()> {
        let (number, paid, has_bytes) = match message[..] {
            [number, paid, ref bytes @ ..] if message.len() <= self.message => {
                (number, paid, !bytes.is_empty())
            }
            _ => return Err(invalid("a Comch message has a wrong size")),
        };
        if number != self.next_in {
            return Err(invalid("a Comch message is missing"));
        }
        let is_full = self.inbox.len() >= usize::from(WINDOW - self.owed);
        if paid > WINDOW - self.credits || if has_bytes { is_full } else { paid == 0 } {
            return Err(invalid("the other side does not keep to its Comch credits"));
        }
        (self.next_in, self.credits) = (number.wrapping_add(1), self.credits + paid);
        self.inbox.extend(has_bytes.then_some(message));
        Ok(())
    }

    fn unless_none(&self, count: usize) -> io::Result<usize> {
        if count > 0 { Ok(count) } else { self.check().and(Err(ErrorKind::WouldBlock.into())) }
    }
}

pub(super) trait Sender: FnMut(Vec<u8>) -> io::Result<bool> {}

impl<T: FnMut(Vec<u8>) -> io::Result<bool>> Sender for T {}
