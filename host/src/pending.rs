//! A call that runs in the background.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::Report;
use crate::completion::Completion;
use crate::lane::Lanes;
use crate::lent::Lent;
use crate::router::Call;

/// A call in progress, which owns its buffers `T`. Poll it, wait for it, or await it on any
/// runtime. If it is dropped the call goes on, and the buffers are dropped once it is done.
///
/// That drop, and the waking of a task, run on a thread that moves other calls' bytes, so neither
/// may wait for a call of the same client.
pub struct Pending<T: Send + 'static> {
    completion: Arc<Completion>,
    buffers: Option<T>,
    lanes: Arc<Lanes>,
}

impl<T: Send + 'static> Pending<T> {
    pub(crate) fn start(
        lanes: Arc<Lanes>,
        call: Call<Lent>,
        buffers: T,
        attended: Duration,
    ) -> Self {
        let pending = Self { completion: Arc::default(), buffers: Some(buffers), lanes };
        pending.lanes.start(call, &pending.completion, attended);
        pending
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.completion.is_done()
    }

    /// Whether the call is done, after waiting at most `timeout` for that.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.completion.wait_for(timeout)
    }

    /// The report, once the call is done.
    pub fn report(&self) -> Option<Report> {
        self.completion.peek()
    }

    /// Whether the call is done. If not, `waker` is woken when it is, in place of any earlier one.
    pub fn watch(&self, waker: &Waker) -> bool {
        self.completion.watch(waker)
    }

    /// Waits for the report, at most until the call's deadline, and gives the buffers back.
    pub fn wait(mut self) -> (Report, T) {
        self.take()
    }

    /// Makes the call finish soon. Its unfinished blocks fail, though a store of one may still
    /// take effect.
    pub fn cancel(&self) {
        self.lanes.cancel(&self.completion);
    }

    fn take(&mut self) -> (Report, T) {
        (self.completion.take(), self.buffers.take().expect("a finished future was polled"))
    }
}

// Even reading the buffers would race with the transfer.
impl<T: Send + 'static> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}

// The buffers are never pinned.
impl<T: Send + 'static> Unpin for Pending<T> {}

impl<T: Send + 'static> Future for Pending<T> {
    type Output = (Report, T);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.watch(context.waker()) { Poll::Ready(self.take()) } else { Poll::Pending }
    }
}

impl<T: Send + 'static> Drop for Pending<T> {
    fn drop(&mut self) {
        // Those of a finished call go here and now, though its lane may still hold the completion.
        if !self.is_done()
            && let Some(buffers) = self.buffers.take()
        {
            self.completion.keep(Box::new(buffers));
        }
    }
}
