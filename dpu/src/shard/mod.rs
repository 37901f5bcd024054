//! A shard's thread, and what only that thread touches: its arena, its clocks and its storage I/O.
//!
//! Other threads reach it through its [`Inbox`] and its [`Jobs`], and in no other way.

pub(crate) mod latency;
pub(crate) mod storage_io;
mod worker;

pub(crate) use self::worker::{Inbox, Job, Jobs, Worker, WorkerReport};
pub(crate) use crate::common::{arena, doorbell};
