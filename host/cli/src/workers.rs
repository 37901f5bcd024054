//! Runs the same job on several threads.

use std::thread;

use anyhow::Context;
use clap::builder::RangedI64ValueParser;

/// Parses a number of threads.
pub fn count() -> RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(1..=256)
}

/// Gives each thread's result, or the first error once all have ended.
pub fn run<T: Send>(
    threads: u16,
    job: impl Fn(u16) -> anyhow::Result<T> + Sync,
) -> anyhow::Result<Vec<T>> {
    thread::scope(|scope| {
        let job = &job;
        let spawn = |number| thread::Builder::new().spawn_scoped(scope, move || job(number));
        let threads: Result<Vec<_>, _> = (0..threads).map(spawn).collect();
        let threads = threads.context("cannot start a thread; ask for fewer")?;
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}
