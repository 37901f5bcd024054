//! The host's handshake, over any stream: for a session on any link, and for a control connection.

use std::io::IoSlice;

use kvdock_proto::handshake::HostHandshake;
use kvdock_proto::{Endpoint, Limits, Link, Message, Resume, Token, Welcome};

use super::stream::{FrameReader, Stream, unexpected, written};
use crate::Error;

/// How far a handshake has got.
#[derive(Debug)]
pub enum Step {
    /// Call again once the stream is readable, or writable if it `wants_write`.
    Waiting {
        wants_write: bool,
    },
    /// The details of the node's end of the link that was asked for. The rest comes on that link.
    Attached(Vec<u8>),
    Welcomed(Welcome),
}

#[derive(Debug)]
pub struct Handshake {
    proofs: HostHandshake,
    frames: FrameReader,
    outgoing: Vec<u8>,
    is_challenged: bool,
    /// A link that was asked for, until the node has answered for it.
    attaching: Option<Link>,
}

impl Handshake {
    /// `nonce` must be random. `attach` is the host's end of a link to move to.
    pub fn new(
        token: Token,
        shard: u16,
        resume: Option<Resume>,
        nonce: [u8; 32],
        attach: Option<Endpoint>,
    ) -> Self {
        let (mut outgoing, attaching) = (Vec::new(), attach.as_ref().map(|attach| attach.link));
        attach.into_iter().for_each(|attach| Message::Attach(attach).encode(&mut outgoing));
        let attach_len = outgoing.len();
        let mut proofs =
            HostHandshake::start(token, shard, Limits::WIDEST, resume, nonce, &mut outgoing);
        proofs.cover(&outgoing[..attach_len]);
        Self { proofs, frames: FrameReader::new(), outgoing, is_challenged: false, attaching }
    }

    pub fn advance(&mut self, stream: &mut impl Stream) -> Result<Step, Error> {
        loop {
            let mut sent = Ok(0);
            if !self.outgoing.is_empty() {
                sent = written(stream.write(&[IoSlice::new(&self.outgoing)]));
                self.outgoing.drain(..*sent.as_ref().unwrap_or(&0));
            }
            // After a failed write too, since the node may have said why it closed.
            let Some(frame) = self.frames.read(stream, None)? else {
                return sent.map(|_| Step::Waiting { wants_write: !self.outgoing.is_empty() });
            };
            if let Some(link) = self.attaching.take_if(|_| self.is_challenged) {
                return match Message::decode(frame, &mut Vec::new()).map_err(Error::from_frame)? {
                    Message::Attach(own) if own.link == link => Ok(Step::Attached(own.details)),
                    other => Err(unexpected(other)),
                };
            }
            match self.proofs.handle_frame(frame, &mut self.outgoing) {
                Ok(Some(welcome)) => return Ok(Step::Welcomed(welcome)),
                Ok(None) => self.is_challenged = true,
                Err(error) => return Err(Error::from_handshake(error)),
            }
        }
    }
}
