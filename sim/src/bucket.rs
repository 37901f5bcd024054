//! A simulated object store. A request ends when the simulation says so.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::task::Poll;

use kvdock_cold::{Bucket, BucketError, Bytes};

use crate::plan::Fault;
use crate::world::Context;

#[derive(Clone, Debug)]
enum Ask {
    List,
    Get(String, Range<u64>),
    Put(String, Bytes),
    Delete(String),
}

#[derive(Debug, Default)]
struct Answer {
    listing: Vec<(String, u64)>,
    bytes: Bytes,
}

#[derive(Debug)]
struct Request {
    ask: Ask,
    due: Option<u64>,
    answer: Rc<RefCell<Option<Result<Answer, BucketError>>>>,
}

#[derive(Debug, Default)]
struct Store {
    objects: BTreeMap<String, Bytes>,
    requests: Vec<Request>,
    down_until: u64,
}

#[derive(Clone, Debug, Default)]
pub struct SimulatedBucket(Rc<RefCell<Store>>);

impl SimulatedBucket {
    /// Answers every request at once, with no fault.
    pub fn serve(&self) {
        let store = &mut *self.0.borrow_mut();
        for request in std::mem::take(&mut store.requests) {
            request.answer.replace(Some(store.run(request.ask)));
        }
    }

    pub(crate) fn turn(&self, context: &mut Context) {
        let store = &mut *self.0.borrow_mut();
        for mut request in std::mem::take(&mut store.requests) {
            if request.due.is_none() {
                if context.strikes(Fault::BucketOutage) {
                    store.down_until = context.now + context.rng.u64(..1000);
                }
                let is_late = context.strikes(Fault::LateObject);
                if is_late || context.now < store.down_until {
                    let answer = std::mem::take(&mut request.answer);
                    answer.replace(Some(Err(BucketError::Other("it timed out".into()))));
                    if !is_late {
                        continue;
                    }
                }
                request.due =
                    Some(context.now + context.rng.u64(..if is_late { 2000 } else { 20 }));
            }
            if request.due > Some(context.now) {
                store.requests.push(request);
                continue;
            }
            match &mut request.ask {
                Ask::Put(_, bytes) if context.strikes(Fault::TruncatedObject) => {
                    bytes.truncate(context.below(bytes.len() + 1));
                }
                Ask::Get(_, range) if context.strikes(Fault::ShortRead) => range.end -= 1,
                _ => {}
            }
            request.answer.replace(Some(store.run(request.ask)));
        }
    }

    async fn ask(&self, ask: Ask) -> Result<Answer, BucketError> {
        let answer = Rc::default();
        self.0.borrow_mut().requests.push(Request { ask, due: None, answer: Rc::clone(&answer) });
        poll_fn(|context| {
            context.waker().wake_by_ref();
            answer.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Store {
    fn run(&mut self, ask: Ask) -> Result<Answer, BucketError> {
        let mut answer = Answer::default();
        match ask {
            Ask::List => {
                let sized = |(name, bytes): (&String, &Bytes)| (name.clone(), bytes.len() as u64);
                answer.listing = self.objects.iter().map(sized).collect();
            }
            Ask::Get(name, range) => {
                let bytes = self.objects.get(&name).ok_or(BucketError::NotFound)?;
                let within = |at: u64| bytes.len().min(at.try_into().unwrap_or(usize::MAX));
                answer.bytes = bytes.slice(within(range.start)..within(range.end));
            }
            Ask::Put(name, bytes) => drop(self.objects.insert(name, bytes)),
            Ask::Delete(name) => drop(self.objects.remove(&name)),
        }
        Ok(answer)
    }
}

impl Bucket for SimulatedBucket {
    async fn list(&self) -> Result<Vec<(String, u64)>, BucketError> {
        Ok(self.ask(Ask::List).await?.listing)
    }

    async fn get(&self, name: &str, range: Range<u64>) -> Result<Bytes, BucketError> {
        Ok(self.ask(Ask::Get(name.into(), range)).await?.bytes)
    }

    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), BucketError> {
        self.ask(Ask::Put(name.into(), bytes)).await.map(drop)
    }

    async fn delete(&self, name: &str) -> Result<(), BucketError> {
        self.ask(Ask::Delete(name.into())).await.map(drop)
    }
}
