//! What a control connection carries: one [`Request`], then its answer, each as JSON.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Grant, Limits, Reports, Run, Table, TableChange, TenantChange};

/// No request is longer.
pub const MAX_REQUEST: usize = 64 << 10;
pub const MAX_ANSWER: usize = 16 << 20;

/// A failed change's message has these words unless nothing was changed.
pub const MAYBE_MADE: &str = "the change may or may not be made";
/// A refusal ends so if the node does not have the tenant or the credential.
pub const UNKNOWN: &str = "see `kvdock tenant list`";

/// The type that the [`Request`] names, or why the request failed.
pub type Answer<T> = Result<T, String>;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// [`Status`].
    Status,
    /// [`Changed`].
    ChangeTable(TableChange),
    /// [`Changed`].
    ChangeTenant { tenant: String, change: TenantChange },
    /// [`Tenants`]: all of them for an operator, and else the asker's own.
    Tenants,
    /// [`Usage`], of the same tenants.
    Usage,
    /// [`ByModel`], of the same tenants.
    ByModel,
    /// A list of [`CurvePoint`]s, for an operator.
    Curve,
    /// A list of the [`Identity`]s that the asker's tenant has here.
    Identities,
    /// The same of another tenant, for an operator.
    IdentitiesOf { tenant: String },
    /// The [`Models`] that a tenant has used on this node.
    Models { tenant: String },
    /// [`Peer`], from another node of a routes file. With `run`, that has the name from now on,
    /// and tells what it would answer itself.
    Peer { node: String, run: Option<(Run, Peer)> },
    /// [`Fate`].
    Fate { identity: Identity, key: [u8; 32] },
    /// For an operator, a list of whether DRAM or flash has each block. It counts as no use.
    Holds { identity: Identity, keys: Vec<[u8; 32]> },
    /// [`Erasing`], of the erasures up to a mark that an earlier answer gave, or else up to now.
    Erasing(Option<ErasureMark>),
}

/// A point in a node's erasures.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ErasureMark {
    /// The node's count of starts.
    pub start: u32,
    /// By shard, how many erasures it had begun.
    pub begun: Vec<u64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Erasing {
    pub mark: ErasureMark,
    /// The tiers that may still have bytes of those erasures.
    pub tiers: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The node belongs to no fleet.
    Alone,
    /// Each node has its own tenants.
    RoutesFile,
    Etcd,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Status {
    /// The node that answers.
    pub node: String,
    pub source: Source,
    /// If not, the rest is as it was when etcd last answered.
    pub is_current: bool,
    pub table: Table,
    pub pending: Option<Table>,
    pub reports: Reports,
    /// Why the node serves no blocks, though it is in the table.
    #[serde(default)]
    pub obstacle: Option<String>,
    /// If the node is drained, and the asker is an operator.
    #[serde(default)]
    pub handover: Option<Handover>,
}

/// How far a drained node has come.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Handover {
    /// In memory and on flash.
    pub blocks_left: u64,
    /// For how many more seconds hosts look for blocks there.
    pub look_back_s: u64,
}

impl Handover {
    /// Whether the node can stop without costing a hit.
    pub fn is_over(self) -> bool {
        self.blocks_left == 0 || self.look_back_s == 0
    }
}

/// By content id: what people call it.
pub type Models = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Peer {
    /// The last run that it knew under the asker's name.
    pub run: Option<Run>,
    /// Its own name and run, if it serves.
    pub own: Option<(String, Run)>,
    /// Whether it has made sure of its own credentials.
    pub is_confirmed: bool,
    /// As in the state.
    pub retired: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Changed {
    pub epoch: u64,
    /// Members that have not applied it yet. With etcd, each does before it serves again.
    pub behind: Vec<String>,
}

/// By name: its limits, and what each credential may do, by id.
pub type Tenants = BTreeMap<String, (Limits, BTreeMap<String, Grant>)>;

/// By tenant: its counters and latencies, which [`kvdock_proto::counters::Snapshot`] reads.
pub type Usage = BTreeMap<String, BTreeMap<String, u64>>;

/// By tenant and by the name of the model.
pub type ByModel = BTreeMap<String, BTreeMap<String, ModelUse>>;

/// A [`kvdock_proto::counters::ModelUse`], as JSON.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct ModelUse(#[serde(with = "ModelUseFields")] pub kvdock_proto::counters::ModelUse);

#[derive(Deserialize, Serialize)]
#[serde(remote = "kvdock_proto::counters::ModelUse")]
struct ModelUseFields {
    memory_bytes: u64,
    flash_bytes: u64,
    lookups: u64,
    hits: u64,
    tokens_saved: u64,
}

/// What a node would have done since its start, with some multiple of its capacity.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct CurvePoint {
    pub times: f64,
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    pub blocks: u64,
    pub misses: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Present,
    Evicted,
    Unknown,
}

/// A [`kvdock_proto::CacheIdentity`], as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Identity(#[serde(with = "IdentityFields")] pub kvdock_proto::CacheIdentity);

#[derive(Deserialize, Serialize)]
#[serde(remote = "kvdock_proto::CacheIdentity", deny_unknown_fields)]
struct IdentityFields {
    #[serde(default)]
    tenant: String,
    trust_domain: String,
    weights: String,
    adapter: Option<String>,
    model_config: String,
    tokenizer: String,
    dtype: String,
    quantization: Option<String>,
    layout: String,
    cache_group: u32,
    tokens_per_block: u32,
    #[serde(with = "ShareFields")]
    layers: kvdock_proto::Share,
    #[serde(with = "ShareFields")]
    heads: kvdock_proto::Share,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "kvdock_proto::Share")]
struct ShareFields {
    first: u32,
    count: u32,
    total: u32,
}
