//! Requests to a node's control plane. Not part of the stable interface.

use std::io::{ErrorKind, IoSlice};
use std::time::{Duration, Instant};

use kvdock_proto::handshake::HostHandshake;
use kvdock_proto::{CONTROL_SHARD, Limits, Message, Token};

use crate::dial::{connect, nonce, receive, unexpected};
use crate::engine::Stream;
use crate::socket::Socket;
use crate::{Error, Options};

/// Gives an answer of at most `most` bytes, within the options' timeout.
pub fn ask(
    options: &Options,
    address: &str,
    request: &[u8],
    most: usize,
) -> Result<Vec<u8>, Error> {
    let mut control = Control::open(options, options.token.clone(), address, options.timeout)?;
    let (mut out, mut answer) = (Vec::new(), Vec::new());
    Message::encode_text(request, &mut out);
    control.send(&out)?;
    while answer.len() <= most {
        match Message::decode(&control.receive()?, &mut Vec::new()).map_err(Error::from_frame)? {
            Message::Text([]) => return Ok(answer),
            Message::Text(piece) => answer.extend_from_slice(piece),
            other => return Err(unexpected(other)),
        }
    }
    Err(Error::Protocol("it is too long".into()))
}

/// A control connection, which takes one request.
pub(crate) struct Control {
    socket: Socket,
    started: Instant,
    timeout: Duration,
}

impl Control {
    pub fn open(
        options: &Options,
        token: Token,
        address: &str,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let (started, mut out) = (Instant::now(), Vec::new());
        let socket = connect(options, address, options.connect_timeout.min(timeout))?;
        let mut control = Self { socket, started, timeout };
        let mut handshake =
            HostHandshake::start(token, CONTROL_SHARD, Limits::WIDEST, None, nonce()?, &mut out);
        while !out.is_empty() {
            control.send(&std::mem::take(&mut out))?;
            handshake.handle_frame(&control.receive()?, &mut out).map_err(Error::from_handshake)?;
        }
        Ok(control)
    }

    pub fn send(&mut self, mut frames: &[u8]) -> Result<(), Error> {
        while !frames.is_empty() {
            match self.socket.write(&[IoSlice::new(frames)]) {
                Ok(sent) => frames = &frames[sent..],
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    return Err(Error::Lost(error.to_string()));
                }
                Err(_) if self.started.elapsed() > self.timeout => return Err(Error::TimedOut),
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        Ok(())
    }

    pub fn receive(&mut self) -> Result<Vec<u8>, Error> {
        let frame = receive(&mut self.socket, self.timeout.saturating_sub(self.started.elapsed()));
        frame.map_err(|error| if matches!(error, Error::Link(_)) { Error::TimedOut } else { error })
    }
}
