//! The shim's real engine, on simulated streams and simulated time.

use std::time::Duration;

use kvdock::Error;
use kvdock::engine::{Call, CallId, Engine};

use crate::plan::token;
use crate::wire::HostEnd;
use crate::world::Context;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(300);

#[derive(Debug)]
pub struct Host {
    pub tenant: usize,
    pub credential: u8,
    pub engine: Engine<HostEnd, Vec<u8>>,
}

impl Host {
    pub fn new(tenant: usize, credential: u8) -> Self {
        Self { tenant, credential, engine: Engine::new(token(tenant, credential), CONNECT_TIMEOUT) }
    }

    /// Does what the shim's driver does each time that it wakes.
    pub fn turn(
        &mut self,
        context: &mut Context,
        mut dial: impl FnMut(&mut Context) -> Option<HostEnd>,
        mut finish: impl FnMut(CallId, Call<Vec<u8>>),
    ) {
        let engine = &mut self.engine;
        let streams =
            engine.streams().map(|(shard, end, writes)| (shard, end.is_readable(), writes));
        let ready: Vec<_> = streams.filter(|&(_, reads, writes)| reads || writes).collect();
        for (shard, reads, writes) in ready {
            if reads {
                engine.handle_readable(shard);
            }
            if writes {
                engine.handle_writable(shard);
            }
        }
        engine.handle_time(Duration::from_millis(context.now));
        engine.flush();
        while let Some(shard) = engine.poll_dial() {
            let mut nonce = [0; 32];
            context.rng.fill(&mut nonce);
            let end = dial(context).ok_or_else(|| Error::Unreachable("refused".into()));
            engine.handle_dialed(shard, end.map(|end| (end, nonce)));
        }
        while let Some((id, call)) = engine.poll_finished() {
            finish(id, call);
        }
    }
}
