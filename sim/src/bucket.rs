//! A simulated object store. A request ends when the simulation says so.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::task::Poll;

use kvdock_cold::{Bucket, BucketError, Bytes, Tag};

use crate::plan::Fault;
use crate::world::Context;

#[derive(Clone, Debug)]
enum Ask {
    /// It leaves out each object whose place this divides.
    List(usize),
    Get(String, Range<u64>),
    Put(String, Bytes),
    Delete(String),
    Read(String),
    Swap(String, Bytes, Option<Tag>),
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
    /// Another bucket with the same objects.
    pub(crate) fn copy(&self) -> Self {
        let objects = self.0.borrow().objects.clone();
        Self(Rc::new(Store { objects, ..Store::default() }.into()))
    }

    pub(crate) fn raw_bytes(&self) -> Vec<Vec<u8>> {
        self.0.borrow().objects.values().map(|bytes| bytes.to_vec()).collect()
    }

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
                Ask::List(lost) if context.strikes(Fault::ShortListing) => {
                    *lost = 2 + context.below(3)
                }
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
            Ask::List(lost) => {
                let sized = |(name, bytes): (&String, &Bytes)| (name.clone(), bytes.len() as u64);
                let listed = (1..).zip(&self.objects).filter(|(at, _)| at % lost != 0);
                answer.listing = listed.map(|(_, object)| sized(object)).collect();
            }
            Ask::Get(name, range) => {
                let bytes = self.objects.get(&name).ok_or(BucketError::NotFound)?;
                let within = |at: u64| bytes.len().min(at.try_into().unwrap_or(usize::MAX));
                answer.bytes = bytes.slice(within(range.start)..within(range.end));
            }
            Ask::Put(name, bytes) => drop(self.objects.insert(name, bytes)),
            Ask::Read(name) => {
                answer.bytes = self.objects.get(&name).ok_or(BucketError::NotFound)?.clone()
            }
            Ask::Swap(name, bytes, tag) if self.objects.get(&name).map(tag_of) == tag => {
                self.objects.insert(name, bytes);
            }
            Ask::Swap(..) => return Err(BucketError::Other("PreconditionFailed".into())),
            Ask::Delete(name) => drop(self.objects.remove(&name)),
        }
        Ok(answer)
    }
}

/// As with S3, it follows from the content.
fn tag_of(bytes: &Bytes) -> Tag {
    bytes.escape_ascii().to_string()
}

impl Bucket for SimulatedBucket {
    async fn list(&self) -> Result<Vec<(String, u64)>, BucketError> {
        Ok(self.ask(Ask::List(usize::MAX)).await?.listing)
    }

    async fn get(&self, name: &str, range: Range<u64>) -> Result<Bytes, BucketError> {
        Ok(self.ask(Ask::Get(name.into(), range)).await?.bytes)
    }

    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), BucketError> {
        self.ask(Ask::Put(name.into(), bytes)).await.map(drop)
    }

    async fn read(&self, name: &str) -> Result<Option<(Bytes, Tag)>, BucketError> {
        match self.ask(Ask::Read(name.into())).await {
            Err(BucketError::NotFound) => Ok(None),
            answer => answer.map(|Answer { bytes, .. }| Some((bytes.clone(), tag_of(&bytes)))),
        }
    }

    async fn swap(&self, name: &str, bytes: Bytes, tag: Option<Tag>) -> Result<Tag, BucketError> {
        let new = tag_of(&bytes);
        self.ask(Ask::Swap(name.into(), bytes, tag)).await.map(|_| new)
    }

    async fn delete(&self, name: &str) -> Result<(), BucketError> {
        self.ask(Ask::Delete(name.into())).await.map(drop)
    }
}
