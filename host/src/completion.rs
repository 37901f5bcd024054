//! Carries a call's report from the thread that finished it to the caller.

use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use crate::{Error, Report};

#[derive(Debug, Default)]
struct Progress {
    is_done: bool,
    report: Option<Report>,
    waker: Option<Waker>,
    /// Waking a condition variable is a system call even if nobody waits.
    has_sleeper: bool,
    /// The buffers of a caller that lost interest.
    orphans: Option<Box<dyn Any + Send>>,
}

#[derive(Debug, Default)]
pub(crate) struct Completion {
    state: Mutex<Progress>,
    done: Condvar,
}

impl Completion {
    pub fn is_done(&self) -> bool {
        lock(&self.state).is_done
    }

    /// Whether it is done, after waiting at most `timeout`.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        let mut state = lock(&self.state);
        state.has_sleeper |= !timeout.is_zero();
        let waited = self.done.wait_timeout_while(state, timeout, |state| !state.is_done);
        waited.unwrap_or_else(PoisonError::into_inner).0.is_done
    }

    pub fn peek(&self) -> Option<Report> {
        lock(&self.state).report.clone()
    }

    /// Waits for the report. It is given once.
    pub fn take(&self) -> Report {
        while !self.wait_for(Duration::from_secs(3600)) {}
        lock(&self.state).report.take().expect("the report was taken before")
    }

    /// Whether it is done. If not, `waker` is woken when it is.
    pub fn watch(&self, waker: &Waker) -> bool {
        let mut state = lock(&self.state);
        if !state.is_done {
            state.waker = Some(waker.clone());
        }
        state.is_done
    }

    /// Keeps `buffers` for as long as the call may touch them.
    pub fn keep(&self, buffers: Box<dyn Any + Send>) {
        lock(&self.state).orphans = Some(buffers);
    }
}

/// The duty to complete a call. However it is dropped, the caller hears.
#[derive(Debug)]
pub(crate) struct Ticket {
    completion: Arc<Completion>,
    blocks: usize,
    /// The lane's count of unfinished calls, which includes this one.
    load: Arc<AtomicUsize>,
    report: Option<Report>,
}

impl Ticket {
    pub fn new(completion: Arc<Completion>, blocks: usize, load: Arc<AtomicUsize>) -> Self {
        Self { completion, blocks, load, report: None }
    }

    pub fn is_for(&self, completion: &Arc<Completion>) -> bool {
        Arc::ptr_eq(&self.completion, completion)
    }

    /// The call must have let go of its buffers.
    pub fn complete(mut self, report: Report) {
        self.report = Some(report);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.load.fetch_sub(1, Ordering::Relaxed);
        let report = self.report.take();
        let mut state = lock(&self.completion.state);
        state.report = report.or_else(|| Some(Report::failed(self.blocks, Error::Internal)));
        state.is_done = true;
        let (waker, has_sleeper) = (state.waker.take(), state.has_sleeper);
        drop(state);
        if has_sleeper {
            self.completion.done.notify_all();
        }
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// No lock here guards anything that a panic could leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
