//! A node's stores, which are its flash devices and its bucket, and its data directory. Only this
//! folder touches them.
//!
//! A start [finds](Stores::find) the stores, has the node's history judge whether each is current,
//! and [opens](Stores::open) them. Nothing is written until every check has passed. It knows
//! nothing of the shards' threads, and of the fleet only what a [`FleetView`] tells it.

pub(crate) mod data_dir;
pub(crate) mod device_history;
pub mod flash;
pub(crate) mod recorder;
pub(crate) mod s3;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use kvdock_cold::{Bytes, LastUse};
use kvdock_core::flash::{Label, Missed};
use kvdock_core::{Backing, Invalidation, Selector, ShardConfig, TenantConfig};
use kvdock_fleet::PurgeSalts;
use kvdock_history::{Bequest, Doubt, Stamp, Store};
use kvdock_proto::size;
use tokio::sync::mpsc::UnboundedSender;

use crate::common::doorbell::Doorbell;
use crate::common::events::Reporter;
use crate::common::{random_id, runtime};
use crate::config::budget::Budget;
use crate::config::layout;
use crate::config::{Config, FlashSettings, Keep};
use crate::storage::data_dir::DataDir;
use crate::storage::device_history::{DeviceHistory, Past, flash_name};
use crate::storage::flash::{Devices, Survey, UsedDevice, describe};
use crate::storage::recorder::{NewSalts, Recorder, ShardPort, Stamps, note};
use crate::storage::s3::S3;

/// How long a node's very first start waits for its bucket's purge salts.
const TIME_FOR_SALTS: Duration = Duration::from_secs(3);

/// The stores, as a start finds them.
#[derive(Debug)]
pub(crate) struct Stores {
    flash: Option<(Devices, Survey)>,
    bucket: Option<S3>,
}

/// What a node's threads start from.
#[derive(Debug)]
pub(crate) struct Storage {
    pub shards: Vec<(ShardConfig, TierParts, Doorbell)>,
    /// `None` on a node that has never had a store.
    pub recorder: Option<(Recorder, UnboundedSender<NewSalts>)>,
    pub device_history: Arc<DeviceHistory>,
    pub start: u32,
}

/// What a shard's thread needs to reach the stores.
#[derive(Debug)]
pub(crate) struct TierParts {
    pub flash: Option<Devices>,
    pub in_use: Vec<UsedDevice>,
    pub recorder: Option<ShardPort>,
    pub device_history: Arc<DeviceHistory>,
}

/// What a node with a new data directory learns from stores that an earlier node has used.
#[derive(Debug)]
pub(crate) struct Inheritance {
    /// The latest point of that node's history that the stores have seen.
    pub stamp: Stamp,
    /// That node's count of starts.
    pub start: u32,
    /// `None` if a fleet keeps them, or they did not fit in a device's label.
    pub salts: Option<PurgeSalts>,
}

/// What the stores need to know of the node's fleet as they are opened. The control plane answers.
pub(crate) trait FleetView {
    /// The tenants, each with its share of a shard like this one.
    fn tenants(&self, shard: &ShardConfig) -> Vec<TenantConfig>;
    /// The count of starts of the node whose place this one takes, or zero.
    fn known_start(&self) -> u32;
    /// The purges that were made while the node was not running, with their tenants.
    fn missed_purges(&self) -> &[(String, Selector)];
    /// The purge salts to store beside the node's blocks. `None` if etcd keeps them.
    fn salts(&self) -> Option<PurgeSalts>;
    /// Whether the node may take over a bucket that another node has used.
    fn may_inherit(&self) -> bool;
    /// Saves what the history is about to rely on, so that a start that fails later loses no salts.
    fn save_early(&self) -> anyhow::Result<()>;
}

impl Stores {
    pub fn find(config: &Config) -> anyhow::Result<Self> {
        let bucket = config.cold.as_ref().map(S3::new).transpose()?;
        let devices = config.flash.as_ref().map(|flash| open_devices(flash, config)).transpose()?;
        let survey = devices.as_ref().map(Survey::new).transpose()?;
        Ok(Self { flash: devices.zip(survey), bucket })
    }

    /// For a new data directory: the latest point that any of the stores has seen.
    pub fn inheritance(&self, config: &Config) -> anyhow::Result<Option<Inheritance>> {
        let of_device = |(label, note): (&Label, &[u8])| {
            let (stamp, salts) = Stamp::decode(note)?;
            Some(Inheritance { stamp, start: label.start, salts: PurgeSalts::decode(salts).ok() })
        };
        let mut found: Vec<_> = self.labels().filter_map(of_device).collect();
        if let Some(LastUse { stamp, start, is_running, salts }) = last_use_of_bucket(config)?
            // A node that may still be running is no reason to give up another's flash.
            && (!is_running || found.iter().all(|own| own.stamp.history == stamp.history))
        {
            let salts = salts.and_then(|salts| PurgeSalts::decode(&salts).ok());
            found.push(Inheritance { stamp, start, salts });
        }
        Ok(found.into_iter().max_by_key(|own| (own.start, own.stamp.position, own.salts.is_some())))
    }

