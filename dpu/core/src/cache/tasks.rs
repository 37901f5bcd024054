//! Work on many blocks, done a slice in each turn so that no request waits behind much of it.

use super::dram::{BlockState, Slot};
use super::flash::{Flash, Purged};
use super::{Cache, Position};
use crate::namespaces::NamespaceId;
use crate::{Memory, TenantId};

/// A slice looks at so many blocks, which takes about a millisecond if it removes them all.
const SLICE: usize = 2048;

#[derive(Debug)]
pub(super) enum Task {
    /// Evicts a tenant's blocks from DRAM, down to its cap.
    Trim(TenantId),
    /// Discards the blocks of these namespaces, which are in order and retained. Flash comes after,
    /// so that it gets no more of them.
    PurgeDram {
        namespaces: Vec<NamespaceId>,
        next: Slot,
        then: Purged,
    },
    PurgeFlash {
        purged: Purged,
        next: usize,
    },
    /// Writes the blocks that are in DRAM alone.
    Save {
        next: Slot,
    },
}

impl Cache {
    /// Gives back the room of blocks that a purge has put out of reach: those of the `stale`
    /// namespaces, or all of the tenant's below the generation `before`.
    pub fn purge(&mut self, tenant: TenantId, stale: &[NamespaceId], is_all: bool, before: u64) {
        let namespaces = &mut self.dram.namespaces;
        stale.iter().for_each(|&namespace| namespaces.retain(namespace));
        let starts = stale.iter().filter_map(|&own| namespaces.digest(own).first_chunk().copied());
        let then = Purged { tenant, identities: (!is_all).then(|| starts.collect()), before };
        self.begin(Task::PurgeDram { namespaces: stale.into(), next: 0, then });
        // A pack has blocks of any model, so one model's stay until they expire.
        if is_all {
            self.cold.purge(tenant);
        }
    }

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
            || self.tasks.iter().any(|task| !self.must_wait(task))
            || self.flash.as_ref().is_some_and(Flash::has_work)
    }

    /// False if there was nothing to do.
    pub fn work(&mut self, memory: &impl Memory) -> bool {
        if !self.has_work() {
            return false;
        }
        self.flash.iter_mut().for_each(Flash::begin_turn);
        self.verify(memory);
        if let Some(task) = self.tasks.pop_front() {
            self.begin(task);
        }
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
            Task::PurgeDram { namespaces, next, then } => {
                let end = self.dram.slots().min(next + SLICE);
                for slot in next..end {
                    let namespace = self.dram.get(slot).map(|block| block.namespace);
                    if namespace.is_some_and(|own| namespaces.binary_search(&own).is_ok()) {
                        self.discard(slot);
                    }
                }
                if end < self.dram.slots() {
                    return Some(Task::PurgeDram { namespaces, next: end, then });
                }
                namespaces.into_iter().for_each(|own| self.dram.namespaces.release(own));
                self.run_slice(Task::PurgeFlash { purged: then, next: 0 })
            }
            Task::PurgeFlash { purged, next } => {
                let next = self.flash.as_mut()?.purge(&purged, next, SLICE)?;
                Some(Task::PurgeFlash { purged, next })
            }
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
        self.flash.as_ref().is_some_and(|flash| match task {
            Task::Save { .. } => flash.backlog() > self.backlog_limit(),
            Task::PurgeFlash { .. } => flash.is_starting(),
            Task::Trim(_) | Task::PurgeDram { .. } => false,
        })
    }
}
