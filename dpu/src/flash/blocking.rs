//! One job at a time, waited for: for labels, and to try a driver out.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::time::Duration;

use kvdock_core::Memory;
use kvdock_core::flash::IoKind;

use super::{Devices, Queue};
use crate::arena::Arena;
use crate::doorbell::Doorbell;

#[derive(Debug)]
pub struct Blocking {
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
        Ok(Self { queue, arena, doorbell, driver })
    }

    pub fn memory(&mut self) -> &mut impl Memory {
        &mut self.arena
    }

    /// Runs a job on a device, at an offset.
    pub fn run(&mut self, job: (usize, IoKind, u64), pieces: &[Range<u64>]) -> io::Result<()> {
        // SAFETY: this returns only once the job has ended, and holds the arena until then.
        unsafe { self.queue.submit((), job, pieces, &self.arena) };
        loop {
            let mut outcome = None;
            self.queue.poll(|(), result| outcome = Some(result));
            match outcome {
                Some(result) => return result,
                None if self.queue.needs_polling() => {}
                None => self.doorbell.wait(Duration::from_millis(100)),
            }
        }
    }
}
