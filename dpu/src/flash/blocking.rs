//! One job at a time, waited for: for labels, and to try a driver out.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use kvdock_core::Memory;
use kvdock_core::flash::IoKind;

use super::{Devices, Queue};
use crate::arena::Arena;
use crate::doorbell::Doorbell;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Blocking {
    devices: Devices,
    bytes: u64,
    /// Dropped before the arena.
    queue: Queue<()>,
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
        // SAFETY: this holds the arena until the job has ended, or else leaks it.
        unsafe { self.queue.submit((), job, pieces, &self.arena) };
        let started = Instant::now();
        loop {
            let mut outcome = None;
            self.queue.poll(|(), result| outcome = Some(result));
            match outcome {
                Some(result) => return result,
                None if started.elapsed() > TIMEOUT => {
                    if let Ok(fresh) = Self::new(&self.devices, self.bytes) {
                        std::mem::forget(std::mem::replace(self, fresh));
                        return Err(io::ErrorKind::TimedOut.into());
                    }
                }
                None if self.queue.needs_polling() => {}
                None => self.doorbell.wait(Duration::from_millis(100)),
            }
        }
    }
}
