//! The purge salts of a node that has no etcd to keep them.
//!
//! A member's salt has two halves. The routes file gives the high one, as `joined`. The node draws
//! the low one itself when it rejoins, so that half has to be stored with its blocks.

use kvdock_fleet::{FleetState, PurgeSalts};

/// The half of a member's salt that the node draws itself.
pub(super) const OWN_SALT: u64 = u32::MAX as u64;

/// The salts to store beside the blocks of the node `name`, without the half that the file gives.
pub(super) fn own_salts(state: &FleetState, name: &str) -> PurgeSalts {
    state.salts(name, state.table.member(name).map_or(0, |member| member.salt & !OWN_SALT))
}

/// For a node that inherits salts: those include its own half already, which must not count twice.
pub(super) fn clear_own_salts(state: &mut FleetState, name: &str) {
    let members = state.table.members.iter_mut().filter(|member| member.name == name);
    members.for_each(|member| member.salt &= !OWN_SALT);
    state.runs.entry(name.into()).and_modify(|run| run.salt = 0);
}
