//! Payloads that the driver sends by reference.

use super::*;

const BUDGET_MS: u32 = 200;
const BYTES: u64 = PAGE as u64;

/// It holds blocks 1 to 3, and has room to lend two.
fn lending() -> Wire {
    lending_with(config(16))
}

fn lending_with(config: ShardConfig) -> Wire {
    let mut wire = Wire::with(config, 0);
    wire.budget_ms = BUDGET_MS;
    wire.server.offer_loans(wire.link, BYTES);
    wire.request(Op::Put, &[block(1), block(2), block(3)]);
    wire.pump();
    wire.reply();
    wire
}

impl Wire {
    fn stat(&mut self, name: &str) -> u64 {
        let stats = self.server.with_shard(|shard| shard.stats(0));
        stats.into_iter().find(|(own, _)| own == name).unwrap().1
    }

    fn give_receipt(&mut self, floor: u64) {
        self.queue(&Message::Receipt { floor });
        self.pump();
    }

    /// Gives how many pages are pinned once the reply is out.
    fn borrow(&mut self, block: Block) -> u64 {
        self.request(Op::Get, std::slice::from_ref(&block));
        self.pump();
        assert_eq!(self.reply(), (vec![Status::Ok], block.bytes));
        self.stat("pinned_bytes") / BYTES
    }
}

#[test]
fn loans_start_with_the_first_receipt_and_are_bounded() {
    let mut wire = lending();
    assert_eq!(wire.borrow(block(1)), 0);
    wire.give_receipt(3);
    assert_eq!([1, 2, 3].map(|number| wire.borrow(block(number))), [1, 2, 2]);
    assert_eq!(wire.stat("bytes_lent"), 2 * BYTES);
    for (floor, pinned) in [(3, 2), (4, 1), (5, 0)] {
        wire.give_receipt(floor);
        assert_eq!(wire.stat("pinned_bytes"), pinned * BYTES);
    }
    let short = block_version(4, PAGE - 1, 0);
    wire.request(Op::Put, std::slice::from_ref(&short));
    wire.pump();
    wire.reply();
    assert_eq!(wire.borrow(short), 0);
}

#[test]
fn loans_keep_within_caps_guarantees_and_the_longest_hold() {
    type Edit = fn(&mut ShardConfig);
    let edits: [(Edit, u64); 3] = [
        (|config| config.tenants[0].cap = 8 * BYTES, 1),
        (|config| config.tenants[1].guaranteed = 8 * BYTES, 1),
        (|config| config.max_hold_ms = BUDGET_MS - 1, 0),
    ];
    for (edit, most) in edits {
        let mut config = config(16);
        edit(&mut config);
        let mut wire = lending_with(config);
        wire.give_receipt(1);
        assert_eq!([1, 2].map(|number| wire.borrow(block(number))), [most; 2]);
    }

    // Each takes a page, however small it is.
    let (mut wire, tiny) = (lending(), [4, 5, 6].map(|number| block_version(number, 1500, 0)));
    wire.give_receipt(1);
    [Op::Put, Op::Get].into_iter().for_each(|op| wire.request(op, &tiny));
    wire.pump();
    assert_eq!(["bytes_served", "bytes_lent"].map(|name| wire.stat(name)), [4500, 0]);
}

#[test]
fn a_lent_block_outlasts_its_invalidation_and_the_connection() {
    let mut wire = lending();
    wire.give_receipt(1);
    wire.borrow(block(1));
    wire.server.drain();
    wire.server.handle_hang_up(wire.link);
    wire.server.close(wire.link);
    assert_eq!(wire.stat("pinned_bytes"), BYTES);

    let mut wire = lending();
    wire.give_receipt(1);
    wire.borrow(block(1));
    wire.request(Op::Invalidate, &[block(1)]);
    (10..50).for_each(|number| wire.request(Op::Put, &[block(number)]));
    wire.pump();
    assert!(wire.arena.chunks(block(1).bytes.len()).any(|page| page == block(1).bytes));
}

#[test]
fn a_loan_ends_when_the_host_leaves_or_has_given_up() {
    let lapse = u64::from(BUDGET_MS) + kvdock_proto::LOAN_GRACE_MS;
    let endings: [&dyn Fn(&mut Wire); 3] = [
        &|wire| wire.server.handle_hang_up(wire.link),
        &|wire| {
            wire.queue(&Message::Goodbye);
            wire.pump();
        },
        &|wire| (lapse..lapse + 200).for_each(|now| wire.server.handle_time(now)),
    ];
    for end in endings {
        let mut wire = lending();
        wire.give_receipt(1);
        wire.borrow(block(1));
        (0..=lapse).for_each(|now| wire.server.handle_time(now));
        assert_eq!(wire.stat("pinned_bytes"), BYTES);
        end(&mut wire);
        assert_eq!(wire.stat("pinned_bytes"), 0);
    }
}

#[test]
fn a_later_loan_that_ends_first_frees_only_its_own_block() {
    let mut wire = lending();
    wire.give_receipt(1);
    wire.budget_ms = 4 * BUDGET_MS;
    wire.borrow(block(1));
    wire.budget_ms = BUDGET_MS;
    assert_eq!(wire.borrow(block(2)), 2);
    let lapse = u64::from(BUDGET_MS) + kvdock_proto::LOAN_GRACE_MS;
    (0..lapse + 200).for_each(|now| wire.server.handle_time(now));
    assert_eq!(wire.stat("pinned_bytes"), BYTES);

    wire.request(Op::Invalidate, &[block(1), block(2)]);
    (10..50).for_each(|number| wire.request(Op::Put, &[block(number)]));
    wire.pump();
    let is_kept = |number| wire.arena.chunks(PAGE as usize).any(|page| page == block(number).bytes);
    assert_eq!([1, 2].map(is_kept), [true, false]);
}
