//! What the control plane's tasks share, and how a new state reaches the shards.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use kvdock_core::Membership;
use kvdock_fleet::admin::{Source, Status};
use kvdock_fleet::{FleetState, HANDOVER_MS, Report, Reports, Table, VERSION};
use kvdock_links::tls::ServerConfig;
use tokio::sync::{Mutex, Semaphore};

use super::audit::AuditLog;
use super::by_model::ShownNames;
use super::certificates::Ends;
use super::etcd::Etcd;
use super::models::Directory;
use super::own_run::OwnRun;
use super::peer_status::{Obstacle, PeerStatus};
use super::salts::own_salts;
use super::shards::Shards;
use super::tenants;
use crate::common::events::{BucketHealth, Event};
use crate::common::wall_time;
use crate::config::{Config, Fleet};
use crate::net::auth::AuthTable;
use crate::storage::data_dir::DataDir;

/// Each takes the memory of one block.
const SENDERS_AT_ONCE: usize = 4;

/// What the bootstrap has settled before any thread starts.
#[derive(Debug)]
pub(super) struct PlaneParts {
    pub config: Config,
    pub data_dir: Arc<DataDir>,
    pub name: String,
    pub address: String,
    pub etcd: Option<Etcd>,
    /// The state that the data directory has, and the one to serve.
    pub saved: FleetState,
    pub state: FleetState,
    /// The node's salt in the table when its stores' blocks were written. `None` if it has no stores.
    pub held_salt: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Plane {
    pub config: Config,
    name: RefCell<String>,
    pub shards: Shards,
    pub auth_table: AuthTable,
    pub etcd: Option<Etcd>,
    pub audit: RefCell<AuditLog>,
    pub run: OwnRun,
    pub models: RefCell<Directory>,
    pub shown_names: RefCell<ShownNames>,
    /// How often blocks were dropped unasked, by cause.
    pub emptied: RefCell<BTreeMap<&'static str, u64>>,
    pub has_lost_bucket: Cell<bool>,
    pub bucket_health: Cell<BucketHealth>,
    /// Why the node must not serve, if so. The shards learn of it with the next change of the
    /// state.
    pub obstacle: Cell<Option<Obstacle>>,
    pub peer_status: PeerStatus,
    /// Held while this node changes the state in etcd, so that it does not race itself.
    pub etcd_turn: Mutex<()>,
    /// Held while the shards take a state from etcd, so that no block leaves before they have the
    /// invalidations that it keeps for this node.
    pub follow_turn: Mutex<()>,
    /// How many other nodes are sending blocks.
    pub senders: Semaphore,
    pub admin_tls: RefCell<Option<Arc<ServerConfig>>>,
    /// When the certificates that the node serves hosts with end.
    pub tls_ends: RefCell<Ends>,
    /// With etcd: what the nodes last said, and whether it still answers.
    pub reports: RefCell<Reports>,
    pub is_current: Cell<bool>,
    /// The earliest time at which each tenant may change its own settings again.
    pub self_service_turns: RefCell<BTreeMap<String, Instant>>,
    address: String,
    data_dir: Arc<DataDir>,
    state: RefCell<Rc<FleetState>>,
    saved: RefCell<Rc<FleetState>>,
    /// Held while the state changes. The value is the epoch that the shards serve.
    turn: Mutex<u64>,
    next_expiry: Cell<u64>,
    /// As in [`PlaneParts`], until the node has found its place in a table.
    held_salt: Cell<Option<u64>>,
    ready: RefCell<Option<mpsc::Sender<anyhow::Result<()>>>>,
}

impl Plane {
    pub fn new(
        (parts, run, models): (PlaneParts, OwnRun, Directory),
        shards: Shards,
        auth_table: AuthTable,
        ready: mpsc::Sender<anyhow::Result<()>>,
    ) -> Self {
        let PlaneParts { config, data_dir, name, address, etcd, saved, state, held_salt } = parts;
        Self {
            audit: AuditLog::new(data_dir.file("audit.log")).into(),
            is_current: etcd.is_none().into(),
            state: Rc::new(state).into(),
            saved: Rc::new(saved).into(),
            next_expiry: u64::MAX.into(),
            ready: Some(ready).into(),
            held_salt: held_salt.into(),
            peer_status: PeerStatus::default(),
            run,
            models: models.into(),
            shown_names: RefCell::default(),
            emptied: RefCell::default(),
            has_lost_bucket: Cell::default(),
            bucket_health: Cell::default(),
            obstacle: Cell::default(),
            etcd_turn: Mutex::default(),
            follow_turn: Mutex::default(),
            senders: Semaphore::new(SENDERS_AT_ONCE),
            admin_tls: RefCell::default(),
            tls_ends: RefCell::default(),
            reports: RefCell::default(),
            self_service_turns: RefCell::default(),
            turn: Mutex::default(),
            config,
            name: name.into(),
            shards,
            auth_table,
            etcd,
            address,
            data_dir,
        }
    }

