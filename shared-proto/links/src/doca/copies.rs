//! Shares one DMA context among a shard's links.
//!
//! A failed task can stop the context, which then fails every other task in flight, and nothing
//! documented tells those from the cause. So the context is restarted, each failed task is run
//! again alone, and only one that fails then fails its link.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::rc::Rc;

use super::dma::{Dma, Job};
use super::engine::ContextState;

/// Jobs that one link may have at once, so that it cannot keep the others waiting for long.
const LINK_DEPTH: usize = 64;

/// One link's copies. Its end holds it, and so does each job until that can no longer run.
#[derive(Debug, Default)]
pub(super) struct Tally {
    pub link: u64,
    /// Only success lowers it.
    unfinished: Cell<usize>,
    failure: OnceCell<String>,
}

impl Tally {
    pub fn new(link: u64) -> Rc<Self> {
        Rc::new(Self { link, ..Self::default() })
    }

    pub fn has_room(&self) -> bool {
        self.unfinished.get() < LINK_DEPTH
    }

    pub fn check(&self) -> io::Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(io::Error::other(cause.clone())))
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished.get() == 0
    }

    pub fn has_jobs(self: &Rc<Self>) -> bool {
        Rc::strong_count(self) > 1
    }
}

#[derive(Debug)]
pub(super) struct Copies {
    dma: Dma,
    waiting: VecDeque<Job>,
    /// Jobs that have failed in company.
    suspects: VecDeque<Job>,
    flying: usize,
    /// The one job in flight is a suspect.
    is_trial: bool,
    /// A job has failed since the context started.
    is_spoilt: bool,
}

impl Copies {
    pub fn new(dma: Dma) -> io::Result<Self> {
        dma.context.start("start DMA")?;
        let (waiting, suspects) = Default::default();
        Ok(Self { dma, waiting, suspects, flying: 0, is_trial: false, is_spoilt: false })
    }

    pub fn longest(&self) -> usize {
        self.dma.longest
    }

    /// # Safety
    /// The device may use the job's memory for as long as its tally [has jobs](Tally::has_jobs).
    pub unsafe fn add(&mut self, job: Job) {
        job.tally.unfinished.update(|count| count + 1);
        self.waiting.push_back(job);
    }

    /// Fails a link's copies, and forgets those that are not in flight.
    pub fn fail(&mut self, tally: &Tally, cause: &str) {
        if tally.failure.set(cause.into()).is_ok() {
            for jobs in [&mut self.waiting, &mut self.suspects] {
                jobs.retain(|job| job.tally.link != tally.link);
            }
        }
    }

    pub fn ended(&mut self, job: Job, result: io::Result<()>, news: &mut BTreeSet<u64>) {
        let (tally, is_trial) = (&job.tally, std::mem::take(&mut self.is_trial));
        self.flying -= 1;
        self.is_spoilt |= result.is_err();
        match result {
            Ok(()) => tally.unfinished.update(|count| count - 1),
            Err(_) if tally.failure.get().is_some() => {}
            Err(error) if is_trial => self.fail(tally, &error.to_string()),
            Err(_) => return self.suspects.push_back(job),
        }
        if tally.failure.get().is_some() || [0, LINK_DEPTH / 2].contains(&tally.unfinished.get()) {
            news.insert(tally.link);
        }
    }

    /// Submits as many jobs as can go, in one batch.
    pub fn submit(&mut self, news: &mut BTreeSet<u64>) {
        if !self.has_backlog() || !self.prepare(news) {
            return;
        }
        let before = self.flying;
        while !self.is_trial && self.flying < self.dma.pool {
            let is_trial = !self.suspects.is_empty();
            if is_trial && self.flying > 0 {
                break;
            }
            let jobs = if is_trial { &mut self.suspects } else { &mut self.waiting };
            let Some(job) = jobs.pop_front() else { break };
            // SAFETY: the context is running, and the promise to `add` covers the memory.
            match unsafe { self.dma.submit(&job) } {
                Ok(true) => (self.flying, self.is_trial) = (self.flying + 1, is_trial),
                Ok(false) => {
                    jobs.push_front(job);
                    break;
                }
                Err(error) => {
                    self.fail(&job.tally, &error.to_string());
                    news.insert(job.tally.link);
                }
            }
            if self.dma.context.state() != ContextState::Running {
                break;
            }
        }
        if self.flying > before && self.dma.context.state() != ContextState::Idle {
            // SAFETY: the context is not idle.
            unsafe { self.dma.flush() };
        }
    }

    /// Whether it waits for something that may bring no notification.
    pub fn needs_retry(&self) -> bool {
        (self.flying == 0 && self.has_backlog())
            || self.dma.context.state() == ContextState::Stopping
    }

    fn has_backlog(&self) -> bool {
        !self.waiting.is_empty() || !self.suspects.is_empty()
    }

    /// Restarts the context if it needs that. True if it can take jobs.
    fn prepare(&mut self, news: &mut BTreeSet<u64>) -> bool {
        if self.flying == 0 {
            // Even if it seems to run: a suspect must not be blamed for an earlier failure.
            if std::mem::take(&mut self.is_spoilt) {
                self.dma.context.stop();
            }
            if let Err(error) = self.dma.context.start("restart DMA after a failed copy") {
                while let Some(job) = self.suspects.pop_front().or_else(|| self.waiting.pop_front())
                {
                    self.fail(&job.tally, &error.to_string());
                    news.insert(job.tally.link);
                }
            }
        }
        !self.is_spoilt && self.dma.context.state() == ContextState::Running
    }
}
