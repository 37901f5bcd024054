//! What a table remembers of those before it.

use kvdock_fleet::{FleetState, Table, TableChange};
use kvdock_proto::{BlockKey, CacheIdentity, Deferral, MAX_LAYOUTS, Spans};

use crate::{fleet, names, reports};

const LOOK_BACK_S: u64 = 1000;

fn publish(state: &mut FleetState, mut next: Table, now: u64) {
    next.follow(&state.table, now..now + LOOK_BACK_S);
    state.table = next;
}

fn change(state: &mut FleetState, change: &TableChange, now: u64) {
    state.change_table(change, &reports("abcdefghijklmnopqrstuvwxyz"), 1).unwrap();
    let next = state.pending.take().unwrap();
    publish(state, next, now);
}

fn past(state: &FleetState, now: u64) -> Vec<(Vec<u32>, u32)> {
    state.table.routes_at(now).past.into_iter().map(|own| (own.weights, own.lasts_s)).collect()
}

#[test]
fn each_earlier_table_lasts_its_own_time_unless_it_has_nothing_to_find() {
    let mut state = fleet("ab");
    change(&mut state, &TableChange::Add(names("c")), 0);
    change(&mut state, &TableChange::Drain(names("a")), 300);
    assert_eq!(past(&state, 400), [(vec![1, 1, 1], 900), (vec![1, 1, 0], 600)]);
    assert_eq!(past(&state, 1000), [(vec![1, 1, 1], 300)]);
    assert_eq!([400, 1300].map(|now| state.table.looks_back_to("a", now)), [900, 0]);
    change(&mut state, &TableChange::Remove(names("a")), 500);
    assert_eq!(past(&state, 500), [(vec![1, 0], 500)]);
}

#[test]
fn past_the_limit_the_tables_that_were_in_force_longest_are_kept() {
    let mut state = fleet("a");
    for (at, name) in (0..).zip(names("bcdefghijklmnopqrstuvwxyz")) {
        change(&mut state, &TableChange::Add(vec![name]), if at < 20 { at } else { at + 500 });
    }
    let sizes: Vec<u32> = past(&state, 600).iter().map(|own| own.0.iter().sum()).collect();
    assert!(sizes.len() == MAX_LAYOUTS && sizes.contains(&1) && sizes.contains(&21), "{sizes:?}");
}

#[test]
fn a_change_of_spans_is_looked_back_over_and_keeps_its_stored_form() {
    let mut state = fleet("a");
    change(&mut state, &TableChange::ShortSpans(false), 5);
    let routes = state.table.routes_at(5);
    assert_eq!((routes.spans, routes.past[0].spans), (Spans::Long, Spans::Short));
    let stored = r#""term":2,"past":[{"has_short_spans":true,"weights":{"a":1},"until":1005}]}"#;
    assert!(String::from_utf8(state.encode()).unwrap().contains(stored));
    assert_eq!(FleetState::decode(&state.encode()), Ok(state));
}

#[test]
fn an_invalidation_is_kept_only_if_nodes_have_merely_gone_down_since() {
    let mut state = fleet("ab");
    change(&mut state, &TableChange::Add(names("c")), 0);
    let (identity, keys) = (CacheIdentity::opaque("acme", "m"), vec![BlockKey([7; 32])]);
    let deferral = Deferral { identity, node: "b".into(), epoch: state.table.epoch, keys };
    for (is_down, is_kept) in [(true, true), (false, false)] {
        let mut next = Table { epoch: state.table.epoch + 1, ..state.table.clone() };
        next.members[2].is_down = is_down;
        publish(&mut state, next, 0);
        assert_eq!(state.defer(&deferral, 0).is_ok(), is_kept);
    }
}
