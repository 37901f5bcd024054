//! The stored forms. A failure here strands a running fleet's state.

use kvdock_fleet::{DEFAULT_TENANT, FleetState, Limits, Run, TableChange, TenantChange};
use kvdock_proto::{BlockKey, CacheIdentity, Deferral};

use crate::{fleet, names, operator, reports};

const V1: &str = include_str!("state-v1.json");

#[test]
fn the_state_matches_its_published_form() {
    let mut state = FleetState { fleet: 9, serial: 3, ..fleet("ab") };
    state.table.members.iter_mut().for_each(|member| member.salt = 10);
    state.table.has_short_spans = false;
    state.change_table(&TableChange::Drain(names("b")), &reports("ab"), 0).unwrap();
    let limits = Limits { cap: Some(4096), ..Limits::default() };
    state.change_tenant(DEFAULT_TENANT, &TenantChange::Set { limits }, &operator(), 0).unwrap();
    state.tenants.get_mut(DEFAULT_TENANT).unwrap().model_salts.insert("m".into(), u64::MAX);
    assert_eq!(String::from_utf8(state.encode()).unwrap(), V1.replace([' ', '\n'], ""));
    assert_eq!(FleetState::decode(V1.as_bytes()), Ok(state));
}

#[test]
fn another_version_or_damage_is_refused_and_no_secret_is_quoted() {
    let refusal = |text: String| FleetState::decode(text.as_bytes()).unwrap_err().0;
    assert!(refusal(V1.replace("\"version\": 1", "\"version\": 3")).contains("newer kvdockd"));
    let misplaced = refusal(V1.replace("\"serial\": 3", "\"serial\": \"0101010101\""));
    assert!(misplaced.contains("damaged") && !misplaced.contains("0101"), "{misplaced}");
    assert!(!format!("{:?}", fleet("a")).contains("0101"));
}

fn with_a_run_and_a_deferral() -> FleetState {
    let mut state = FleetState::decode(V1.as_bytes()).unwrap();
    let run = Run { history: 1, id: 2, position: 3, start: 4, has_stopped: true, ..Run::default() };
    state.record_run("a", run).tenant_salts.insert("acme".into(), 5);
    let (identity, keys) = (CacheIdentity::opaque("acme", "m"), vec![BlockKey([7; 32])]);
    state.defer(&Deferral { identity, node: "b".into(), epoch: 9, keys }, 0).unwrap();
    state
}

#[test]
fn runs_and_deferrals_match_their_published_form() {
    const V2: &str = include_str!("state-v2.json");
    let state = with_a_run_and_a_deferral();
    assert_eq!(String::from_utf8(state.encode()).unwrap(), V2.replace([' ', '\n'], ""));
    assert_eq!(FleetState::decode(V2.as_bytes()), Ok(state));
}

#[test]
fn a_state_of_any_size_is_paged_and_a_purge_changes_few_pages() {
    let mut state = fleet("ab");
    let purge = |state: &mut FleetState, number: u64| {
        let (model, ids) = (Some(format!("model {number}")), Vec::new());
        let change = TenantChange::Purge { model, ids, salt: u64::MAX - number };
        state.change_tenant(DEFAULT_TENANT, &change, &operator(), 0).unwrap();
    };
    (0..10_000).for_each(|number| purge(&mut state, number));
    let (root, mut pages) = state.to_pages();
    assert!(state.encode().len() > 1 << 20 && pages.values().all(|page| page.len() < 300 << 10));
    assert_eq!(FleetState::from_pages(&root, &pages).as_ref(), Ok(&state));
    purge(&mut state, 10_000);
    assert!(state.to_pages().1.keys().filter(|name| !pages.contains_key(*name)).count() <= 6);
    pages.pop_first();
    assert!(FleetState::from_pages(&root, &pages).unwrap_err().0.contains("missing"));
}

#[test]
fn too_many_deferrals_cost_only_the_tenant_with_the_most_on_that_node() {
    let mut state = with_a_run_and_a_deferral();
    let salts = |state: &FleetState| {
        [("a", DEFAULT_TENANT), ("b", "acme"), ("b", DEFAULT_TENANT)]
            .map(|(node, tenant)| state.salt(node, tenant))
    };
    let before = salts(&state);
    let (identity, keys) =
        (CacheIdentity::opaque(DEFAULT_TENANT, "m"), vec![BlockKey([1; 32]); 1020]);
    let deferral = Deferral { identity, node: "b".into(), epoch: 9, keys };
    let losers: Vec<_> = (0..128).map(|_| state.defer(&deferral, 77).unwrap()).collect();
    assert_eq!(losers.iter().position(Option::is_some), Some(127));
    assert_eq!(losers[127], Some(("b".into(), DEFAULT_TENANT.into())));
    assert_eq!((salts(&state), state.missed.len()), ([before[0], before[1], before[2] ^ 77], 1));
}
