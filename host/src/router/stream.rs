//! What the router needs of a connection, and the one reader of its frames.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};

use kvdock_proto::{HEADER_LEN, Header, Item, Link, MAX_BODY, Message};

use super::call::{Call, Piece};
use crate::Error;

/// A byte stream that says `WouldBlock` and never waits. It keeps no hold on the memory.
///
/// On TCP a payload follows its frame. On any other link the node copies it, and the stream must
/// then have the methods that have defaults.
pub trait Stream {
    /// Zero bytes is the end of the stream.
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize>;
    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize>;

    fn link(&self) -> Link {
        Link::Tcp
    }

    /// Whether it can take another request before one is answered.
    fn has_room(&self) -> bool {
        true
    }

    /// Appends the frames that tell the node where the blocks of a put or a get lie.
    fn map<P: Piece>(
        &mut self,
        _call: &mut Call<P>,
        _blocks: &VecDeque<usize>,
        _out: &mut Vec<u8>,
    ) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    /// Ends the oldest mapping, whose reply has `items`. Tells of each whether it is intact.
    fn unmap<P: Piece>(
        &mut self,
        _call: &mut Call<P>,
        _blocks: &VecDeque<usize>,
        items: &[Item],
    ) -> Vec<bool> {
        vec![false; items.len()]
    }

    /// The node has said that this link does not work.
    fn handle_link_failure(&self, _why: &str) {}
}

#[derive(Debug)]
pub(crate) struct FrameReader {
    bytes: Box<[u8]>,
    filled: usize,
}

impl FrameReader {
    pub fn new() -> Self {
        Self { bytes: vec![0; HEADER_LEN + MAX_BODY].into(), filled: 0 }
    }

    /// The next frame, once all of it has come. What follows it stays in the stream. A frame whose
    /// length is `expected` takes one read and not two.
    pub fn read(
        &mut self,
        stream: &mut impl Stream,
        expected: Option<usize>,
    ) -> Result<Option<&[u8]>, Error> {
        loop {
            let wanted = Header::bytes_wanted(&self.bytes[..self.filled]);
            let wanted = wanted.map_err(Error::from_frame)?;
            if self.filled >= wanted {
                return Ok(Some(&self.bytes[..std::mem::take(&mut self.filled)]));
            }
            let end = expected.filter(|_| self.filled < HEADER_LEN).unwrap_or(wanted);
            match received(stream.read(&mut [IoSliceMut::new(&mut self.bytes[self.filled..end])]))?
            {
                0 => return Ok(None),
                count => self.filled += count,
            }
        }
    }
}

/// How many bytes a write has taken: none if the stream is not ready.
pub(crate) fn written(result: io::Result<usize>) -> Result<usize, Error> {
    result.or_else(|error| match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(0),
        _ if kvdock_links::tls::is_failure(&error) => Err(Error::Tls(error.to_string())),
        _ => Err(Error::Lost(error.to_string())),
    })
}

/// The same for a read, where the end of the stream is an error.
pub(super) fn received(result: io::Result<usize>) -> Result<usize, Error> {
    match result {
        Ok(0) => Err(Error::Lost("the node closed it".into())),
        other => written(other),
    }
}

pub fn unexpected(message: Message<'_>) -> Error {
    match message {
        Message::Refusal(refusal) => refusal.into(),
        _ => Error::Protocol("a node does not send this message now".into()),
    }
}
