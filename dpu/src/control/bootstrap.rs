//! Settles the fleet state that a node starts from, and whether its stores can still be trusted.

use std::net::SocketAddr;
use std::sync::Arc;

use kvdock_core::{Selector, ShardConfig, TenantConfig};
use kvdock_fleet::{DEFAULT_TENANT, FleetState, Limits, PurgeSalts, Table};
use kvdock_history::Stamp;

use super::etcd::Etcd;
use super::own_run::stamp_of;
use super::plane::{PlaneParts, report_id};
use super::salts::{clear_own_salts, own_salts};
use super::tenants::{self, Room};
use super::{member, peers, routes_file};
use crate::common::{runtime, wall_time};
use crate::config::{Config, EtcdSettings, Fleet};
use crate::storage::data_dir::DataDir;
use crate::storage::device_history::Past;
use crate::storage::{FleetView, Inheritance};

#[derive(Debug)]
pub(crate) struct Bootstrap {
    config: Config,
    data_dir: Arc<DataDir>,
    name: String,
    address: String,
    etcd: Option<Etcd>,
    saved: FleetState,
    state: FleetState,
    missed_purges: Vec<(String, Selector)>,
    known_start: u32,
    held_salt: Option<u64>,
    /// Whether the history is about to rely on a state that the data directory lacks.
    is_unsaved: bool,
}

impl Bootstrap {
    /// Reads the fleet's state, and resets the node's history in `past` unless that leads up to
    /// this start. A new data directory goes on from its stores' `inheritance`, unless the fleet
    /// has recorded a later run.
    pub fn new(
        config: &Config,
        data_dir: Arc<DataDir>,
        bound: SocketAddr,
        past: &mut Past,
        inheritance: Option<Inheritance>,
    ) -> anyhow::Result<Self> {
        let (address, saved) = (config.fleet.advertised(bound), data_dir.fleet_state()?);
        let name = config.fleet.name.clone().unwrap_or(address.clone());
        let (inherited, known_start, salts) =
            inheritance.map_or((None, 0, None), |own| (Some(own.stamp), own.start, own.salts));
        if past.is_new {
            past.saved.history.start_over(inherited.filter(|_| salts.is_some()));
        } else if saved.fleet == 0 && saved.serial < past.saved.serial {
            tracing::warn!("{:?} is older than the node's last purge", data_dir.file("fleet"));
            past.saved.history.start_over(None);
        }
        let (state, missed_purges) = (FleetState::default(), Vec::new());
        let (config, etcd) = (config.clone(), None);
        let mut own = Self {
            config,
            data_dir,
            name,
            address,
            etcd,
            saved,
            state,
            missed_purges,
            known_start,
            held_salt: None,
            is_unsaved: past.is_new,
        };
        // If the node had peers, they may have replaced its blocks while it was away.
        let had_company = own.saved.table.members.len() > 1;
        let is_continuous = match &own.config.fleet.fleet.clone() {
            Fleet::Alone => {
                own.state = own.lone_state(salts)?;
                !had_company
            }
            Fleet::RoutesFile(path) => {
                own.follow_file(path, past.is_new, salts)?;
                !had_company || own.saved.fleet == 0
            }
            Fleet::Etcd(settings) => own.follow_etcd(settings, past, salts)?,
        };
        own.warn_of_surprises();
        let Self { state, saved, name, .. } = &own;
        let history = &mut past.saved.history;
        let last = state.runs.get(name).filter(|_| own.etcd.is_some());
        if let Some(last) = last.filter(|last| !is_continuous || !history.includes(stamp_of(last)))
        {
            // After a crash the stores know more of that run than the fleet does.
            let is_later = |own: &Stamp| own.run == last.id && own.position > last.position;
            history.start_over(Some(inherited.filter(is_later).unwrap_or(stamp_of(last))));
            own.known_start = last.start.max(own.known_start);
        } else if !is_continuous {
            history.start_over(None);
        } else {
            let old_name = own.old_name();
            let mut purged = Vec::new();
            for (tenant, old) in saved.tenants.iter().filter(|_| !past.is_new) {
                let selectors = match state.tenants.get(tenant) {
                    Some(new) if state.salt(name, tenant) == saved.salt(old_name, tenant) => {
                        Selector::of_purged_models(&old.model_salts, &new.model_salts).collect()
                    }
                    None if own.etcd.is_none() => Vec::new(),
                    _ => vec![Selector::All],
                };
                purged.extend(selectors.into_iter().map(|selector| (tenant.clone(), selector)));
            }
            let is_same_table = saved.fleet == state.fleet && state.table.epoch > 0;
            let member = saved.table.member(old_name).filter(|_| is_same_table);
            let held_salt = member.map_or(0, |member| member.salt);
            own.missed_purges = purged;
            own.held_salt = Some(held_salt).filter(|_| !history.stores.is_empty());
            // Salts that were inherited or upgraded count as a purge, so that their loss is noticed.
            if own.state.serial == 0
                && own.salts().is_some_and(|salts| salts != PurgeSalts::default())
            {
                (own.state.serial, own.is_unsaved) = (1, true);
            }
        }
        past.saved.serial = if own.etcd.is_some() { 0 } else { own.state.serial };
        Ok(own)
    }

    pub(super) fn into_parts(self) -> PlaneParts {
        let Self { config, data_dir, name, address, etcd, saved, state, held_salt, .. } = self;
        PlaneParts { config, data_dir, name, address, etcd, saved, state, held_salt }
    }

    /// The node's name in the table that it saved last.
    fn old_name(&self) -> &str {
        match &self.saved.table.members[..] {
            [only] if self.state.table.member(&only.name).is_none() => &only.name,
            _ => &self.name,
        }
    }

