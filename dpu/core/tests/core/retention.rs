//! Retain, pin, release and prefetch, on a node with memory alone and on one with flash.

use kvdock_core::ShardConfig;
use kvdock_core::flash::IoKind;
use kvdock_proto::{Item, Op, RequestHead, Status};

use crate::disks::{Disks, small, with_flash};
use crate::rig::{Block, Host, Rig, config, statuses};

const PIN: u32 = 0;

fn chain(names: std::ops::Range<u64>) -> Vec<Block> {
    let at_depth =
        |(depth, name)| Block { item: Item { depth, ..small(name).item }, ..small(name) };
    (0..).zip(names).map(at_depth).collect()
}

/// It has room for about 40 blocks in its last tier.
enum Node {
    Memory(Box<Rig>, Host),
    Flash(Box<Disks>),
}

impl Node {
    fn both() -> [Self; 2] {
        [Self::of(config(40)), Self::Flash(Disks::new(with_flash(4, &[48])).into())]
    }

    fn of(config: ShardConfig) -> Self {
        let (rig, host) = Rig::with_host(config);
        Self::Memory(rig.into(), host)
    }

    fn parts(&mut self) -> (&mut Rig, &mut Host) {
        match self {
            Self::Memory(rig, host) => (rig, host),
            Self::Flash(disks) => (&mut disks.rig, &mut disks.host),
        }
    }

    fn pass(&mut self, ms: u64) {
        match self {
            Self::Memory(rig, _) => rig.pass(ms),
            Self::Flash(disks) => disks.pass(ms),
        }
    }

    fn fill(&mut self, names: std::ops::Range<u64>) {
        for name in names {
            let status = match self {
                Self::Memory(rig, host) => rig.status(host, Op::Put, &small(name)),
                Self::Flash(disks) => disks.status(Op::Put, &small(name)),
            };
            assert_eq!(status, Status::Ok);
        }
        self.pass(100);
    }

    fn hint(
        &mut self,
        (op, flag, reserve_ms): (Op, bool, u32),
        name: u64,
        blocks: &[Block],
    ) -> Vec<Status> {
        let (rig, host) = self.parts();
        let head = RequestHead { flag, reserve_ms, ..host.head(op) };
        let blocks: Vec<_> = blocks.iter().map(|block| block.with_generation(name)).collect();
        statuses(&rig.send(host, head, &blocks))
    }

    fn retain(&mut self, session: u64, names: std::ops::Range<u64>, ms: u32) -> Vec<Status> {
        self.hint((Op::Retain, ms == PIN, ms), session, &chain(names))
    }

    fn release_session(&mut self, session: u64) {
        self.hint((Op::Release, true, 0), session, &chain(0..1));
    }

    fn present(&mut self, names: std::ops::Range<u64>) -> Vec<u64> {
        let (rig, host) = self.parts();
        names.filter(|&name| rig.status(host, Op::Lookup, &small(name)) == Status::Ok).collect()
    }
}

#[test]
fn a_retention_lasts_its_time_and_a_pin_until_its_release() {
    for mut node in Node::both() {
        // Neither needs its blocks to be there yet.
        node.retain(1, 0..3, 5000);
        node.retain(2, 3..6, PIN);
        node.fill(0..200);
        assert_eq!(node.present(0..100), [0, 1, 2, 3, 4, 5]);
        assert_eq!(node.parts().0.stat(0, "retained_blocks"), 6);
        node.pass(5000);
        node.fill(200..210);
        assert_eq!(node.present(0..100), [3, 4, 5]);
        node.release_session(2);
        node.fill(210..220);
        assert_eq!((node.present(0..100), node.parts().0.stat(0, "retained_blocks")), (vec![], 0));
    }
}

#[test]
fn a_retention_that_lapses_early_costs_its_blocks_nothing() {
    for mut node in Node::both() {
        node.fill(0..60);
        node.retain(1, 55..60, 100);
        node.pass(300);
        node.fill(60..70);
        assert_eq!(node.present(55..60).len(), 5);
    }
}

#[test]
fn released_blocks_go_first_from_the_tail_unless_another_session_has_them() {
    for mut node in Node::both() {
        node.fill(100..160);
        node.fill(0..10);
        let others = node.present(100..160);
        node.retain(2, 0..2, 60_000);
        node.hint((Op::Release, false, 0), 0, &chain(0..10));
        node.fill(200..204);
        assert_eq!(node.present(0..10), [0, 1, 2, 3, 4, 5]);
        node.fill(204..208);
        assert_eq!((node.present(0..10), node.present(100..160)), (vec![0, 1], others));
    }
}

#[test]
fn retained_blocks_leave_half_of_the_tenants_room_and_pins_outlast_them() {
    for mut node in Node::both() {
        node.retain(1, 0..5, PIN);
        node.retain(2, 5..100, 60_000);
        node.fill(0..200);
        assert_eq!(node.present(0..5).len(), 5);
        let (retained, others) = (node.present(0..100).len(), node.present(100..200).len());
        assert!(retained >= 18 && others + 2 >= retained, "{retained} and {others}");
    }
}

#[test]
fn pins_cannot_keep_another_tenant_from_its_share() {
    let mut node = Node::of(config(40));
    node.retain(1, 0..40, PIN);
    node.fill(0..40);
    let (rig, _) = node.parts();
    let mut other = rig.connect(1);
    rig.fill(&mut other, 100..130);
    assert!(rig.stat(1, "blocks") >= 20, "{:?}", rig.stats(1));
}

#[test]
fn a_full_table_takes_from_the_tenant_with_the_most_and_spares_pins() {
    let mut node = Node::of(ShardConfig { retained_blocks: 64, ..config(40) });
    node.retain(1, 0..20, PIN);
    node.retain(2, 20..30, 60_000);
    let refused = node.retain(3, 100..200, 90_000).iter().filter(|own| **own != Status::Ok).count();
    let (rig, _) = node.parts();
    assert_eq!((refused, rig.stat(0, "retained_blocks")), (80, 40));
    let other = rig.connect(1);
    let first = std::mem::replace(node.parts().1, other);
    assert_eq!(node.retain(1, 0..10, 1000), [Status::Ok; 10]);
    *node.parts().1 = first;
    assert_eq!(node.parts().0.stat(0, "retained_blocks"), 20);
}

#[test]
fn a_prefetch_reads_flash_ahead_and_does_not_wait() {
    let mut disks = Disks::new(with_flash(16, &[200]));
    disks.fill(0..20);
    disks.stop_and_start();
    disks.holds = |io| io.kind == IoKind::Read;
    let started = disks.offer(Op::Prefetch, &chain(0..4)).unwrap();
    assert_eq!(statuses(&disks.resume(&started).unwrap()), [Status::Ok; 4]);
    assert_eq!(disks.status(Op::Prefetch, &small(99)), Status::Absent);
    // It leaves memory for the loads that someone waits for.
    let started = disks.offer(Op::Prefetch, &chain(4..20)).unwrap();
    assert_eq!(statuses(&disks.resume(&started).unwrap())[15], Status::Full);
    disks.holds = |_| false;
    disks.settle();
    disks.asked.clear();
    assert!((0..4).all(|name| disks.loads(&small(name))));
    assert!(disks.asked_for(IoKind::Read).is_empty());
}
