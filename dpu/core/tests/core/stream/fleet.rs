//! Connections through a handover, and at their tenant's limits.

use std::sync::Arc;

use kvdock_core::stream::Wants;
use kvdock_proto::{Op, RefusalCode, Route, Routes, Status};

use super::Wire;
use crate::rig::{block, config};

fn table(epoch: u64) -> Arc<Routes> {
    let route = Route { name: "a".into(), address: "a:1".into(), weight: 1, is_down: false };
    Arc::new(Routes { epoch, nodes: vec![route] })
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
        wire.server.begin_handover(2000);
        wire.to_node.extend(rest);
        wire.pump();
        assert_eq!(wire.close(), Some(RefusalCode::EpochEnded));
        assert_eq!(wire.server.shard().usage(0).used_bytes, 0);
    }
}

#[test]
fn a_handover_lets_a_read_finish_and_takes_no_later_request() {
    for seed in 0..20 {
        let mut wire = Wire::new(seed);
        wire.request(Op::Put, &[block(1)]);
        wire.pump();
        wire.reply();
        wire.request(Op::Get, &[block(1)]);
        wire.request(Op::Put, &[block(2)]);
        while wire.to_host.is_empty() {
            wire.trickle();
        }
        wire.server.begin_handover(2000);
        wire.pump();
        assert!(wire.reply() == (vec![Status::Ok], block(1).bytes) && wire.to_host.is_empty());
        assert_eq!(wire.close(), Some(RefusalCode::EpochEnded));
    }
}

#[test]
fn a_handover_that_no_table_follows_lapses() {
    let mut wire = Wire::new(0);
    wire.server.begin_handover(500);
    wire.close();
    wire.server.handle_time(499);
    assert!(wire.server.is_handing_over());
    wire.server.handle_time(500);
    wire.connect();
    wire.request(Op::Put, &[block(1)]);
    wire.pump();
    assert_eq!(wire.reply().0, [Status::Ok]);
}

#[test]
fn a_table_ends_the_handover_and_a_node_outside_it_serves_no_block() {
    for (is_member, status) in [(true, Status::Ok), (false, Status::WrongEpoch)] {
        let mut config = config(16);
        config.epoch = 0;
        let mut wire = Wire::with(config, 0);
        wire.server.begin_handover(2000);
        wire.server.adopt(table(1), is_member);
        assert_eq!(wire.close(), Some(RefusalCode::EpochEnded));
        wire.connect();
        wire.request(Op::Put, &[block(1)]);
        wire.pump();
        assert_eq!(wire.reply().0, [status]);
    }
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
