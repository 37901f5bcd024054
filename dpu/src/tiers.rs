//! Carries out what one shard asks of flash and of the outer tiers.

#![allow(unsafe_code)]

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use kvdock_core::Shard;
use kvdock_core::flash::{IoId, IoKind, Label};

use crate::arena::Arena;
use crate::doorbell::Doorbell;
use crate::flash::{Devices, Queue};
use crate::ledger::{Ledger, flash_name};
use crate::recorder::ShardPort;
use crate::throttle::Throttle;

/// A device that the shards use.
#[derive(Clone, Debug)]
pub(crate) struct UsedDevice {
    /// Its position among the node's devices, some of which may be out of use.
    pub device: usize,
    pub path: PathBuf,
    pub label: Label,
}

/// What a shard's thread needs to make its [`Tiers`].
#[derive(Debug)]
pub(crate) struct TierParts {
    pub flash: Option<Devices>,
    pub in_use: Vec<UsedDevice>,
    pub recorder: Option<ShardPort>,
    pub ledger: Arc<Ledger>,
}

#[derive(Debug)]
pub(crate) struct Tiers {
    queue: Option<Queue<(IoId, usize, IoKind)>>,
    pub flash_driver: Option<&'static str>,
    parts: TierParts,
    /// Failed devices that the ledger does not have yet.
    unrecorded: Vec<usize>,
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
        Ok(Self { queue, flash_driver, parts, unrecorded, warnings })
    }

    /// True if some flash I/O has ended.
    pub fn turn(&mut self, shard: &mut Shard, arena: &mut Arena) -> bool {
        let mut has_progressed = false;
        loop {
            self.parts.recorder.iter_mut().for_each(|port| port.pump(shard, arena));
            let ended = self.run_flash(shard, arena);
            if !self.record_failures(shard) && ended == 0 {
                return has_progressed;
            }
            has_progressed = true;
        }
    }

    pub fn needs_polling(&self) -> bool {
        self.queue.as_ref().is_some_and(Queue::needs_polling)
    }

    /// Whether no device can touch the arena.
    pub fn is_idle(&self) -> bool {
        self.queue.as_ref().is_none_or(Queue::is_idle)
    }

    /// For a stop. True once the recorder wants nothing more of this shard.
    pub fn leave_recorder(&mut self) -> bool {
        // It waits for its channels to close, and a hung device keeps the rest alive.
        self.parts.recorder.take_if(ShardPort::leave);
        self.parts.recorder.is_none()
    }

    fn run_flash(&mut self, shard: &mut Shard, arena: &mut Arena) -> usize {
        let (Some(queue), mut ended) = (&mut self.queue, 0) else { return 0 };
        while let Some(io) = shard.poll_flash(arena) {
            let job = (self.parts.in_use[io.device].device, io.kind, io.offset);
            // SAFETY: the shard keeps the pieces pinned, or staged, until it hears of the end.
            // Whoever made this keeps it and the arena until then.
            unsafe { queue.submit((io.id, io.device, io.kind), job, &io.pieces, arena) };
        }
        queue.poll(|(id, used, kind), result| {
            if let Err(error) = &result {
                let path = &self.parts.in_use[used].path;
                self.warnings.warn(format_args!("flash device {path:?}: {kind:?} failed: {error}"));
            }
            shard.handle_flash_end(id, result.is_ok(), arena);
            ended += 1;
        });
        ended
    }

    /// True if it has retired a device, which invalidations may have waited for.
    fn record_failures(&mut self, shard: &mut Shard) -> bool {
        while let Some(used) = shard.poll_failed_device() {
            let path = &self.parts.in_use[used].path;
            tracing::error!("flash device {path:?} has failed or hangs; its blocks will miss");
            self.unrecorded.push(used);
        }
        let count = self.unrecorded.len();
        self.unrecorded.retain(|&used| {
            let recorded =
                self.parts.ledger.record_failure(&flash_name(&self.parts.in_use[used].label));
            match &recorded {
                Ok(()) => shard.handle_retired(used),
                Err(error) => self.warnings.warn(format_args!("{error:#}")),
            }
            recorded.is_err()
        });
        self.unrecorded.len() < count
    }
}
