//! What outlasts a node's process, and what an operator can do with it by mistake or on purpose.

use kvdock_core::flash::{Label, PAGE};
use kvdock_history::Stamp;

use super::context::Context;
use super::node::Node;
use super::plan::Fault;
use crate::bucket::SimulatedBucket;
use crate::drive::Drive;
use crate::node::narrow;
use crate::recorder::DeviceHistory;

pub const FLASH_PAGES: u64 = 96;
const SHELF_LEN: usize = 3;

#[derive(Clone, Debug)]
pub struct DataDir {
    pub device_history: DeviceHistory,
    pub starts: u32,
}

#[derive(Clone, Debug)]
pub struct Device {
    pub label: Label,
    pub stamp: Option<Stamp>,
    pub drive: Drive,
}

/// A clone has the same bucket, and copies of the rest.
#[derive(Clone, Debug)]
pub struct Machine {
    pub data_dir: DataDir,
    pub device: Option<Device>,
    /// With its name.
    pub bucket: Option<(String, SimulatedBucket)>,
    /// Whether the next start leaves out the device, and the bucket.
    pub leaves_out: [bool; 2],
}

impl Machine {
    pub fn new(context: &mut Context) -> Self {
        let (id, shards) = (context.rng.u64(1..), context.plan.shards);
        let device = context.plan.has_flash.then(|| {
            let size = (2 + u64::from(shards) * FLASH_PAGES) * PAGE;
            let label = Label::new([0; 16], size, shards);
            Device { label, stamp: None, drive: Drive::new(narrow(size)) }
        });
        let bucket = context.plan.has_bucket.then(|| (id.to_string(), SimulatedBucket::default()));
        let data_dir = DataDir { device_history: DeviceHistory::new(id), starts: 0 };
        Self { data_dir, device, bucket, leaves_out: [false; 2] }
    }

    fn copy(&self) -> Self {
        let bucket = self.bucket.as_ref().map(|(name, bucket)| (name.clone(), bucket.copy()));
        Self { bucket, ..self.clone() }
    }

    /// Some of their parts, or all, which is to trade names.
    fn trade(&mut self, other: &mut Self, context: &mut Context) {
        let parts = if context.one_in(3) { 7 } else { context.rng.u8(1..7) };
        if parts & 1 != 0 {
            std::mem::swap(&mut self.data_dir, &mut other.data_dir);
        }
        if parts & 2 != 0 {
            std::mem::swap(&mut self.device, &mut other.device);
        }
        if parts & 4 != 0 {
            std::mem::swap(&mut self.bucket, &mut other.bucket);
        }
    }
}

/// Backups, and parts that were taken out.
#[derive(Debug, Default)]
pub struct Shelf {
    machines: Vec<Machine>,
    /// The stores of a running node, which are put back after it has gone on for a while.
    snapshot: Option<(usize, u64, Machine)>,
    /// A node's own machine, which comes back after a stand-in has had the name for a while.
    relieved: Option<(usize, Machine)>,
}

impl Shelf {
    pub fn turn(&mut self, nodes: &mut [Node], context: &mut Context) {
        let [at, other] = [(); 2].map(|()| context.below(nodes.len()));
        if let Some((at, _, mut old)) = self
            .snapshot
            .take_if(|_| context.one_in(40))
            .filter(|&(at, starts, _)| nodes[at].starts == starts)
        {
            // Nothing could tell if the data directory went back too, or if another took its place.
            let machine = nodes[at].stop(context);
            old.device.iter_mut().for_each(|device| device.drive.cut_power(&mut context.rng));
            (machine.device, machine.bucket) = (old.device, old.bucket);
            nodes[at].has_old_stores = true;
        } else if context.strikes(Fault::Snapshot) {
            self.snapshot = Some((at, nodes[at].starts, nodes[at].machine.copy()));
        } else if !nodes[at].has_old_stores && !nodes[other].has_old_stores {
            self.rearrange(nodes, (at, other), context);
        }
    }

    fn rearrange(
        &mut self,
        nodes: &mut [Node],
        (at, other): (usize, usize),
        context: &mut Context,
    ) {
        if context.strikes(Fault::Swap)
            && let Ok([one, other]) = nodes.get_disjoint_mut([at, other])
        {
            one.stop(context).trade(other.stop(context), context);
        } else if context.strikes(Fault::Copy) {
            self.machines.push(nodes[at].stop(context).copy());
        } else if context.strikes(Fault::StandIn) {
            let (mut new, machine) = (Machine::new(context), nodes[at].stop(context));
            if self.relieved.is_none() {
                self.relieved = Some((at, std::mem::replace(machine, new)));
            } else {
                machine.trade(&mut new, context);
                self.machines.push(new);
            }
        } else if let Some((_, own)) =
            self.relieved.take_if(|own| own.0 == at && context.one_in(60))
        {
            self.machines.push(std::mem::replace(nodes[at].stop(context), own));
        } else if !self.machines.is_empty() && context.strikes(Fault::Restore) {
            let which = context.below(self.machines.len());
            nodes[at].stop(context).trade(&mut self.machines[which], context);
        } else if context.strikes(Fault::LeaveOut) {
            nodes[at].stop(context).leaves_out = [context.rng.bool(), context.rng.bool()];
        } else if context.strikes(Fault::SharePrefix) {
            let theirs = nodes[other].machine.bucket.clone();
            nodes[at].stop(context).bucket = theirs;
        } else {
            return;
        }
        self.snapshot = None;
        self.machines.drain(..self.machines.len().saturating_sub(SHELF_LEN));
    }
}