    pub fn open(
        mut self,
        (config, data_dir): (&Config, &DataDir),
        fleet: &impl FleetView,
        mut past: Past,
        reporter: &Reporter,
    ) -> anyhow::Result<Storage> {
        let shards = layout::count_shards(config, self.labels().next().map(|(own, _)| own.shards))?;
        let (history, starts) = (&mut past.saved.history, data_dir.starts()?);
        let is_later = |(label, note): (&Label, &[u8])| {
            Stamp::decode(note)
                .is_some_and(|(stamp, _)| history.is_overtaken(stamp, label.start, starts))
        };
        if self.labels().any(is_later) {
            history.start_over(None);
        }
        let verdicts = self.judge_devices(&past);
        let mut labels = Vec::new();
        if let (Some((_, survey)), Some(settings)) = (&self.flash, &config.flash) {
            let planned = survey.plan(settings, shards, |device| verdicts[&device].is_err())?;
            labels.extend((0..).zip(planned).filter_map(|(device, label)| Some((device, label?))));
        }
        let surveyed = labels.iter().filter_map(|&(device, label)| {
            Some((label, self.flash.as_mut()?.1.table_pages(device, &label)))
        });
        let surveyed: Vec<_> = surveyed.collect();
        let mut template = layout::template(config, shards, surveyed.clone())?;
        let is_cut = template
            .flash
            .as_ref()
            .is_some_and(|flash| surveyed.iter().any(|(label, pages)| !flash.keeps(label, *pages)));
        let Budget { huge_pages, heap, connections } = Budget::of(config, &template);
        let [huge_pages, heap, connections] = [huge_pages, heap, connections].map(size::format);
        tracing::info!(huge_pages, heap, connections, "the most memory that it takes");
        template.tenants = fleet.tenants(&template);
        let names: Vec<_> = template.tenants.iter().map(|tenant| tenant.name.clone()).collect();
        for name in &config.purged {
            let note = match names.contains(name) {
                true => "",
                false => ", which this node does not have; check its spelling",
            };
            tracing::warn!("purging tenant {name}{note}");
        }
        let warm_bytes = template.memory.arena_bytes() * u64::from(shards) / 2;
        let cold = config.cold.as_ref().map(|settings| {
            anyhow::Ok((
                settings.config(names, shards, warm_bytes)?,
                settings.device_history_name()?,
            ))
        });
        let cold = cold.transpose()?;

        // A device from another data directory has generations of its own.
        let known = self.labels().map(|(label, _)| label.start).fold(fleet.known_start(), u32::max);
        layout::check_start(known)?;
        fleet.save_early()?;
        let start = data_dir.count_start(known)?;
        let salts: Option<Bytes> = fleet.salts().map(|salts| salts.encode().into());
        let history = &mut past.saved.history;
        history.begin_run(random_id()?);
        if let Some((_, bucket)) = cold.as_ref().filter(|_| past.is_new && fleet.may_inherit()) {
            let salts = salts.as_deref().map(crc32fast::hash);
            history.bequest = Some(Bequest { bucket: bucket.clone(), salts });
        }
        let purge = |(tenant, selector): (String, Selector)| Invalidation {
            tenant,
            block: selector.name(),
            before: layout::first_id(start),
        };
        let flagged = config.purged.iter().map(|tenant| (tenant.clone(), Selector::All));
        past.extend(flagged.chain(fleet.missed_purges().iter().cloned()).map(purge));
        let for_archive = cold.map(|(cold, name)| {
            let (history, journal) = (past.saved.history.clone(), past.journal.clone());
            (cold, kvdock_cold::Past { history, start, name, journal })
        });

        if is_cut {
            reporter.emptied("flash that the index has no room for", Doubt::IndexShrunk);
        }
        let bucket = for_archive.as_ref().map(|(_, past)| &past.name);
        let from = self.enter(&mut past, &labels, &verdicts, bucket, reporter);
        template.flash.iter_mut().for_each(|flash| flash.missed = Missed::new(past.since(from)));
        let backing = match &config.cold {
            Some(cold) => Backing::Cold { keeps_all: cold.keep == Some(Keep::All) },
            None if past.saved.history.stores.is_empty() => Backing::Nothing,
            None => Backing::Journal,
        };
        if backing == Backing::Nothing {
            past.skip();
        }
        let device_history = Arc::new(DeviceHistory::create(&past, data_dir)?);
        let in_use =
            self.label(labels, start, &note(past.saved.history.stamp(), salts.as_deref()))?;
        if let Some(flash) = &mut template.flash {
            flash.devices.retain(|label| in_use.iter().any(|used| used.label.id == label.id));
            let was_blank =
                |used: &&UsedDevice| self.flash.iter().any(|own| own.1.was_blank(used.device));
            flash.blank = in_use.iter().filter(was_blank).map(|used| used.label.id).collect();
        }

        let devices = self.flash.map(|(devices, _)| devices);
        let doorbells = (0..shards).map(|_| Doorbell::new()).collect::<Result<Vec<_>, _>>()?;
        let stamps = devices.clone().map(|devices| Stamps {
            devices,
            in_use: in_use.clone(),
            device_history: device_history.clone(),
        });
        let cold = for_archive.zip(self.bucket).map(|((config, past), s3)| (config, s3, past));
        let (recorder, ports, new_salts) =
            Recorder::new(device_history.clone(), (stamps, cold), salts, &doorbells);
        let shard = |((config, doorbell), port)| {
            let (flash, in_use, device_history) =
                (devices.clone(), in_use.clone(), device_history.clone());
            let recorder = (backing != Backing::Nothing).then_some(port);
            (config, TierParts { flash, in_use, recorder, device_history }, doorbell)
        };
        let configs = layout::shards(&template, start, backing)?;
        let shards = configs.into_iter().zip(doorbells).zip(ports).map(shard).collect();
        let recorder = (backing != Backing::Nothing).then_some((recorder, new_salts));
        Ok(Storage { shards, recorder, device_history, start })
    }

