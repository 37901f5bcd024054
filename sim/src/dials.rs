//! A host's connections that are still in their handshake, as the shim's dialer has them.

use kvdock::router::{Dial, Handshake, Router, Step, Stream};
use kvdock::{Error, Token};

#[derive(Debug)]
pub struct Dials<S> {
    token: Token,
    timeout_ms: u64,
    /// Each with the time at which it is given up.
    pending: Vec<(Dial, S, Handshake, u64)>,
}

impl<S: Stream> Dials<S> {
    pub fn new(token: Token, timeout_ms: u64) -> Self {
        Self { token, timeout_ms, pending: Vec::new() }
    }

    /// Starts what the router asks for. `connect` gives a stream and a nonce, unless it is refused.
    pub fn turn(
        &mut self,
        router: &mut Router<S, Vec<u8>>,
        now: u64,
        mut connect: impl FnMut(&Dial) -> Option<(S, [u8; 32])>,
    ) {
        while let Some(dial) = router.poll_dial() {
            let Some((stream, nonce)) = connect(&dial) else {
                router.handle_dialed(&dial, Err(Error::Unreachable("refused".into())));
                continue;
            };
            let handshake =
                Handshake::new(self.token.clone(), dial.shard, dial.resume, nonce, None);
            self.pending.push((dial, stream, handshake, now + self.timeout_ms));
        }
        self.pending.retain(|&(.., deadline)| now < deadline);
        for (dial, mut stream, mut handshake, deadline) in std::mem::take(&mut self.pending) {
            match handshake.advance(&mut stream) {
                Ok(Step::Welcomed(welcome)) => router.handle_dialed(&dial, Ok((stream, welcome))),
                Ok(_) => self.pending.push((dial, stream, handshake, deadline)),
                Err(error) => router.handle_dialed(&dial, Err(error)),
            }
        }
    }
}

/// Reads and writes each of the router's streams that is ready.
pub fn move_bytes<S: Stream>(router: &mut Router<S, Vec<u8>>, is_readable: impl Fn(&S) -> bool) {
    let streams = router.streams().map(|(id, stream, writes)| (id, is_readable(stream), writes));
    for (id, reads, writes) in streams.collect::<Vec<_>>() {
        if reads {
            router.handle_readable(id);
        }
        if writes {
            router.handle_writable(id);
        }
    }
}
