//! How hosts reach a node: its listeners, the handshake, and each shard's connections.
//!
//! It moves bytes between sockets and a shard's arena. What they mean is for the core to decide.

pub(crate) mod acceptor;
pub(crate) mod auth;
pub(crate) mod direct;
mod graceful_close;
pub(crate) mod listener;
pub(crate) mod log_limit;
pub(crate) mod peer;
pub(crate) mod tcp;
