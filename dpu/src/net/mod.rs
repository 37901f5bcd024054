//! How hosts reach a node: its listeners, the handshake, and each shard's connections.
//!
//! It moves bytes between links and a shard's arena. What they mean is for the core to decide.
//! [`connections`] has the one loop that serves them, and [`transport`] the seam below that loop.

pub(crate) mod acceptor;
pub(crate) mod auth;
pub(crate) mod connections;
mod direct;
mod graceful_close;
pub(crate) mod hardware;
pub(crate) mod inbox;
pub(crate) mod latency;
pub(crate) mod listener;
pub(crate) mod peer;
mod run_queue;
mod socket;
mod transport;
mod turns;
