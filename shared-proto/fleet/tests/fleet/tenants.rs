//! Changes to tenants and their credentials.

use std::collections::BTreeSet;

use kvdock_fleet::TenantChange::{self, Add, Purge, Retire, Rotate, Set};
use kvdock_fleet::{DEFAULT_TENANT, FleetState, Grant, Limits, Right, model_ids};
use kvdock_proto::Token;

use crate::{fleet, operator};

const NOW: u64 = 1000;

fn grant() -> Grant {
    Grant { rights: [Right::Read, Right::Write].into(), ..Grant::default() }
}

fn add(grant: Grant, nonce: u8) -> TenantChange {
    Add { limits: Limits::default(), grant, nonce: [nonce; 32] }
}

fn token(nonce: u8) -> Token {
    operator().derive("acme", &[nonce; 32]).unwrap()
}

fn make(state: &mut FleetState, change: &TenantChange) {
    state.change_tenant("acme", change, &operator(), NOW).unwrap();
}

fn with_acme() -> FleetState {
    let mut state = fleet("a");
    make(&mut state, &add(grant(), 1));
    state
}

fn rotate(old_expires: u64, expires: Option<u64>) -> TenantChange {
    Rotate { credential: None, old_expires, expires, nonce: [2; 32] }
}

fn purge(model: Option<&str>, salt: u64) -> TenantChange {
    Purge { model: model.map(Into::into), ids: Vec::new(), salt }
}

#[test]
fn a_repeated_change_does_nothing() {
    let limits = Limits { cap: Some(9), ..Limits::default() };
    for change in
        [add(grant(), 2), Set { limits }, rotate(2000, None), purge(None, 7), purge(Some("m"), 7)]
    {
        let mut state = with_acme();
        make(&mut state, &change);
        let once = state.clone();
        make(&mut state, &change);
        assert!(state == once && once != with_acme(), "{change:?}");
    }
}

#[test]
fn a_rotated_credential_keeps_all_rights_but_admin_until_it_expires() {
    let (mut state, all) = (fleet("a"), BTreeSet::from([Right::Read, Right::Write, Right::Admin]));
    make(&mut state, &add(Grant { rights: all.clone(), ..grant() }, 1));
    make(&mut state, &rotate(2000, None));
    let rights = |nonce, now| Some(state.credential(&token(nonce), now)?.grant.rights.clone());
    assert_eq!([rights(1, 1999), rights(1, 2000)], [Some(grant().rights), None]);
    assert_eq!(rights(2, u64::MAX), Some(all));
}

#[test]
fn a_credential_ends_at_its_expiry_and_a_rotation_does_not_extend_it() {
    let mut state = fleet("a");
    make(&mut state, &add(Grant { expires: Some(1500), ..grant() }, 1));
    make(&mut state, &rotate(2000, None));
    for nonce in [1, 2] {
        let is_live = |now| state.credential(&token(nonce), now).is_some();
        assert_eq!([1499, 1500].map(is_live), [true, false]);
    }
}

#[test]
fn a_limit_stays_until_it_is_lifted() {
    let (mut state, none) = (with_acme(), Limits::default());
    make(&mut state, &Set { limits: Limits { cap: Some(9), connections: Some(3), ..none } });
    make(&mut state, &Set { limits: Limits { cap: Some(0), ..none } });
    assert_eq!(state.tenants["acme"].limits, Limits { connections: Some(3), ..none });
}

#[test]
fn changes_that_make_no_sense_are_refused() {
    let limits = Limits { guaranteed: Some(2), cap: Some(1), ..Limits::default() };
    let own = Some(operator().id().to_string());
    for (tenant, change, why) in [
        (DEFAULT_TENANT, Retire { credential: None }, "lock the operators out"),
        (DEFAULT_TENANT, Retire { credential: own.clone() }, "lock the operators out"),
        (DEFAULT_TENANT, rotate(2000, Some(3000)), "lock the operators out"),
        ("acme", Retire { credential: own }, "no credential with that id"),
        ("acme", Set { limits }, "more than its cap"),
        ("acme", add(Grant::default(), 2), "needs some right"),
        ("acme", add(Grant { expires: Some(NOW), ..grant() }, 2), "expired already"),
        ("acme", purge(Some("a\nb"), 7), "control character"),
        ("Acme", add(grant(), 2), "lower case"),
        ("nobody", Set { limits }, "no tenant"),
    ] {
        let refused = with_acme().change_tenant(tenant, &change, &operator(), NOW).unwrap_err();
        assert!(refused.0.contains(why), "{change:?}: {refused}");
    }
}

#[test]
fn a_name_that_is_used_again_has_another_salt() {
    let mut state = with_acme();
    make(&mut state, &Retire { credential: None });
    make(&mut state, &add(grant(), 2));
    assert!(state.credential(&token(1), NOW).is_none());
    assert_ne!(state.tenants["acme"].salt, with_acme().tenants["acme"].salt);
}

/// Each purge is made twice.
#[test]
fn a_model_never_has_an_earlier_salt_again() {
    let (mut state, mut rng) = (with_acme(), fastrand::Rng::with_seed(0));
    state.tenants.get_mut("acme").unwrap().salt = 0;
    let salt_of = |state: &FleetState, model: &str| {
        let tenant = &state.tenants["acme"];
        tenant.salt ^ tenant.model_salts.get(&model_ids(model)[1]).unwrap_or(&0)
    };
    let mut seen = BTreeSet::from([0]);
    for model in (0..400).map(|number| format!("model {number}")) {
        let purge = purge(Some(&model), rng.u64(..));
        (0..2).for_each(|_| make(&mut state, &purge));
        assert!(seen.insert(salt_of(&state, &model)), "{model}");
    }
    assert_eq!(salt_of(&state, "never purged"), 0);
}

#[test]
fn what_has_expired_stays_so_under_a_longer_maximum_age() {
    let mut state = with_acme();
    let steps = [
        (100, None),
        (50, None),
        (200, Some(950)),
        (0, Some(950)),
        (10, Some(950)),
        (0, Some(990)),
    ];
    for (age, expired_through) in steps {
        make(&mut state, &Set { limits: Limits { max_age: Some(age), ..Limits::default() } });
        let stored = FleetState::decode(&state.encode()).unwrap();
        assert_eq!(stored.tenants["acme"].expired_through, expired_through);
    }
    assert!(state.encode().starts_with(br#"{"version":2"#));
}