    pub fn name(&self) -> String {
        self.name.borrow().clone()
    }

    /// The node's name under the table `next`. A node that has no `--name`, and is not in the
    /// present table, takes the name that `next` has at its address.
    pub fn name_in(&self, next: &Table) -> String {
        let is_free =
            self.config.fleet.name.is_none() && self.state().table.member(&self.name()).is_none();
        let own = next.members.iter().find(|member| is_free && member.address == self.address);
        own.map_or_else(|| self.name(), |member| member.name.clone())
    }

    pub fn rename(&self, name: String) {
        self.name.replace(name);
    }

    pub fn state(&self) -> Rc<FleetState> {
        self.state.borrow().clone()
    }

    pub fn has_started(&self) -> bool {
        self.ready.borrow().is_none()
    }

    /// Tells the starting thread that the node is ready, or why it cannot start. Only the first
    /// call counts.
    pub fn announce(&self, outcome: anyhow::Result<()>) {
        if let Some(ready) = self.ready.take() {
            let _ = ready.send(outcome);
        }
    }

    /// Whether hosts can use the node.
    pub fn is_ready(&self) -> bool {
        let table = &self.state().table;
        let is_listed = table.epoch == 0 || table.member(&self.name()).is_some();
        self.has_started() && is_listed && self.obstacle.get().is_none()
    }

    pub fn take(&self, event: Event) {
        match event {
            Event::Refused(caller, details) => self.audit.borrow_mut().refusal(&caller, details),
            Event::Emptied(what, cause) => {
                *self.emptied.borrow_mut().entry(cause).or_default() += 1;
                let details = serde_json::json!({"what": what, "cause": cause});
                self.audit.borrow_mut().record("emptied", None, details);
            }
            Event::Erased(caller, cache_salts) => {
                self.audit.borrow_mut().erase(&caller, cache_salts)
            }
            Event::BucketLost => self.has_lost_bucket.set(true),
            Event::Bucket(health) => self.bucket_health.set(health),
            Event::Sighted(tenant, sighting) => self.models.borrow_mut().add(tenant, sighting),
        }
    }

    /// Logs and counts that the node has got a new salt, which puts all its blocks out of reach.
    pub fn note_succession(&self) {
        let what = format!("node {}", self.name());
        tracing::warn!(
            "the blocks of {what} are dropped, because its fleet has gone on without it: another \
             node has had its name, or it is new to the table under this name"
        );
        self.take(Event::Emptied(what, kvdock_history::Doubt::Forked.name()));
    }

    pub fn save_models(&self, is_last: bool) {
        self.models.borrow_mut().save(is_last, |tenant| self.state().tenants.contains_key(tenant));
    }

    pub fn report(&self) -> Report {
        let state = self.state();
        let weight = self.etcd.as_ref().and_then(|etcd| etcd.settings.weight);
        Report {
            id: report_id(&self.data_dir, &self.address),
            address: self.address.clone(),
            weight: weight.map_or(self.shards.weight, Into::into),
            shards: self.shards.room.shards,
            version: env!("CARGO_PKG_VERSION").into(),
            epoch: state.table.epoch,
            stopped_for: 0,
            serial: state.serial,
            format: VERSION,
        }
    }

    pub fn status(&self) -> Status {
        let (state, own) = (self.state(), Reports::from([(self.name(), self.report())]));
        let (source, reports) = match self.config.fleet.fleet {
            Fleet::Alone => (Source::Alone, own),
            Fleet::RoutesFile(_) => (Source::RoutesFile, own),
            Fleet::Etcd(_) => (Source::Etcd, self.reports.borrow().clone()),
        };
        let (table, pending) = (state.table.clone(), state.pending.clone());
        Status {
            node: self.name(),
            source,
            is_current: self.is_current.get(),
            table,
            pending,
            reports,
            obstacle: self.obstacle.get().map(|obstacle| obstacle.to_string()),
            handover: None,
        }
    }

