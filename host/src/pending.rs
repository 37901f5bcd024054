//! A call that runs in the background.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::Report;
use crate::completion::Completion;
use crate::engine::Call;
use crate::lane::Lanes;
use crate::lent::Lent;

/// A call in progress, which owns its buffers `T`. Poll it, wait for it, or await it on any
/// runtime. If it is dropped the call goes on, and the buffers are dropped once it is done.
#[derive(Debug)]
pub struct Pending<T: Send + 'static> {
    completion: Arc<Completion>,
    buffers: Option<T>,
    lanes: Arc<Lanes>,
}

impl<T: Send + 'static> Pending<T> {
    pub(crate) fn start(lanes: Arc<Lanes>, call: Call<Lent>, buffers: T) -> Self {
        let pending = Self { completion: Arc::default(), buffers: Some(buffers), lanes };
        pending.lanes.start(call, &pending.completion);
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

// The buffers are never pinned.
impl<T: Send + 'static> Unpin for Pending<T> {}

impl<T: Send + 'static> Future for Pending<T> {
    type Output = (Report, T);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.completion.watch(context.waker()) {
            Poll::Ready(self.take())
        } else {
            Poll::Pending
        }
    }
}

impl<T: Send + 'static> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take() {
            self.completion.adopt(Box::new(buffers));
        }
    }
}
