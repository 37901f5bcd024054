//! The shim's real router, on simulated streams and simulated time.

use std::time::Duration;

use kvdock::router::{Call, CallId, Router};

use crate::dials::{Dials, move_bytes};
use crate::plan::{ADDRESS, token};
use crate::wire::HostEnd;
use crate::world::Context;

const CONNECT_TIMEOUT_MS: u64 = 300;

#[derive(Debug)]
pub struct Host {
    pub tenant: usize,
    pub credential: u8,
    pub router: Router<HostEnd, Vec<u8>>,
    dials: Dials<HostEnd>,
}

impl Host {
    pub fn new(tenant: usize, credential: u8) -> Self {
        let router = Router::new(vec![ADDRESS.into()], Duration::from_millis(CONNECT_TIMEOUT_MS));
        Self {
            tenant,
            credential,
            router,
            dials: Dials::new(token(tenant, credential), CONNECT_TIMEOUT_MS),
        }
    }

    /// Does what the shim's driver does each time that it wakes.
    pub fn turn(
        &mut self,
        context: &mut Context,
        mut dial: impl FnMut(&mut Context) -> Option<HostEnd>,
        mut finish: impl FnMut(CallId, Call<Vec<u8>>),
    ) {
        let router = &mut self.router;
        move_bytes(router, HostEnd::is_readable);
        router.handle_time(Duration::from_millis(context.now));
        self.dials.turn(router, context.now, |_| {
            let mut nonce = [0; 32];
            context.rng.fill(&mut nonce);
            Some((dial(context)?, nonce))
        });
        router.flush();
        while let Some((id, call)) = router.poll_finished() {
            finish(id, call);
        }
    }
}
