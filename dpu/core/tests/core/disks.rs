//! A rig with flash devices whose work a test can hold back, fail or lose.

use kvdock_core::flash::{FlashConfig, FlashIo, INDEX_BYTES_PER_BLOCK, IoKind, Label};
use kvdock_core::{Action, Memory, Rejected, ShardConfig};
use kvdock_proto::{Op, Status};

use crate::rig::{Block, Host, PAGE, Rig, Started, blank, block_version, config};

/// A block of less than a page.
pub fn small(name: u64) -> Block {
    block_version(name, 1000, 0)
}

/// So many pages of DRAM, over devices of so many pages.
pub fn with_flash(dram: u16, devices: &[u64]) -> ShardConfig {
    let label = |(id, pages): (u8, &u64)| Label::new([id; 16], pages * u64::from(PAGE), 1);
    let devices = (1..).zip(devices).map(label).collect();
    let flash =
        FlashConfig { devices, index_bytes: INDEX_BYTES_PER_BLOCK << 20, ..Default::default() };
    ShardConfig { flash: Some(flash), ..config(dram) }
}

pub struct Disks {
    pub rig: Rig,
    pub host: Host,
    pub config: ShardConfig,
    pub images: Vec<Vec<u8>>,
    durable: Vec<Vec<u8>>,
    /// Work that this picks does not end.
    pub holds: fn(&FlashIo) -> bool,
    pub fails: fn(&FlashIo) -> bool,
    pub held: Vec<FlashIo>,
    /// All work that has been asked for.
    pub asked: Vec<FlashIo>,
}

pub fn bytes_of(io: &FlashIo) -> u64 {
    io.pieces.iter().map(|piece| piece.end - piece.start).sum()
}

impl Disks {
    pub fn new(config: ShardConfig) -> Self {
        let labels = &config.flash.as_ref().unwrap().devices;
        let images = labels.iter().map(|label| vec![0; label.size.try_into().unwrap()]).collect();
        Self::with_images(config, images)
    }

    pub fn with_images(config: ShardConfig, images: Vec<Vec<u8>>) -> Self {
        let (rig, host) = Rig::with_host(config.clone());
        let (held, asked, durable) = (Vec::new(), Vec::new(), images.clone());
        let mut disks = Self {
            rig,
            host,
            config,
            images,
            durable,
            holds: |_| false,
            fails: |_| false,
            held,
            asked,
        };
        disks.restart();
        disks
    }

    /// As after `kill -9`.
    pub fn restart(&mut self) {
        self.config.generations.start += 1 << 32;
        (self.rig, self.host) = Rig::with_host(self.config.clone());
        (self.held, self.asked) = (Vec::new(), Vec::new());
        assert!(self.rig.shard.is_starting());
        self.settle();
        assert!(!self.rig.shard.is_starting());
    }

    pub fn cut_power(&mut self) {
        self.images = self.durable.clone();
        self.holds = |_| false;
        self.restart();
    }

    pub fn stop_and_start(&mut self) {
        self.rig.shard.save_all();
        self.settle();
        assert!(self.rig.shard.is_saved());
        self.cut_power();
    }

    /// Changes a byte behind the node's back.
    pub fn rot(&mut self, device: usize, offset: usize) {
        self.images[device][offset] ^= 1;
        self.durable[device][offset] ^= 1;
    }

    /// Where a block's bytes are on the first device.
    pub fn find(&self, block: &Block) -> usize {
        let mut pages = self.images[0].chunks(PAGE as usize);
        pages.position(|page| page.starts_with(&block.bytes[..100])).unwrap() * PAGE as usize
    }

    pub fn settle(&mut self) {
        loop {
            self.rig.shard.work(&mut self.rig.arena);
            while let Some(io) = self.rig.shard.poll_flash(&mut self.rig.arena) {
                self.asked.push(io.clone());
                self.held.push(io);
            }
            let at = match self.held.iter().position(|io| !(self.holds)(io)) {
                Some(at) => at,
                None if self.rig.shard.has_work() => continue,
                None => return,
            };
            let io = self.held.remove(at);
            let is_done = !(self.fails)(&io);
            if is_done {
                let mut arena = std::mem::take(&mut self.rig.arena);
                self.carry_out(&io, &mut arena);
                self.rig.arena = arena;
            }
            self.rig.shard.handle_flash_end(io.id, is_done, &mut self.rig.arena);
        }
    }

    pub fn carry_out(&mut self, io: &FlashIo, arena: &mut Vec<u8>) {
        let (image, mut offset) = (&mut self.images[io.device], io.offset);
        for piece in &io.pieces {
            let place = offset..offset + piece.end - piece.start;
            offset = place.end;
            let (memory, device) = (arena.bytes_mut(piece.clone()), image.bytes_mut(place));
            match io.kind {
                IoKind::Read => memory.copy_from_slice(device),
                _ => device.copy_from_slice(memory),
            }
        }
        if io.kind == IoKind::Flush {
            self.durable[io.device].clone_from(image);
        }
    }

    pub fn pass(&mut self, ms: u64) {
        for _ in 0..ms / 100 {
            self.rig.pass(100);
            self.settle();
        }
    }

    /// Offers a request once.
    pub fn offer(&mut self, op: Op, blocks: &[Block]) -> Result<Started, Rejected> {
        let items: Vec<_> = blocks.iter().map(|block| block.item).collect();
        self.rig.shard.handle_request(self.host.handle, self.host.head(op), &items)?;
        Ok(Started { action: self.rig.next_action().unwrap(), blocks: blocks.to_vec() })
    }

    /// The reply, unless the request is still waiting.
    pub fn resume(&mut self, started: &Started) -> Option<Vec<Block>> {
        self.settle();
        let is_waiting = matches!(started.action, Action::Wait(_));
        let action = if is_waiting { self.rig.next_action()? } else { started.action };
        Some(self.rig.finish(Started { action, blocks: started.blocks.clone() }))
    }

    pub fn run(&mut self, op: Op, block: &Block) -> Block {
        let blocks = std::slice::from_ref(block);
        let started =
            (0..5).find_map(|_| self.offer(op, blocks).inspect_err(|_| self.settle()).ok());
        let done = self.resume(&started.unwrap()).unwrap().remove(0);
        self.settle();
        done
    }

    pub fn status(&mut self, op: Op, block: &Block) -> Status {
        self.run(op, block).item.status
    }

    pub fn fill(&mut self, names: std::ops::Range<u64>) {
        names.for_each(|name| assert_eq!(self.status(Op::Put, &small(name)), Status::Ok));
    }

    /// Whether the block is a hit, which must have the right bytes and checksum.
    pub fn loads(&mut self, block: &Block) -> bool {
        let got = self.run(Op::Get, &blank(block));
        let is_hit = got.item.status == Status::Ok;
        assert!(!is_hit || (got.bytes == block.bytes && got.item.checksum == block.item.checksum));
        is_hit
    }

    /// The names in the range that a lookup finds.
    pub fn present(&mut self, names: std::ops::Range<u64>) -> Vec<u64> {
        names.filter(|&name| self.status(Op::Lookup, &small(name)) == Status::Ok).collect()
    }

    pub fn stat(&self, name: &str) -> u64 {
        self.rig.stat(0, name)
    }

    pub fn asked_for(&self, kind: IoKind) -> Vec<u64> {
        self.asked.iter().filter(|io| io.kind == kind).map(bytes_of).collect()
    }
}
