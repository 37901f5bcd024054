//! What nodes do unasked.

use kvdock_fleet::{FleetState, HANDOVER_MS, Reconciler, Reports, TableChange};

use crate::{fleet, names, reports, serving};

const RESERVE_MS: u64 = 5000;

/// When a reconciler that got in touch at zero, and looks from `start` on, first has something to write.
fn first_change(state: &FleetState, reports: &Reports, start: u64) -> Option<(u64, FleetState)> {
    let mut reconciler = Reconciler::new(0, RESERVE_MS);
    let mut times = (start..start + 3 * RESERVE_MS).step_by(100);
    times.find_map(|now| Some((now, reconciler.review(state, reports, now, 0..1)?)))
}

#[test]
fn a_table_is_published_once_all_have_stopped_or_before_any_serves_again() {
    let (mut state, mut reports) = (fleet("ab"), reports("abcd"));
    state.change_table(&TableChange::Add(names("c")), &reports, 0).unwrap();
    for name in ["a", "b", "c"] {
        let (at, _) = first_change(&state, &reports, 0).unwrap();
        assert!((1..HANDOVER_MS).contains(&at), "it was published at {at} ms");
        reports.get_mut(name).unwrap().stopped_for = 2;
    }
    let (at, next) = first_change(&state, &reports, 0).unwrap();
    let mut published = state.pending.unwrap();
    published.follow(&state.table, 0..1);
    assert_eq!((at, next.table, next.pending), (0, published, None));
}

#[test]
fn an_absent_node_is_routed_around_after_a_grace_and_until_it_is_back() {
    assert_eq!(first_change(&fleet("ab"), &reports("b"), 0).unwrap().0, RESERVE_MS);
    let (at, mut state) = first_change(&fleet("ab"), &reports("b"), 9000).unwrap();
    assert_eq!((at, serving(&state)), (9500, "b".into()));
    state.table = state.pending.take().unwrap();
    assert_eq!(first_change(&state, &reports("b"), 0), None);

    let mut reports = reports("ab");
    reports.get_mut("a").unwrap().address = "moved:7".into();
    let (_, state) = first_change(&state, &reports, 0).unwrap();
    assert_eq!((&*serving(&state), &*state.next_table().members[0].address), ("ab", "moved:7"));
}

#[test]
fn the_last_node_is_waited_for() {
    assert_eq!(first_change(&fleet("a"), &reports("x"), 0), None);
}

#[test]
fn a_node_at_an_absent_nodes_address_holds_up_no_other_news() {
    let (state, mut reports) = (fleet("abcd"), reports("bc"));
    reports.get_mut("b").unwrap().address = state.table.members[0].address.clone();
    assert_eq!(serving(&first_change(&state, &reports, 0).unwrap().1), "c");
}
