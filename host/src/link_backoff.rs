//! The links that have failed lately. Trying one costs a wait or a call, so it is left alone for a time.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use kvdock_proto::Endpoint;

use crate::completion::lock;

const BACKOFF: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(crate) struct LinkBackoff(Mutex<Vec<(Endpoint, Instant, String)>>);

impl LinkBackoff {
    pub fn add(&self, offer: &Endpoint, why: &str) {
        if self.reason(offer).is_none() {
            let reason = format!("{}: {why}", offer.link.name());
            lock(&self.0).push((offer.clone(), Instant::now(), reason));
        }
    }

    pub fn reason(&self, offer: &Endpoint) -> Option<String> {
        let mut failures = lock(&self.0);
        failures.retain(|(_, since, _)| since.elapsed() < BACKOFF);
        failures.iter().find(|(failed, ..)| failed == offer).map(|(.., why)| why.clone())
    }
}
