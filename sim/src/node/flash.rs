//! Carries out the shards' flash I/O on simulated drives, in any order and with faults.

use std::ops::Range;

use kvdock_core::Shard;
use kvdock_core::flash::{FlashConfig, FlashIo, IoKind, PAGE, PAGE_LEN};

use super::narrow;
use crate::drive::Drive;
use crate::oracle::{Claim, promise};
use crate::plan::Fault;
use crate::record::Mark;
use crate::world::Context;

#[derive(Debug)]
struct Pending {
    shard: u16,
    io: FlashIo,
    on_device: Range<usize>,
    /// A write's bytes, as they were when it began.
    bytes: Vec<u8>,
    flush: u64,
    claim: Claim,
    due: u64,
}

#[derive(Debug, Default)]
pub(super) struct Drives {
    drives: Vec<Drive>,
    pending: Vec<Pending>,
    /// Failures that the node has yet to record, and devices that it has recorded.
    unrecorded: Vec<(u16, usize)>,
    retired: Vec<usize>,
}

impl Drives {
    pub fn new(config: Option<&FlashConfig>) -> Self {
        let labels = config.iter().flat_map(|config| &config.devices);
        Self {
            drives: labels.map(|label| Drive::new(narrow(label.size))).collect(),
            ..Self::default()
        }
    }

    /// Writes in flight may have begun. Like `kvdockd`, the next start formats a retired device.
    pub fn crash(&mut self, is_power_cut: bool, context: &mut Context) {
        for Pending { io, on_device, bytes, .. } in self.pending.drain(..) {
            let landed = context.below(bytes.len() / PAGE_LEN + 1) * PAGE_LEN;
            self.drives[io.device].write(on_device.start, &bytes[..landed]);
        }
        self.drives.iter_mut().filter(|_| is_power_cut).for_each(|d| d.cut_power(&mut context.rng));
        self.unrecorded.clear();
        for device in self.retired.drain(..) {
            context.plan.format(device, &mut context.rng);
        }
    }

    pub fn raw_bytes(&self) -> Vec<Vec<u8>> {
        self.drives.iter().map(|drive| drive.durable().into()).collect()
    }

    pub fn has_failed(&self) -> bool {
        !(self.retired.is_empty() && self.unrecorded.is_empty())
    }

    pub fn turn(
        &mut self,
        number: u16,
        shard: &mut Shard,
        memory: &mut Vec<u8>,
        context: &mut Context,
    ) {
        loop {
            while let Some(io) = shard.poll_flash(memory) {
                self.begin(number, io, memory, context);
            }
            let is_due = |pending: &Pending| pending.shard == number && pending.due <= context.now;
            let Some(position) = self.pending.iter().position(is_due) else { break };
            let pending = self.pending.swap_remove(position);
            let (id, is_done) = (pending.io.id, self.end(pending, memory, context));
            shard.handle_flash_end(id, is_done, memory);
        }
        self.unrecorded.extend(std::iter::from_fn(|| Some((number, shard.poll_failed_device()?))));
        if let Some(at) = self.unrecorded.iter().position(|failure| failure.0 == number)
            && context.one_in(5)
        {
            let (_, device) = self.unrecorded.remove(at);
            self.retired.push(device);
            shard.handle_retired(device);
        }
    }

    fn begin(&mut self, shard: u16, io: FlashIo, memory: &Vec<u8>, context: &mut Context) {
        let length: u64 = io.pieces.iter().map(|piece| piece.end - piece.start).sum();
        let on_device = narrow(io.offset)..narrow(io.offset + length);
        let edges = io.pieces.iter().flat_map(|piece| [piece.start, piece.end]);
        let is_placed = edges.chain([io.offset]).all(|edge| edge.is_multiple_of(PAGE))
            && on_device.end <= self.drives[io.device].size()
            && (io.kind == IoKind::Flush || io.offset >= 2 * PAGE);
        promise!("bounded", is_placed, "{io:?} is not whole pages of the shard's own");
        for other in self.pending.iter().filter(|other| other.io.device == io.device) {
            let meets =
                other.on_device.start < on_device.end && on_device.start < other.on_device.end;
            let both_read = (io.kind, other.io.kind) == (IoKind::Read, IoKind::Read);
            promise!("pins_hold", !meets || both_read, "{io:?} overlaps {:?}", other.io);
        }
        let bytes = Drive::gather(if io.kind == IoKind::Write { &io.pieces } else { &[] }, memory);
        let claim = context.oracle.claim(shard, io.pieces.clone(), io.kind == IoKind::Read);
        let delay = if context.strikes(Fault::SlowFlash) { 3000 } else { 6 };
        let (due, flush) =
            (context.now + context.rng.u64(..delay), self.drives[io.device].begin_flush());
        self.pending.push(Pending { shard, io, on_device, bytes, flush, claim, due });
    }

    fn end(&mut self, pending: Pending, memory: &mut Vec<u8>, context: &mut Context) -> bool {
        let Pending { io, on_device, bytes, flush, claim, .. } = pending;
        context.oracle.release(claim, &io.pieces);
        let drive = &mut self.drives[io.device];
        let size = drive.size();
        let mut at = on_device.start;
        // Mostly nearby, where another record of the same size is likeliest.
        let elsewhere = |context: &mut Context| {
            let near = at.saturating_sub(4 * PAGE_LEN) + context.below(9) * PAGE_LEN;
            near.min(size - on_device.len())
        };
        if context.strikes(Fault::RottedFlash) {
            drive.rot(elsewhere(context) + context.below(on_device.len().max(1)).min(PAGE_LEN - 1));
            context.oracle.flash_is_damaged = true;
        }
        match io.kind {
            IoKind::Read => {
                if context.strikes(Fault::MisdirectedRead) {
                    at = elsewhere(context);
                }
                drive.read(at, &io.pieces, memory);
                context.record.mark(Mark::FlashRead);
                return !context.strikes(Fault::FailedRead);
            }
            _ if context.strikes(Fault::FailedWrite) => return false,
            IoKind::Write => {
                if context.strikes(Fault::MisdirectedWrite) {
                    at = elsewhere(context);
                    context.oracle.flash_is_damaged = true;
                    context.plan.stop_flash_damage();
                }
                drive.write(at, &bytes);
            }
            IoKind::Flush => drive.end_flush(flush),
        }
        true
    }
}