    /// Changes the state of a node that has no etcd. It is saved first, so that nothing is served
    /// that a restart would not find.
    pub async fn change_locally(
        &self,
        change: impl FnOnce(&mut FleetState) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut epoch = self.turn.lock().await;
        let (old, name) = (self.state(), self.name());
        let mut next = FleetState::clone(&old);
        change(&mut next)?;
        let salts = own_salts(&next, &name);
        let has_new_salts = salts != own_salts(&old, &name);
        next.serial += u64::from(has_new_salts);
        let next = Rc::new(next);
        self.save(&next)?;
        self.install(next.clone(), &mut epoch).await;
        if has_new_salts {
            self.run.spread_salts(&salts, next.serial).await;
        }
        Ok(())
    }

    /// Serves a state that came from etcd. The saved copy is only there to restore an etcd that has
    /// lost it.
    pub async fn adopt(&self, next: Rc<FleetState>) -> anyhow::Result<()> {
        self.install(next.clone(), &mut *self.turn.lock().await).await;
        self.save(&next)
    }

    pub async fn expire_credentials(&self) {
        if wall_time() >= self.next_expiry.get() {
            let mut epoch = self.turn.lock().await;
            self.install(self.state(), &mut epoch).await;
        }
    }

    /// Stops the present epoch's writes, and lets its reads finish.
    pub async fn begin_handover(&self) {
        self.shards
            .ask(|worker| worker.server.with_shard(|shard| shard.begin_handover(HANDOVER_MS)))
            .await;
    }

    pub async fn has_finished_reads(&self) -> bool {
        !self.shards.ask(|worker| worker.server.shard().has_finished_reads()).await.contains(&false)
    }

    fn save(&self, next: &Rc<FleetState>) -> anyhow::Result<()> {
        self.data_dir.save_fleet_state(next, &self.saved.borrow())?;
        self.saved.replace(next.clone());
        Ok(())
    }

    async fn install(&self, next: Rc<FleetState>, epoch: &mut u64) {
        let (now, is_member) = (wall_time(), next.table.member(&self.name()).is_some());
        let salt = next.table.member(&self.name()).map_or(0, |member| member.salt);
        match self.held_salt.take() {
            Some(held) if held != salt => self.note_succession(),
            held => self.held_salt.set(held.filter(|_| !is_member)),
        }
        let mut configs = tenants::configs(&next, &self.name(), self.shards.room, now);
        if self.obstacle.get().is_some() {
            configs.iter_mut().for_each(|tenant| tenant.credentials.clear());
        }
        let routes = (next.table.epoch > *epoch).then(|| Arc::new(next.table.routes_at(now)));
        let position = next.table.members.iter().position(|member| member.name == self.name());
        let (term, shares_purges) = (next.table.term, self.etcd.is_some());
        let membership = position.map(|position| Membership { position, term, shares_purges });
        let is_new = routes.is_some();
        self.shards
            .ask(move |worker| {
                if let Some(routes) = &routes {
                    worker.server.with_shard(|shard| shard.adopt(routes.clone(), membership));
                }
                worker.server.with_shard(|shard| tenants::install(shard, &configs));
            })
            .await;
        let live = || {
            next.tenants
                .values()
                .flat_map(|tenant| &tenant.credentials)
                .filter(|own| own.is_live(now) && self.obstacle.get() != Some(Obstacle::Refused))
        };
        self.auth_table.lock().tokens =
            live().map(|own| (own.token.id(), own.token.clone())).collect();
        self.next_expiry.set(live().filter_map(|own| own.grant.expires).min().unwrap_or(u64::MAX));
        if is_new {
            *epoch = next.table.epoch;
            tracing::info!(epoch, nodes = next.table.members.len(), name = %self.name(), is_member, "route table");
        }
        self.state.replace(next);
    }
}

/// The id in the node's reports. It is the same at each start, so that the node does not take its
/// own last report for a rival's.
pub(super) fn report_id(data_dir: &DataDir, address: &str) -> u64 {
    let (host, path) = (rustix::system::uname(), data_dir.file(""));
    let place =
        [host.nodename().to_bytes(), path.as_os_str().as_encoded_bytes(), address.as_bytes()];
    crc32fast::hash(&place.join(&0)).into()
}
