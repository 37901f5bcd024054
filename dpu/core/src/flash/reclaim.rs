//! Frees a log's oldest region. Its records are dropped, or moved to the old log if the policy and
//! the limit on wear agree.

use super::Flash;
use super::format::record_bytes;
use super::geometry::{old_log, siblings};
use super::index::Life;
use super::log::{Carried, Health};
use crate::store::Store;

/// Reclaiming starts with so many regions free, and frees one more.
const SPARE_REGIONS: u64 = 2;
/// The share of a log's index that stands for one region.
const INDEX_REGIONS: u64 = 128;

impl Flash {
    pub(super) fn reclaim(&mut self, log_id: usize, store: &mut Store) {
        if self.logs[log_id].is_starting {
            return;
        }
        let is_short = self.lacks(log_id, SPARE_REGIONS);
        let log = &mut self.logs[log_id];
        (log.is_reclaiming, log.stalled_move) = (log.is_reclaiming || is_short, 0);
        let written = if log.is_reclaiming { self.written(log_id) } else { 0 };
        while self.logs[log_id].scan < written && self.advance_scan(log_id, store) {
            if !self.lacks(log_id, SPARE_REGIONS + 1) {
                self.logs[log_id].is_reclaiming = false;
                break;
            }
        }
        self.advance_tail(log_id);
    }

    /// Whether less than so many regions will be free, of the device or of the index, once
    /// what has been scanned is given up.
    fn lacks(&self, log_id: usize, regions: u64) -> bool {
        let log = &self.logs[log_id];
        let end = log.geometry.place(log.head, log.expected) + log.expected + self.promised(log_id);
        let used = end - log.position(log.scan, &self.index);
        let entries = regions * log.capacity().div_ceil(INDEX_REGIONS);
        used + regions * log.geometry.region() > log.geometry.bytes
            || log.next - log.scan + entries > log.capacity()
    }

    /// Room that new records must leave to moves.
    pub(super) fn promised(&self, log_id: usize) -> u64 {
        let sources = siblings(log_id).filter(|_| log_id == old_log(log_id));
        self.logs[log_id].moving + sources.map(|at| self.logs[at].stalled_move).sum::<u64>()
    }

    /// Settles the next record. False if it is to be moved, and that must wait.
    fn advance_scan(&mut self, log_id: usize, store: &mut Store) -> bool {
        let log = &self.logs[log_id];
        let (serial, place) = (log.scan, log.place(log.scan));
        let entry = self.index[place];
        let bytes = record_bytes(entry.length);
        let is_wanted = (entry.life == Life::Live && log.health == Health::Good)
            && self.policy.deserves_another_lap(entry.standing, self.wear.ease())
            && (self.unswept.is_none() && self.wear.may_move(bytes));
        if is_wanted {
            let target = &self.logs[old_log(log_id)];
            let end = target.geometry.place(target.head + target.moving, bytes) + bytes;
            let has_room = target.has_free_entry() && end <= self.limit(old_log(log_id));
            let has_memory = target.moving == 0 || target.moving + bytes <= self.dram_bytes / 16;
            // An old log cannot wait for room that only this very record's going would make.
            let may_wait = log_id != old_log(log_id) || serial > log.anchor.serials.start;
            if has_room && has_memory {
                if let Ok(slot) = store.borrow(entry.tenant.into(), entry.length, entry.generation)
                {
                    self.wear.count_upkeep(bytes);
                    self.logs[old_log(log_id)].moving += bytes;
                    let log = &mut self.logs[log_id];
                    log.unread.push_back(Carried { slot, log_id, serial, is_move: true });
                    log.scan += 1;
                    return true;
                }
            } else if may_wait {
                self.logs[log_id].stalled_move = bytes;
                return false;
            }
        }
        if entry.life == Life::Live {
            self.evict(place);
        }
        self.logs[log_id].scan += 1;
        true
    }

    fn advance_tail(&mut self, log_id: usize) {
        let log = &mut self.logs[log_id];
        while log.tail < log.scan && !log.is_live(log.tail, &self.index) {
            log.tail += 1;
        }
    }

    pub(super) fn abandon_move(&mut self, carried: Carried, store: &mut Store) {
        self.logs[old_log(carried.log_id)].moving -= record_bytes(store[carried.slot].length);
        store.unpin(carried.slot);
        let log = &self.logs[carried.log_id];
        if log.is_live(carried.serial, &self.index) {
            let place = log.place(carried.serial);
            self.evict(place);
        }
    }

    fn evict(&mut self, place: usize) {
        let entry = &self.index[place];
        self.policy.evict(entry.name().for_history(), entry.standing);
        self.counters[usize::from(entry.tenant)].evictions += 1;
        self.pass_over(place);
    }
}
