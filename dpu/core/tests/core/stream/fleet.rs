//! Connections through a handover, and at their tenant's limits.

use kvdock_core::stream::Wants;
use kvdock_proto::{Message, Op, RefusalCode, Status};

use super::Wire;
use crate::rig::{block, config, table};

impl Wire {
    fn begin_handover(&mut self, longest_ms: u64) {
        self.server.with_shard(|shard| shard.begin_handover(longest_ms));
    }

    fn adopt(&mut self, epoch: u64, is_member: bool) {
        assert!(
            self.server
                .with_shard(|shard| shard.adopt(table(epoch), is_member.then(Default::default)))
        );
        self.go_on();
    }

    fn go_on(&mut self) {
        while let Some(link) = self.server.poll_woken() {
            self.server.resume(link, &self.arena);
        }
        self.pump();
    }
}

#[test]
fn a_handover_stops_a_write_at_any_point_before_its_commit() {
    for seed in 0..50 {
        let mut wire = Wire::new(seed);
        wire.request(Op::Put, &[block(1)]);
        let length = wire.to_node.len();
        let rest =
            wire.to_node.split_off(wire.rng.usize(..if seed % 2 == 0 { length } else { 200 }));
        wire.pump();
        let had_begun = wire.stat("items_moving") == 1;
        wire.begin_handover(2000);
        wire.to_node.extend(rest);
        wire.pump();
        wire.adopt(2, true);
        assert_eq!(wire.reply().0, [if had_begun { Status::Aborted } else { Status::WrongEpoch }]);
        assert_eq!(wire.server.shard().usage(0).used_bytes, 0);
    }
}

#[test]
fn a_handover_lets_a_read_finish_and_holds_a_later_request_back() {
    for seed in 0..20 {
        let mut wire = Wire::new(seed);
        wire.request(Op::Put, &[block(1)]);
        wire.pump();
        wire.reply();
        wire.request(Op::Get, &[block(1)]);
        wire.epoch = 2;
        wire.request(Op::Put, &[block(2)]);
        while wire.to_host.is_empty() {
            wire.trickle();
        }
        wire.begin_handover(2000);
        assert!(!wire.server.shard().has_finished_reads());
        wire.pump();
        assert!(wire.reply() == (vec![Status::Ok], block(1).bytes) && wire.to_host.is_empty());
        assert!(wire.server.shard().has_finished_reads());
        wire.adopt(2, true);
        assert_eq!(wire.reply().0, [Status::Ok]);
    }
}

#[test]
fn a_handover_that_no_table_follows_lapses() {
    let mut wire = Wire::new(0);
    wire.begin_handover(500);
    wire.request(Op::Put, &[block(1)]);
    for (now, is_answered) in [(0, false), (400, false), (500, true)] {
        wire.server.handle_time(now);
        wire.go_on();
        assert_eq!(!wire.to_host.is_empty(), is_answered);
    }
    assert_eq!(wire.reply().0, [Status::Ok]);
}

#[test]
fn a_node_outside_the_table_serves_no_block() {
    let mut wire = Wire::new(0);
    wire.adopt(2, false);
    wire.epoch = 2;
    wire.request(Op::Put, &[block(1)]);
    wire.pump();
    assert_eq!(wire.reply().0, [Status::WrongEpoch]);
}

#[test]
fn a_host_that_asks_only_for_stats_is_given_a_new_table_once() {
    let mut wire = Wire::new(0);
    wire.adopt(2, true);
    let is_table = [1, 2].map(|id| {
        wire.queue(&Message::StatsQuery { id });
        wire.pump();
        let frame = std::mem::take(&mut wire.to_host);
        matches!(Message::decode(&frame, &mut Vec::new()).unwrap(), Message::Routes { .. })
    });
    assert_eq!(is_table, [true, false]);
}

#[test]
fn a_throttled_request_waits_its_turn_within_its_budget() {
    for (budget_ms, is_served) in [(5000, true), (200, false)] {
        let mut config = config(16);
        config.tenants[0].bytes_per_s = Some(20_000);
        let mut wire = Wire::with(config, 0);
        wire.budget_ms = budget_ms;
        (1..=2).for_each(|name| wire.request(Op::Put, &[block(name)]));
        wire.pump();
        wire.reply();
        let mut now = 0;
        while wire.wants() == Wants::default() {
            now += wire.server.nap_ms();
            wire.server.handle_time(now);
            let link = wire.server.poll_woken().unwrap();
            wire.server.resume(link, &wire.arena);
        }
        wire.pump();
        assert!(wire.server.shard().stats(0).contains(&("throttled_requests".into(), 1)));
        if is_served {
            assert_eq!((now, wire.reply().0), (1030, vec![Status::Ok]));
        } else {
            assert_eq!(wire.close(), Some(RefusalCode::TimedOut));
        }
    }
}
