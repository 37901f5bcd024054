//! A DMA context.

use std::io;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::Arc;

use kvdock_doca_sys as sys;

use super::copies::Tally;
use super::device::Device;
use super::engine::{Context, Engine, Event};
use super::memory::{Buffer, Inventory, Spot};
use super::{ask, check, check_room};

const MOST_TASKS: u32 = 512;

/// What one task copies.
#[derive(Clone, Debug)]
pub(super) struct Job {
    pub from: Spot,
    pub to: Spot,
    pub length: usize,
    pub tally: Rc<Tally>,
}

/// What a task owns.
struct Flight {
    job: Job,
    from: Buffer,
    to: Buffer,
}

#[derive(Debug)]
pub(super) struct Dma {
    pub context: Context,
    /// The most bytes in a task.
    pub longest: usize,
    /// The most tasks in flight.
    pub pool: usize,
    raw: *mut sys::doca_dma,
    inventory: Rc<Inventory>,
}

impl Dma {
    /// It is idle.
    pub fn new(engine: &Rc<Engine>, device: &Arc<Device>) -> io::Result<Self> {
        let (doing, device) = ("make a DMA context", device.clone());
        // SAFETY: the context is new and idle, and holds the device. Each `ask` gives its result.
        unsafe {
            let longest = ask(doing, |out| {
                sys::doca_dma_cap_task_memcpy_get_max_buf_size(device.info(), out)
            })?;
            let raw = ask(doing, |out| sys::doca_dma_create(device.raw, out))?;
            let destroy = Box::new(move || {
                sys::doca_dma_destroy(raw);
                drop(device);
            });
            let context = Context::new(engine, sys::doca_dma_as_ctx(raw), destroy)?;
            let pool = ask(doing, |out| sys::doca_dma_cap_get_max_num_tasks(raw, out))?;
            let pool = pool.min(MOST_TASKS);
            check(sys::doca_dma_task_memcpy_set_conf(raw, Some(ended), Some(ended), pool), doing)?;
            let (longest, pool) = (longest.try_into().unwrap_or(usize::MAX), pool as usize);
            Ok(Self { context, longest, pool, raw, inventory: Inventory::new(2 * pool)? })
        }
    }

    /// False if there is no room for now. Otherwise an [`Event::Copied`] follows a [`Self::flush`].
    ///
    /// # Safety
    /// The context is running, and the device may use the job's memory until that event.
    pub unsafe fn submit(&self, job: &Job) -> io::Result<bool> {
        let from = self.inventory.take(&job.from, job.length, job.length)?;
        let to = self.inventory.take(&job.to, job.length, 0)?;
        let (flight, mut task) = (Box::new(Flight { job: job.clone(), from, to }), null_mut());
        let (from, to, flight) = (flight.from.raw, flight.to.raw, Box::into_raw(flight));
        // SAFETY: the caller's promise. A submitted task owns the flight, and `ended` frees both.
        unsafe {
            let data = sys::doca_data { ptr: flight.cast() };
            let mut status =
                sys::doca_dma_task_memcpy_alloc_init(self.raw, from, to, data, &raw mut task);
            if status == sys::DOCA_SUCCESS {
                let task = sys::doca_dma_task_memcpy_as_task(task);
                status = sys::doca_task_submit_ex(task, sys::DOCA_TASK_SUBMIT_FLAG_NONE);
                if status == sys::DOCA_SUCCESS {
                    return Ok(true);
                }
                sys::doca_task_free(task);
            }
            drop(Box::from_raw(flight));
            check_room(status, "start a copy")
        }
    }

    /// Hands the submitted tasks to the device, all at once.
    ///
    /// # Safety
    /// The context is not idle.
    pub unsafe fn flush(&self) {
        // SAFETY: the caller's promise.
        unsafe { sys::doca_ctx_flush_tasks(self.context.raw) };
    }
}

unsafe extern "C" fn ended(
    task: *mut sys::doca_dma_task_memcpy,
    flight: sys::doca_data,
    engine: sys::doca_data,
) {
    // SAFETY: DOCA hands back a task of `Dma::submit`, once.
    unsafe {
        let task = sys::doca_dma_task_memcpy_as_task(task);
        let status = sys::doca_task_get_status(task);
        sys::doca_task_free(task);
        let Flight { job, to, .. } = *Box::from_raw(flight.ptr.cast());
        let result = check(status, "copy to or from the host").and_then(|()| {
            let is_whole = to.data_length()? == job.length;
            is_whole.then_some(()).ok_or_else(|| io::Error::other("DOCA has cut a copy short"))
        });
        Engine::queue(engine, Event::Copied(job, result));
    }
}