    /// The state of a node outside any fleet: no table, and the salts that its blocks are filed
    /// under.
    fn lone_state(&self, inherited: Option<PurgeSalts>) -> anyhow::Result<FleetState> {
        let mut state = self.own_tenants(Table::default())?;
        state.set_salts(inherited.unwrap_or_else(|| self.saved.salts(self.old_name(), 0)));
        Ok(state)
    }

    fn own_tenants(&self, table: Table) -> anyhow::Result<FleetState> {
        let FleetState { serial, tenants, retired, .. } = self.saved.clone();
        let mut state = FleetState { serial, table, tenants, ..FleetState::default() };
        declare(&mut state, &self.config, &self.data_dir)?;
        state.merge_retired(&retired);
        Ok(state)
    }

    fn follow_file(
        &mut self,
        path: &std::path::Path,
        is_new: bool,
        salts: Option<PurgeSalts>,
    ) -> anyhow::Result<()> {
        let listed = routes_file::read(path)?;
        let own = listed.members.iter().find(|member| member.address == self.address);
        if let Some(member) = own.filter(|_| self.config.fleet.name.is_none()) {
            self.name.clone_from(&member.name);
        }
        if salts.is_some() {
            clear_own_salts(&mut self.saved, &self.name);
        }
        let (old, look_back) = (&self.saved.table, self.config.fleet.look_back());
        let table =
            routes_file::succeed(path, old, listed, &self.name, salts.is_some(), look_back)?;
        self.state = self.own_tenants(table)?;
        if self.saved.fleet == 0 {
            self.state.runs.clone_from(&self.saved.runs);
        }
        salts.into_iter().for_each(|salts| self.state.set_salts(salts));
        let table = std::mem::replace(&mut self.state.table, self.saved.table.clone());
        peers::note_departures(&mut self.state, &table, &self.name);
        if table.member(&self.name).is_some()
            && (is_new || self.saved.table.member(&self.name).is_none())
        {
            peers::await_peers(&mut self.state, &self.name);
        }
        self.state.table = table;
        Ok(())
    }

    /// Takes the state from etcd. True if the node's saved past belongs to that fleet.
    fn follow_etcd(
        &mut self,
        settings: &EtcdSettings,
        past: &Past,
        salts: Option<PurgeSalts>,
    ) -> anyhow::Result<bool> {
        let (client, runtime) = (Etcd::new(settings)?, runtime()?);
        let first =
            || Ok(FleetState { retired: Default::default(), ..self.lone_state(salts.clone())? });
        let own = (&*self.name, report_id(&self.data_dir, &self.address));
        let found = runtime.block_on(member::first_state(&client, own, &self.saved, first));
        runtime.shutdown_background();
        // The first client's connections have ended with its runtime.
        self.etcd = Some(Etcd::new(settings)?);
        let has_founded;
        (self.state, has_founded) = found?;
        if has_founded {
            self.data_dir.save_fleet_state(&self.state, &self.saved)?;
        }
        Ok(has_founded || (self.saved.fleet == self.state.fleet && !past.is_new))
    }

    fn warn_of_surprises(&self) {
        if matches!(self.config.fleet.fleet, Fleet::Alone) && self.saved.table.epoch > 0 {
            tracing::warn!(
                "this node was in a fleet, and now serves alone, without the fleet's later purges \
                 and retirements; to rejoin, pass --etcd or --routes"
            );
        }
        let tenants = self.config.tenants.iter().map(|tenant| &tenant.name);
        for name in tenants.filter(|name| !self.state.tenants.contains_key(*name)) {
            tracing::warn!("the fleet has no tenant {name}; with etcd, use `kvdock tenant add`");
        }
    }
}

impl FleetView for Bootstrap {
    fn known_start(&self) -> u32 {
        self.known_start
    }

    fn missed_purges(&self) -> &[(String, Selector)] {
        &self.missed_purges
    }

    fn save_early(&self) -> anyhow::Result<()> {
        match self.is_unsaved {
            true => self.data_dir.save_fleet_state(&self.state, &self.saved),
            false => Ok(()),
        }
    }

    /// A name that is new to etcd has no right to a bucket that another node has used.
    fn may_inherit(&self) -> bool {
        self.etcd.is_none()
            || self.state.runs.contains_key(&self.name)
            || self.state.table.epoch == 0
    }

    fn tenants(&self, shard: &ShardConfig) -> Vec<TenantConfig> {
        tenants::configs(&self.state, &self.name, Room::of(shard), wall_time())
    }

    fn salts(&self) -> Option<PurgeSalts> {
        self.etcd.is_none().then(|| own_salts(&self.state, &self.name))
    }
}

/// Adds, changes and removes the tenants that the config file declares, to match that file.
fn declare(state: &mut FleetState, config: &Config, data_dir: &DataDir) -> anyhow::Result<()> {
    state.tenants.retain(|name, tenant| {
        if tenant.is_declared
            && name != DEFAULT_TENANT
            && config.tenants.iter().all(|listed| listed.name != *name)
        {
            (tenant.credentials, tenant.limits) = Default::default();
            // A tenant that was purged keeps its salts, or listing it again would bring its blocks
            // back.
            return tenant.salt != 0 || !tenant.model_salts.is_empty();
        }
        true
    });
    state.declare(&data_dir.token(DEFAULT_TENANT)?, Limits::default());
    for tenant in &config.tenants {
        state.check_name(&tenant.name)?;
        let cap = Some(if tenant.cap == u64::MAX { 0 } else { tenant.cap.max(1) });
        state.declare(
            &data_dir.token(&tenant.name)?,
            Limits { guaranteed: Some(tenant.guaranteed), cap, ..Limits::default() },
        );
    }
    Ok(())
}
