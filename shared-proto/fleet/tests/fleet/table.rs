//! An operator's changes to the table.

use std::collections::BTreeMap;

use kvdock_fleet::TableChange::{Add, Drain, Remove, Rollback};
use kvdock_fleet::{DEFAULT_TENANT, FleetState, TableChange};

use crate::{fleet, names, reports, serving};

fn publish(state: &mut FleetState) {
    state.table = state.next_table().clone();
    state.pending = None;
}

fn make(state: &mut FleetState, change: TableChange, salt: u64) {
    state.change_table(&change, &reports("abcd"), salt).unwrap();
    publish(state);
}

#[test]
fn only_the_first_table_is_published_at_once() {
    let mut state = fleet("ab");
    assert_eq!((state.table.epoch, &state.pending), (1, &None));
    state.change_table(&Drain(names("a")), &reports("ab"), 0).unwrap();
    assert_eq!((&state.table, state.next_table().epoch), (&fleet("ab").table, 2));
    assert_eq!((serving(&state), state.next_table().members.len()), ("b".into(), 2));
}

#[test]
fn a_change_that_is_refused_leaves_the_state() {
    let mut reports = reports("abc");
    reports.get_mut("c").unwrap().address = "a:7".into();
    for (change, why) in [
        (Add(names("x")), "no such node"),
        (Drain(names("c")), "no such node"),
        (Remove(names("x")), "no such node"),
        (Add(names("c")), "one address"),
        (Drain(names("ab")), "no node would hold blocks"),
        (Remove(names("ab")), "no node would hold blocks"),
        (Rollback(1), "no change to roll back"),
        (Rollback(2), "has just changed"),
    ] {
        let mut state = fleet("ab");
        let refused = state.change_table(&change, &reports, 0).unwrap_err();
        assert!(refused.0.contains(why) && state == fleet("ab"), "{change:?}: {refused}");
    }
}

#[test]
fn a_node_keeps_its_blocks_through_a_drain_and_not_through_a_removal() {
    let salt = |state: &FleetState| state.salt("a", DEFAULT_TENANT);
    for (leave, keeps) in [(Drain(names("a")), true), (Remove(names("a")), false)] {
        for come_back in [Add(names("a")), Rollback(2)] {
            let mut state = fleet("ab");
            make(&mut state, leave.clone(), 11);
            make(&mut state, come_back, 12);
            assert_eq!((state.table.epoch, serving(&state).len()), (3, 2));
            assert_eq!(salt(&state) == salt(&fleet("ab")), keeps);
        }
    }
}

#[test]
fn an_epoch_names_one_table_and_a_repeated_change_does_nothing() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut state, mut tables) = (fleet("ab"), BTreeMap::new());
        for _ in 0..40 {
            let named = names(["a", "b", "c", "ad", "bc"][rng.usize(..5)]);
            let rollback = Rollback(state.next_table().epoch);
            let changes = [Add(named.clone()), Drain(named.clone()), Remove(named), rollback];
            let change = &changes[rng.usize(..4)];
            let _ = state.change_table(change, &reports("abcd"), rng.u64(..));
            let once = state.clone();
            let _ = state.change_table(change, &reports("abcd"), rng.u64(..));
            assert_eq!(state, once, "seed {seed}: {change:?}");
            let table = state.next_table();
            assert_eq!(tables.entry(table.epoch).or_insert(table.clone()), table, "seed {seed}");
            if rng.bool() {
                publish(&mut state);
            }
        }
    }
}

#[test]
fn epochs_run_out_and_do_not_wrap() {
    let mut state = fleet("ab");
    state.table.epoch = u64::MAX;
    assert!(state.change_table(&Drain(names("a")), &reports("ab"), 0).is_err());
}
