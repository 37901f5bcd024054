//! A connection to a node's control plane, which takes one request. It needs a Tokio runtime, and
//! is not part of the stable interface.

use kvdock_proto::{CONTROL_SHARD, Token};

use crate::router::{FrameReader, Handshake};
use crate::socket::Socket;
use crate::{Error, Options, setup};

/// Only its connecting has a time limit. The caller sets one for the rest.
#[derive(Debug)]
pub struct ControlConnection {
    socket: Socket,
    frames: FrameReader,
}

impl ControlConnection {
    /// Connects and proves `token`.
    pub async fn open(options: &Options, token: Token, address: &str) -> Result<Self, Error> {
        let timeout = options.connect_timeout.min(options.timeout * 9 / 10);
        let mut socket = setup::connect(options, address, timeout).await?;
        let handshake = Handshake::new(token, CONTROL_SHARD, None, setup::nonce()?, None);
        socket = setup::shake_hands(socket, handshake, None).await?.0;
        Ok(Self { socket, frames: FrameReader::new() })
    }

    /// Sends whole frames.
    pub async fn send(&mut self, frames: &[u8]) -> Result<(), Error> {
        setup::send(&mut self.socket, frames).await
    }

    /// The next frame.
    pub async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        setup::receive(&mut self.socket, &mut self.frames).await
    }
}
