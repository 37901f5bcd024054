//! How well a shard uses its memory. Only the bookkeeping runs; no bytes move.

use kvdock_core::{Action, Cursor, MemoryPlan, ShardConfig, TransferEnd};
use kvdock_proto::{Item, Op};

use crate::rig::{Host, Rig, block, config, key};

const MEMORY: u64 = 1 << 30;

struct Churn {
    rig: Rig,
    host: Host,
    rng: fastrand::Rng,
    lengths: Vec<u32>,
}

impl Churn {
    fn new(seed: u64) -> Self {
        let memory = MemoryPlan::within(MEMORY).unwrap();
        let (rig, host) =
            Rig::with_host(ShardConfig { memory, limits: memory.limits(), ..config(2) });
        Self { rig, host, rng: fastrand::Rng::with_seed(seed), lengths: Vec::new() }
    }

    /// Runs `op` on block `name`, and returns the number of extents that it would move.
    fn touch(&mut self, op: Op, name: usize, template: Item) -> usize {
        let item = Item { key: key(name as u64), length: self.lengths[name], ..template };
        let shard = &mut self.rig.shard;
        shard.handle_request(self.host.handle, self.host.head(op), &[item]).unwrap();
        let mut extents = 0;
        while let Some((_, action)) = shard.poll_action() {
            match action {
                Action::Receive(id) | Action::Send(id) => {
                    let mut cursor = Cursor::default();
                    while shard.next_range(id, &mut cursor, u32::MAX).is_some() {
                        extents += 1;
                    }
                    shard.handle_transfer_end(id, TransferEnd::Complete);
                }
                Action::Reply(id) => shard.handle_replied(id),
                other => panic!("{other:?}"),
            }
        }
        extents
    }

    /// Writes the memory three times over in blocks of `sizes`, spread evenly on a log scale,
    /// while reads shuffle the eviction order. Returns the mean share of the memory that holds
    /// block bytes after the first pass, and the extents that a block of the last pass has.
    fn run(&mut self, (least, most): (u32, u32)) -> (f64, f64) {
        let template = block(0).item;
        let (mut written, mut next_sample) = (0, MEMORY);
        let (mut shares, mut blocks, mut extents) = (Vec::new(), 0, 0);
        while written < 3 * MEMORY {
            let ceiling = (most >> self.rng.u32(0..=(most / least).ilog2())).max(least);
            let length = self.rng.u32((ceiling / 2).max(least)..=ceiling);
            self.lengths.push(length);
            let count = self.lengths.len();
            let pieces = self.touch(Op::Put, count - 1, template);
            assert!(pieces > 0, "a block of {length} bytes was refused");
            let recent = count - self.rng.usize(1..=count.min((1 << 30) / length as usize));
            self.touch(Op::Get, recent, template);
            written += u64::from(length);
            if written > 2 * MEMORY {
                (blocks, extents) = (blocks + 1, extents + pieces);
            }
            if written > next_sample {
                next_sample += MEMORY / 16;
                shares.push(self.rig.stat(0, "block_bytes") as f64 / MEMORY as f64);
            }
        }
        (shares.iter().sum::<f64>() / shares.len() as f64, extents as f64 / f64::from(blocks))
    }
}

#[test]
fn nine_tenths_of_the_memory_holds_blocks_as_the_size_mix_shifts() {
    const KIB: u32 = 1 << 10;
    const MIB: u32 = 1 << 20;
    let mut churn = Churn::new(1);
    for sizes in [
        (4 * KIB, 4 * KIB),
        (2 * MIB, 2 * MIB),
        (4 * KIB, 64 * MIB),
        (16 * KIB, 256 * KIB),
        (64 * MIB, 64 * MIB),
        (512 * KIB, 4 * MIB),
    ] {
        let (share, extents_per_block) = churn.run(sizes);
        println!("{sizes:?}: {share:.3} of memory, {extents_per_block:.2} extents a block");
        assert!(share >= 0.9, "{sizes:?}: blocks fill {share:.3} of the memory");
    }
}

#[test]
fn long_churn_does_not_splinter_blocks() {
    let mut churn = Churn::new(2);
    let extents: Vec<f64> = (0..20).map(|_| churn.run((512 << 10, 4 << 20)).1).collect();
    assert!(extents.iter().all(|&per_block| per_block < 4.0), "{extents:?}");
}
