//! The changes that an operator makes to a fleet's state.

use kvdock_fleet::{FleetState, Limits, TableChange, TenantChange};

use super::context::Context;
use super::plan::{Fault, MODELS, TENANTS, name, token};
use super::store::Store;

const TIGHT: Limits = Limits {
    guaranteed: None,
    cap: None,
    bytes_per_s: Some(300_000),
    connections: Some(1),
    bytes_in_flight: Some(2000),
    max_age: None,
};

pub fn declare_tenants(store: &mut Store, context: &mut Context) {
    let mut state = FleetState::default();
    (0..TENANTS.len()).for_each(|tenant| state.declare(&token(tenant), Limits::default()));
    store.swap(state, context);
}

pub fn turn(store: &mut Store, context: &mut Context) {
    if store.out_until > context.now {
        return;
    }
    let changes = [
        (Fault::Add, TableChange::Add as fn(_) -> _),
        (Fault::Drain, TableChange::Drain),
        (Fault::Remove, TableChange::Remove),
    ];
    for (fault, change) in changes {
        if context.strikes(fault) {
            let count = 1 + context.below(context.plan.nodes.div_ceil(3));
            let names = (0..count).map(|_| name(context.below(context.plan.nodes))).collect();
            change_table(&change(names), store, context);
        }
    }
    if context.strikes(Fault::Spans) {
        change_table(&TableChange::ShortSpans(context.rng.bool()), store, context);
    }
    if context.strikes(Fault::Rollback) {
        change_table(&TableChange::Rollback(store.view.state.next_table().epoch), store, context);
    }
    if context.strikes(Fault::Purge) {
        let tenant = context.below(TENANTS.len());
        let model = context.rng.bool().then(|| context.below(MODELS.len()));
        purge(tenant, model, store, context);
    }
    if context.strikes(Fault::Limit) {
        match context.rng.bool() {
            true => change_tenant(1, &TenantChange::Set { limits: TIGHT }, store, context),
            false => lift_limits(store, context),
        }
    }
}

pub fn purge(tenant: usize, model: Option<usize>, store: &mut Store, context: &mut Context) {
    let (name, salt) = (model.map(|model| MODELS[model].into()), context.rng.u64(..));
    let change = TenantChange::Purge { model: name, ids: Vec::new(), salt };
    change_tenant(tenant, &change, store, context);
    context.oracle.operator_purges(tenant, model);
}

pub fn lift_limits(store: &mut Store, context: &mut Context) {
    let none = Some(0);
    let limits = Limits { bytes_per_s: none, connections: none, bytes_in_flight: none, ..TIGHT };
    change_tenant(1, &TenantChange::Set { limits }, store, context);
}

/// One that is refused changes nothing.
pub fn change_table(change: &TableChange, store: &mut Store, context: &mut Context) {
    let mut state = FleetState::clone(&store.view.state);
    let made = state.change_table(change, &store.view.reports, context.rng.u64(..));
    if made.is_ok() && state != *store.view.state {
        store.swap(state, context);
    }
}

fn change_tenant(tenant: usize, change: &TenantChange, store: &mut Store, context: &mut Context) {
    let mut state = FleetState::clone(&store.view.state);
    state.change_tenant(TENANTS[tenant], change, &token(0), 0).expect("the change is valid");
    store.swap(state, context);
}