    fn labels(&self) -> impl Iterator<Item = (&Label, &[u8])> {
        self.flash.iter().flat_map(|(_, survey)| survey.labels())
    }

    /// For each device that kvdock has labelled: the journal position to catch it up from, or why
    /// its blocks must be dropped.
    fn judge_devices(&self, past: &Past) -> BTreeMap<usize, Result<u64, Doubt>> {
        let Some((devices, survey)) = &self.flash else { return BTreeMap::new() };
        let judge = |device| {
            let Some(label) = survey.label(device) else {
                return survey.is_damaged(device).then_some((device, Err(Doubt::Failed)));
            };
            let stamp = Stamp::decode(survey.note(device)).map(|(stamp, _)| stamp);
            Some((device, past.saved.history.judge_device(&flash_name(label), stamp, label.start)))
        };
        (0..devices.names.len()).filter_map(judge).collect()
    }

    /// Enters this start's stores in the history. Gives the earliest journal position that a device
    /// must be caught up from.
    fn enter(
        &self,
        past: &mut Past,
        labels: &[(usize, Label)],
        verdicts: &BTreeMap<usize, Result<u64, Doubt>>,
        bucket: Option<&String>,
        reporter: &Reporter,
    ) -> u64 {
        let (history, mut present) = (&mut past.saved.history, Vec::from_iter(bucket.cloned()));
        let mut from = history.journal.end;
        for ((devices, survey), (device, label)) in self.flash.iter().cycle().zip(labels) {
            let (name, old) = (flash_name(label), survey.label(*device));
            let position = match verdicts.get(device) {
                Some(&Ok(position)) if old.is_some_and(|old| old.id == label.id) => position,
                verdict => {
                    if let Some(&Err(doubt)) = verdict {
                        reporter.emptied(&describe(&devices.names[*device]), doubt);
                    }
                    old.and_then(|old| history.stores.remove(&flash_name(old)));
                    history.journal.end
                }
            };
            if !history.stores.contains_key(&name) {
                history.note(&name, position);
            }
            from = from.min(position);
            present.push(name);
        }
        if let Some(name) = bucket.filter(|name| !history.stores.contains_key(*name)) {
            history.note(name, history.journal.start);
        }
        let away = history
            .stores
            .iter()
            .filter(|&(name, &store)| store != Store::Failed && !present.contains(name));
        away.for_each(|(name, _)| {
            tracing::info!("{name} is away; it is caught up when it returns")
        });
        from
    }

    /// Writes each device's label, and gives the devices that work. One that keeps its blocks keeps
    /// its old note too, until the shards have caught it up.
    fn label(
        &mut self,
        labels: Vec<(usize, Label)>,
        start: u32,
        new_note: &[u8],
    ) -> anyhow::Result<Vec<UsedDevice>> {
        let (Some((devices, survey)), mut in_use) = (&mut self.flash, Vec::new()) else {
            return Ok(Vec::new());
        };
        for (device, label) in labels {
            let is_kept = survey.label(device).is_some_and(|old| old.id == label.id);
            let note = if is_kept { survey.note(device) } else { new_note }.to_vec();
            let label = Label { start, ..label };
            if survey.write(device, &label, &note)? {
                in_use.push(UsedDevice { device, path: devices.names[device].clone(), label });
            }
        }
        ensure!(!in_use.is_empty(), "no flash device works; check them, or leave --flash out");
        Ok(in_use)
    }
}

fn last_use_of_bucket(config: &Config) -> anyhow::Result<Option<LastUse>> {
    // Its connections end with this runtime, so it has a client of its own.
    let Some(bucket) = config.cold.as_ref().map(S3::new).transpose()? else { return Ok(None) };
    let runtime = runtime()?;
    let read =
        async { tokio::time::timeout(TIME_FOR_SALTS, kvdock_cold::read_last_use(&bucket)).await };
    let found = runtime.block_on(read).ok().flatten();
    runtime.shutdown_background();
    Ok(found)
}

fn open_devices(flash: &FlashSettings, config: &Config) -> anyhow::Result<Devices> {
    match &flash.spdk_config {
        Some(spdk_config) => Devices::bdevs(&flash.devices, spdk_config),
        None => Devices::files(&flash.devices, flash.size.is_some(), config.io),
    }
}
