mod past;
mod reconciler;
mod stored;
mod table;
mod tenants;

use kvdock_fleet::{DEFAULT_TENANT, FleetState, Limits, Report, Reports, TableChange};
use kvdock_proto::Token;

fn operator() -> Token {
    Token::new(DEFAULT_TENANT, [1; 32]).unwrap()
}

/// Each letter is a node's name.
fn names(letters: &str) -> Vec<String> {
    letters.chars().map(Into::into).collect()
}

fn reports(letters: &str) -> Reports {
    let report = |name| Report { address: format!("{name}:7"), weight: 1, ..Report::default() };
    names(letters).into_iter().map(|name| (name.clone(), report(name))).collect()
}

/// At epoch 1.
fn fleet(letters: &str) -> FleetState {
    let mut state = FleetState::default();
    state.declare(&operator(), Limits::default());
    state.change_table(&TableChange::Add(names(letters)), &reports(letters), 10).unwrap();
    state
}

/// The nodes that get blocks under the newest table.
fn serving(state: &FleetState) -> String {
    let nodes = state.next_table().routes().nodes.into_iter();
    nodes.filter(|route| route.weight > 0).map(|route| route.name).collect()
}
