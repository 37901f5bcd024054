//! The kvdock node: shards of the core, each on its own thread, behind real memory and sockets.

mod arena;
pub mod config;
mod daemon;
mod data_dir;
mod doorbell;
mod machine;
mod node;
mod tcp;
mod throttle;

pub use daemon::run;
pub use node::Node;
