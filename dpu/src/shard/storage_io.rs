//! Carries out what one shard asks of flash and of the recorder.

#![allow(unsafe_code)]

use std::io;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvdock_core::Shard;
use kvdock_core::flash::{IoId, IoKind};

use crate::common::arena::Arena;
use crate::common::doorbell::Doorbell;
use crate::common::log_limit::Throttle;
use crate::storage::TierParts;
use crate::storage::device_history::flash_name;
use crate::storage::flash::Queue;
use crate::storage::recorder::ShardPort;

#[derive(Debug)]
pub(crate) struct Tiers {
    queue: Option<Queue<(IoId, usize, IoKind)>>,
    pub flash_driver: Option<&'static str>,
    parts: TierParts,
    /// Failed devices that the device history does not have yet.
    unrecorded: Vec<usize>,
    /// The one that is being recorded. That syncs a file, so it has a thread of its own.
    recording: Option<(usize, JoinHandle<anyhow::Result<()>>)>,
    has_more: bool,
    has_warned_of_index: bool,
    warnings: Throttle,
}

impl Tiers {
    /// # Safety
    /// The arena is the one that every later call is given, and outlives this. This is dropped
    /// only when it [is idle](Self::is_idle).
    pub unsafe fn new(parts: TierParts, arena: &Arena, doorbell: &Doorbell) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let queue = parts.flash.as_ref().map(|devices| unsafe { devices.queue(arena, doorbell) });
        let (queue, flash_driver) = queue.transpose()?.unzip();
        let (unrecorded, warnings) = (Vec::new(), Throttle::new());
        let (recording, has_more) = (None, false);
        Ok(Self {
            queue,
            flash_driver,
            parts,
            unrecorded,
            recording,
            has_more,
            has_warned_of_index: false,
            warnings,
        })
    }

    /// Takes in what has ended, and starts what can follow.
    pub fn turn(&mut self, shard: &mut Shard, arena: &mut Arena) {
        self.collect(shard, arena);
        self.record_failures(shard);
        self.check_index(shard);
        shard.work(arena);
        self.has_more = self.parts.recorder.as_mut().is_some_and(|port| port.pump(shard, arena));
        let had_notices = shard.has_notices();
        self.submit(shard, arena);
        // The end of a checkpoint lets the notices of invalidations out.
        self.has_more |=
            had_notices && self.parts.recorder.as_mut().is_some_and(|port| port.pump(shard, arena));
        self.has_more |= self.collect(shard, arena) || shard.has_work();
    }

    /// The longest sleep before the next turn.
    pub fn longest_nap(&self) -> Duration {
        let of_flash = self.queue.as_ref().map_or(Duration::MAX, Queue::longest_nap);
        if self.has_more { Duration::ZERO } else { of_flash }
    }

    /// Whether no device can touch the arena.
    pub fn is_idle(&self) -> bool {
        self.queue.as_ref().is_none_or(Queue::is_idle)
    }

    /// Whether a failure is on its way to the device history, which a stop waits for.
    pub fn is_recording(&self) -> bool {
        self.recording.is_some()
    }

    /// For a stop. True once the recorder wants nothing more of this shard.
    pub fn leave_recorder(&mut self) -> bool {
        // It waits for its channels to close, and a hung device keeps the rest alive.
        self.parts.recorder.take_if(ShardPort::leave);
        self.parts.recorder.is_none()
    }

    fn submit(&mut self, shard: &mut Shard, arena: &mut Arena) {
        while let Some(queue) = &mut self.queue
            && let Some(io) = shard.poll_flash(arena)
        {
            let job = (self.parts.in_use[io.device].device, io.kind, io.offset);
            // SAFETY: the shard keeps the pieces pinned, or staged, until it hears of the end.
            // Whoever made this keeps it and the arena until then.
            unsafe { queue.submit((io.id, io.device, io.kind), job, &io.pieces, arena) };
        }
    }

    /// Also sets off what has been submitted. True if some I/O has ended.
    fn collect(&mut self, shard: &mut Shard, arena: &mut Arena) -> bool {
        let (Some(queue), mut has_ended) = (&mut self.queue, false) else { return false };
        queue.poll(|(id, used, kind), result| {
            if let Err(error) = &result {
                let path = &self.parts.in_use[used].path;
                self.warnings.warn(format_args!("flash device {path:?}: {kind:?} failed: {error}"));
            }
            shard.handle_flash_end(id, result.is_ok(), arena);
            has_ended = true;
        });
        has_ended
    }

    /// The first shard speaks for all, since they fill alike.
    fn check_index(&mut self, shard: &Shard) {
        if shard.number() == 0 && !self.has_warned_of_index && shard.is_flash_index_too_small() {
            self.has_warned_of_index = true;
            tracing::warn!(
                "the flash index is full while flash has room, because the blocks are small; \
                 raise --flash-index to 64 bytes for each block that flash can hold"
            );
        }
    }

    /// Has the device history note each failed device, and then retires it.
    fn record_failures(&mut self, shard: &mut Shard) {
        while let Some(used) = shard.poll_failed_device() {
            let path = &self.parts.in_use[used].path;
            tracing::error!("flash device {path:?} has failed or hangs; its blocks will miss");
            self.unrecorded.push(used);
        }
        if self.recording.is_none()
            && let Some(used) = self.unrecorded.pop()
        {
            let (device_history, name) =
                (self.parts.device_history.clone(), flash_name(&self.parts.in_use[used].label));
            match thread::Builder::new().spawn(move || device_history.record_failure(&name)) {
                Ok(thread) => self.recording = Some((used, thread)),
                Err(_) => self.unrecorded.push(used),
            }
        } else if let Some((used, thread)) = self.recording.take_if(|own| own.1.is_finished()) {
            match thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                Ok(()) => shard.handle_retired(used),
                Err(error) => {
                    self.warnings.warn(format_args!("{error:#}"));
                    self.unrecorded.push(used);
                }
            }
        }
    }
}
