//! A shard's thread: the loop that drives its core, its connections and its storage I/O.
//!
//! Other threads reach it through its inbox of new connections and its [`Jobs`], and in no other way.

pub(crate) mod storage_io;
mod worker;

pub(crate) use self::worker::{Job, Jobs, Worker, WorkerReport};
