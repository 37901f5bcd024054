//! I/O that is waited for: for labels and migration, and to try a driver out.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use kvdock_core::Memory;
use kvdock_core::flash::IoKind;

use super::{Devices, Queue};
use crate::common::arena::Arena;
use crate::common::doorbell::Doorbell;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Blocking {
    devices: Devices,
    bytes: u64,
    /// Dropped before the arena.
    queue: Queue<usize>,
    arena: Arena,
    doorbell: Doorbell,
    pub driver: &'static str,
}

impl Blocking {
    /// With so many bytes of memory.
    pub fn new(devices: &Devices, bytes: u64) -> io::Result<Self> {
        let (arena, doorbell) = (Arena::new(bytes)?, Doorbell::new()?);
        // SAFETY: the fields are dropped in order.
        let (queue, driver) = unsafe { devices.queue(&arena, &doorbell) }?;
        Ok(Self { devices: devices.clone(), bytes, queue, arena, doorbell, driver })
    }

    pub fn memory(&mut self) -> &mut impl Memory {
        &mut self.arena
    }

    /// Runs a job on a device, at an offset.
    pub fn run(&mut self, job: (usize, IoKind, u64), pieces: &[Range<u64>]) -> io::Result<()> {
        self.run_all([(job, pieces)])?.pop().unwrap_or(Ok(()))
    }

    /// Runs jobs side by side, and gives each one's result. It fails if they take too long.
    pub fn run_all<'a>(
        &mut self,
        jobs: impl IntoIterator<Item = ((usize, IoKind, u64), &'a [Range<u64>])>,
    ) -> io::Result<Vec<io::Result<()>>> {
        let mut results = Vec::new();
        for (job, pieces) in jobs {
            // SAFETY: this holds the arena until the job has ended, or else leaks it.
            unsafe { self.queue.submit(results.len(), job, pieces, &self.arena) };
            results.push(Ok(()));
        }
        let started = Instant::now();
        loop {
            self.queue.poll(|job, result| results[job] = result);
            if self.queue.is_idle() {
                return Ok(results);
            } else if started.elapsed() > TIMEOUT
                && let Ok(fresh) = Self::new(&self.devices, self.bytes)
            {
                std::mem::forget(std::mem::replace(self, fresh));
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.doorbell.wait(self.queue.longest_nap().min(Duration::from_millis(100)));
        }
    }
}
