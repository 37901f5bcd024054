//! The connections that have something to do, each once.

use std::collections::VecDeque;

use kvdock_core::LinkId;

#[derive(Debug)]
pub(super) struct RunQueue {
    /// Those that may have only frames to answer.
    woken: VecDeque<LinkId>,
    /// Those that have a payload to move.
    busy: VecDeque<LinkId>,
    is_queued: Vec<bool>,
}

impl RunQueue {
    pub fn new(max_links: usize) -> Self {
        let [woken, busy] = [(); 2].map(|()| VecDeque::with_capacity(max_links));
        Self { woken, busy, is_queued: vec![false; max_links] }
    }

    pub fn is_empty(&self) -> bool {
        self.woken.is_empty() && self.busy.is_empty()
    }

    pub fn push_woken(&mut self, id: LinkId) {
        if self.enter(id) {
            self.woken.push_back(id);
        }
    }

    pub fn push_busy(&mut self, id: LinkId) {
        if self.enter(id) {
            self.busy.push_back(id);
        }
    }

    pub fn woken(&self) -> usize {
        self.woken.len()
    }

    pub fn pop_woken(&mut self) -> Option<LinkId> {
        self.woken.pop_front().inspect(|id| self.is_queued[id.0] = false)
    }

    pub fn busy(&self) -> &VecDeque<LinkId> {
        &self.busy
    }

    pub fn remove_busy(&mut self, position: usize) {
        self.busy.remove(position).inspect(|id| self.is_queued[id.0] = false);
    }

    fn enter(&mut self, id: LinkId) -> bool {
        self.is_queued.get_mut(id.0).is_some_and(|is_queued| !std::mem::replace(is_queued, true))
    }
}
