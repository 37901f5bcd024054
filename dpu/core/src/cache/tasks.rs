//! Work on many blocks, done a slice in each turn so that no request waits behind much of it.

use super::dram::{BlockState, Slot};
use super::erasure::Scan;
use super::flash::Flash;
use super::{Cache, Position};
use crate::{Memory, TenantId};

/// A slice looks at so many blocks, which takes about a millisecond if it removes them all.
pub(super) const SLICE: usize = 2048;

#[derive(Debug)]
pub(super) enum Task {
    /// Evicts a tenant's blocks from DRAM, down to its cap.
    Trim(TenantId),
    /// `None` starts a scan.
    Erase(Option<Scan>),
    /// Writes the blocks that are in DRAM alone.
    Save { next: Slot },
}

impl Cache {
    pub fn save_all(&mut self) {
        if let Some(flash) = &mut self.flash {
            flash.stop();
            self.tasks.push_back(Task::Save { next: 0 });
        }
    }

    pub fn is_saved(&self) -> bool {
        self.tasks.is_empty() && self.flash.as_ref().is_none_or(Flash::is_saved)
    }

    pub fn has_work(&self) -> bool {
        !self.verifications.is_empty()
            || self.dram.has_scrub_work()
            || self.tasks.iter().any(|task| !self.must_wait(task))
            || self.flash.as_ref().is_some_and(Flash::has_work)
    }

    /// False if there was nothing to do.
    pub fn work(&mut self, memory: &mut impl Memory) -> bool {
        if !self.has_work() {
            return false;
        }
        self.flash.iter_mut().for_each(Flash::begin_turn);
        self.verify(memory);
        if let Some(task) = self.tasks.pop_front() {
            self.begin(task);
        }
        self.dram.scrub(memory);
        true
    }

    /// Does a task's next slice now, and queues what is left of it.
    pub(super) fn begin(&mut self, task: Task) {
        let rest = self.run_slice(task);
        self.tasks.extend(rest);
    }

    fn run_slice(&mut self, task: Task) -> Option<Task> {
        match task {
            _ if self.must_wait(&task) => Some(task),
            Task::Trim(tenant) => (!self.dram.trim(tenant, SLICE)).then_some(task),
            Task::Erase(scan) => self.scan(scan),
            Task::Save { next } => {
                let end = self.dram.slots().min(next + SLICE);
                for slot in next..end {
                    if self.must_wait(&task) {
                        return Some(Task::Save { next: slot });
                    }
                    if self.dram.get(slot).is_some_and(|block| block.state == BlockState::Committed)
                    {
                        self.save(slot, Position::default(), true);
                    }
                }
                (end < self.dram.slots()).then_some(Task::Save { next: end })
            }
        }
    }

    fn must_wait(&self, task: &Task) -> bool {
        match (task, &self.flash) {
            (Task::Save { .. }, Some(flash)) => flash.backlog() > self.backlog_limit(),
            (Task::Erase(Some(Scan::Flash { .. })), Some(flash)) => flash.is_starting(),
            (Task::Erase(None), _) => self.erasures.is_resting(self.now),
            _ => false,
        }
    }
}
