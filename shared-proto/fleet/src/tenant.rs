//! Tenants and their credentials. Times are seconds since 1970.

use std::collections::{BTreeMap, BTreeSet};

use kvdock_proto::{CacheIdentity, Token, tenant_tag};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::admin::UNKNOWN;
use crate::{DEFAULT_TENANT, FleetState, Refused, require};

/// The most tenants, besides the default one.
const MAX_TENANTS: usize = 256;
const MAX_CREDENTIALS: usize = 16;
const MAX_MODELS: usize = 64;
const MAX_MODEL_LEN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Right {
    Read,
    Write,
    Invalidate,
    Admin,
}

impl Right {
    pub const ALL: [Self; 4] = [Self::Read, Self::Write, Self::Invalidate, Self::Admin];

    pub fn name(self) -> &'static str {
        ["read", "write", "invalidate", "admin"][self as usize]
    }
}

/// Each holds on every node. In a change, `None` leaves a limit as it is and zero lifts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Limits {
    pub guaranteed: Option<u64>,
    pub cap: Option<u64>,
    pub bytes_per_s: Option<u64>,
    pub connections: Option<u64>,
    pub bytes_in_flight: Option<u64>,
    /// In seconds, from when a block was first stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_age: Option<u64>,
}

impl Limits {
    fn changed(self, change: Self) -> Self {
        let pick = |old: Option<u64>, new: Option<u64>| new.or(old).filter(|&limit| limit > 0);
        Self {
            guaranteed: pick(self.guaranteed, change.guaranteed),
            cap: pick(self.cap, change.cap),
            bytes_per_s: pick(self.bytes_per_s, change.bytes_per_s),
            connections: pick(self.connections, change.connections),
            bytes_in_flight: pick(self.bytes_in_flight, change.bytes_in_flight),
            max_age: pick(self.max_age, change.max_age),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Grant {
    pub rights: BTreeSet<Right>,
    /// As [`model_ids`] takes them. None stands for any.
    pub models: Vec<String>,
    pub expires: Option<u64>,
}

impl Grant {
    /// `None` stands for every model.
    pub fn has_model(&self, model: Option<&String>) -> bool {
        self.models.is_empty() || model.is_some_and(|model| self.models.contains(model))
    }

    pub fn has_weights(&self, weights: &str) -> bool {
        self.models.is_empty()
            || self.models.iter().flat_map(|model| model_ids(model)).any(|id| id == weights)
    }

    /// Whether `other` allows nothing that this does not.
    pub fn covers(&self, other: &Self) -> bool {
        self.rights.is_superset(&other.rights)
            && self.has_model(other.models.first())
            && other.models.iter().all(|model| self.has_model(Some(model)))
            && self.expires.unwrap_or(u64::MAX) >= other.expires.unwrap_or(u64::MAX)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Credential {
    #[serde(serialize_with = "write_token", deserialize_with = "read_token")]
    pub token: Token,
    pub grant: Grant,
    /// Whether it is the one that nodes keep in their data directories.
    pub is_filed: bool,
    /// Whether it only lasts out the grace of a rotation.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_rotated: bool,
}

impl Credential {
    fn new(token: Token, grant: Grant, is_filed: bool) -> Self {
        Self { token, grant, is_filed, is_rotated: false }
    }

    pub fn is_live(&self, now: u64) -> bool {
        self.grant.expires.is_none_or(|expires| now < expires)
    }
}

impl PartialEq for Credential {
    fn eq(&self, other: &Self) -> bool {
        (self.token.id(), &self.grant, self.is_filed, self.is_rotated)
            == (other.token.id(), &other.grant, other.is_filed, other.is_rotated)
    }
}

impl Eq for Credential {}

fn write_token<S: Serializer>(token: &Token, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(token.to_file_contents().trim_end())
}

fn read_token<'de, D: Deserializer<'de>>(input: D) -> Result<Token, D::Error> {
    Token::parse(String::deserialize(input)?.as_bytes()).map_err(serde::de::Error::custom)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Tenant {
    pub limits: Limits,
    pub credentials: Vec<Credential>,
    /// A purge of the tenant replaces this salt, and a purge of one model replaces its entry in
    /// `model_salts`.
    #[serde(rename = "mark")]
    pub salt: u64,
    #[serde(rename = "model_marks")]
    pub model_salts: BTreeMap<String, u64>,
    /// Whether a node's config file made it.
    pub is_declared: bool,
    /// The blocks of this second and earlier ones have expired under an earlier maximum age.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expired_through: Option<u64>,
}

/// The `weights` that a model's name stands for: itself if it is a content id, and those of the
/// clients' and of the command's namespace of that name.
pub fn model_ids(model: &str) -> [String; 3] {
    let opaque = |name: &str| CacheIdentity::opaque(DEFAULT_TENANT, name).weights;
    [model.into(), opaque(model), opaque(&format!("kvdock named\0{model}"))]
}

/// A new token is [derived](Token::derive) from the asker's and a `nonce`. A credential is named by
/// its id, as text. To repeat a change does no more than to make it once.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TenantChange {
    /// Adds a credential, and the tenant if it is new.
    Add {
        limits: Limits,
        grant: Grant,
        nonce: [u8; 32],
    },
    Set {
        limits: Limits,
    },
    /// The old credential keeps all rights but `admin` until `old_expires`, so that no save is lost.
    Rotate {
        credential: Option<String>,
        old_expires: u64,
        expires: Option<u64>,
        nonce: [u8; 32],
    },
    /// With no credential, the tenant itself.
    Retire {
        credential: Option<String>,
    },
    Purge {
        model: Option<String>,
        /// More `weights` that the model's name stands for.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        ids: Vec<String>,
        /// The node draws the salt, since a caller could send an earlier one and bring purged
        /// blocks back.
        #[serde(skip)]
        salt: u64,
    },
}

impl TenantChange {
    /// Whether a tenant's own admin may make it.
    pub fn is_self_service(&self) -> bool {
        matches!(
            self,
            Self::Rotate { .. } | Self::Purge { .. } | Self::Retire { credential: Some(_) }
        )
    }
}

impl FleetState {
    /// Applies a change to one tenant. After an error the state may be half changed, and must be
    /// dropped.
    pub fn change_tenant(
        &mut self,
        name: &str,
        change: &TenantChange,
        asker: &Token,
        now: u64,
    ) -> Result<(), Refused> {
        let derive = |nonce| asker.derive(name, nonce).map_err(|error| Refused(error.to_string()));
        if let TenantChange::Add { nonce, .. } = change {
            require!(derive(nonce)?.tenant() == name, "a tenant's name is in lower case");
            self.check_name(name)?;
            // So that a name that is used again finds none of the old blocks.
            let salt = u64::from_le_bytes(nonce.as_chunks().0[0]);
            self.tenants.entry(name.into()).or_insert(Tenant { salt, ..Tenant::default() });
        }
        let Some(tenant) = self.tenants.get_mut(name) else {
            return Err(Refused(format!("there is no tenant {name:?}; {UNKNOWN}")));
        };
        tenant.credentials.retain(|credential| credential.is_live(now));
        let before = tenant.credentials.clone();
        match change {
            TenantChange::Add { limits, grant, nonce } => {
                tenant.change_limits(*limits, now);
                tenant.add(Credential::new(derive(nonce)?, grant.clone(), false), now)?;
            }
            TenantChange::Set { limits } => tenant.change_limits(*limits, now),
            TenantChange::Rotate { credential, old_expires, expires, nonce } => {
                tenant.rotate(
                    credential.as_deref(),
                    derive(nonce)?,
                    (*old_expires, *expires),
                    now,
                )?;
            }
            TenantChange::Retire { credential: Some(id) } => {
                tenant.credentials.remove(tenant.position(id)?);
            }
            TenantChange::Retire { credential: None } => drop(self.tenants.remove(name)),
            TenantChange::Purge { model, ids, salt } => {
                tenant.purge(model.as_deref(), ids, *salt)?
            }
        }
        if self.fleet == 0 {
            self.note_retirements(&before, now);
        }
        self.check_tenants()
    }

    fn note_retirements(&mut self, before: &[Credential], now: u64) {
        for old in before {
            let ends = match self.credential(&old.token, now) {
                Some(new) => new.grant.expires.filter(|_| new.is_rotated),
                None => Some(0),
            };
            self.retired.extend(ends.map(|ends| (old.token.id().to_string(), ends)));
        }
    }

    /// Takes in the retirements of another node, and ends each credential when those say.
    pub fn merge_retired(&mut self, theirs: &BTreeMap<String, u64>) {
        for (id, &ends) in theirs {
            self.retired.entry(id.clone()).and_modify(|own| *own = ends.min(*own)).or_insert(ends);
        }
        for credential in self.tenants.values_mut().flat_map(|tenant| &mut tenant.credentials) {
            if let Some(&ends) = self.retired.get(&credential.token.id().to_string()) {
                let expires = &mut credential.grant.expires;
                *expires = Some(expires.map_or(ends, |own| own.min(ends)));
            }
        }
    }

    /// Makes the tenant as a config file lists it, with the token of its file in place of any other
    /// that was there.
    pub fn declare(&mut self, token: &Token, limits: Limits) {
        let tenant = self.tenants.entry(token.tenant().into()).or_default();
        (tenant.limits, tenant.is_declared) = (tenant.limits.changed(limits), true);
        if tenant.credentials.iter().all(|credential| credential.token.id() != token.id()) {
            let is_given =
                |&right: &Right| right != Right::Admin || token.tenant() == DEFAULT_TENANT;
            let grant = Grant {
                rights: Right::ALL.into_iter().filter(is_given).collect(),
                ..Grant::default()
            };
            tenant.credentials.retain(|credential| !credential.is_filed);
            tenant.credentials.push(Credential::new(token.clone(), grant, true));
        }
    }

    /// A tenant's credential, unless it has expired.
    pub fn credential(&self, token: &Token, now: u64) -> Option<&Credential> {
        let (id, credentials) = (token.id(), &self.tenants.get(token.tenant())?.credentials);
        credentials.iter().find(|credential| credential.is_live(now) && credential.token.id() == id)
    }

    /// Refuses a new name that flash could not tell from another tenant's.
    pub fn check_name(&self, name: &str) -> Result<(), Refused> {
        let twin = self.tenants.keys().find(|own| tenant_tag(own) == tenant_tag(name));
        match twin.filter(|_| !self.tenants.contains_key(name)) {
            Some(twin) => Err(Refused(format!(
                "the names {name} and {twin} have the same hash on flash; choose another for {name}"
            ))),
            None => Ok(()),
        }
    }

    fn check_tenants(&self) -> Result<(), Refused> {
        require!(
            self.tenants.len() <= MAX_TENANTS + 1,
            "there can be {MAX_TENANTS} tenants; retire one"
        );
        for (name, Tenant { limits: Limits { guaranteed, cap, .. }, .. }) in &self.tenants {
            require!(
                guaranteed.unwrap_or(0) <= cap.unwrap_or(u64::MAX),
                "tenant {name} is guaranteed more than its cap"
            );
        }
        let mut operators =
            self.tenants.get(DEFAULT_TENANT).into_iter().flat_map(|tenant| &tenant.credentials);
        require!(
            operators.any(|Credential { grant, .. }| grant.rights.contains(&Right::Admin)
                && grant.expires.is_none()),
            "that would lock the operators out; tenant {DEFAULT_TENANT} must keep an admin credential that does not expire"
        );
        Ok(())
    }
}

impl Tenant {
    fn change_limits(&mut self, change: Limits, now: u64) {
        let (old, new) = (self.limits, self.limits.changed(change));
        if let Some(age) = old.max_age.filter(|&age| new.max_age.is_none_or(|new| new > age)) {
            self.expired_through = self.expired_through.max(Some(now.saturating_sub(age)));
        }
        self.limits = new;
    }

    fn add(&mut self, new: Credential, now: u64) -> Result<(), Refused> {
        let Grant { rights, models, .. } = &new.grant;
        require!(!rights.is_empty(), "a credential needs some right");
        require!(new.is_live(now), "the credential would have expired already; check the clocks");
        require!(models.len() <= MAX_MODELS, "a credential can list {MAX_MODELS} models");
        models.iter().try_for_each(|model| check_model(model))?;
        if !self.has(&new.token) {
            require!(
                self.credentials.len() < MAX_CREDENTIALS,
                "a tenant can have {MAX_CREDENTIALS} credentials; retire one"
            );
            self.credentials.push(new);
        }
        Ok(())
    }

    fn rotate(
        &mut self,
        id: Option<&str>,
        token: Token,
        (old_expires, expires): (u64, Option<u64>),
        now: u64,
    ) -> Result<(), Refused> {
        if self.has(&token) {
            return Ok(());
        }
        let is_active = |&at: &usize| {
            let Credential { grant, is_rotated, .. } = &self.credentials[at];
            !is_rotated && grant.rights != [Right::Read].into()
        };
        let all: Vec<usize> = (0..self.credentials.len()).collect();
        let active: Vec<usize> = all.iter().copied().filter(is_active).collect();
        let at = match (id, &active[..], &all[..]) {
            (Some(id), ..) => self.position(id)?,
            (None, &[only], _) | (None, _, &[only]) => only,
            _ => {
                return Err(Refused("name one with --credential; see `kvdock tenant list`".into()));
            }
        };
        let old = &mut self.credentials[at];
        let grant = Grant { expires: expires.or(old.grant.expires), ..old.grant.clone() };
        let new = Credential::new(token, grant, std::mem::take(&mut old.is_filed));
        old.grant.rights.remove(&Right::Admin);
        old.is_rotated = true;
        old.grant.expires = Some(old.grant.expires.map_or(old_expires, |own| own.min(old_expires)));
        self.credentials
            .retain(|credential| credential.is_live(now) && !credential.grant.rights.is_empty());
        self.add(new, now)
    }

    fn purge(&mut self, model: Option<&str>, ids: &[String], salt: u64) -> Result<(), Refused> {
        // Made again, it would bring back an earlier salt, and that salt's blocks.
        if self.salt == salt {
            return Ok(());
        }
        let Some(model) = model else {
            (self.salt, self.model_salts) = (salt, BTreeMap::new());
            return Ok(());
        };
        ids.iter().map(String::as_str).chain([model]).try_for_each(check_model)?;
        // A content id has a colon, and each salt is kept for good.
        let ids = model_ids(model).into_iter().chain(ids.iter().cloned());
        self.model_salts.extend(ids.filter(|id| id.contains(':')).map(|id| (id, salt)));
        Ok(())
    }

    fn has(&self, token: &Token) -> bool {
        self.credentials.iter().any(|credential| credential.token.id() == token.id())
    }

    fn position(&self, id: &str) -> Result<usize, Refused> {
        let is_it = |credential: &Credential| {
            credential.token.id().to_string().eq_ignore_ascii_case(id.trim())
        };
        // It is not quoted, since it may be a token given by mistake.
        let unknown = || Refused(format!("the tenant has no credential with that id; {UNKNOWN}"));
        self.credentials.iter().position(is_it).ok_or_else(unknown)
    }
}

fn check_model(model: &str) -> Result<(), Refused> {
    require!(
        (1..=MAX_MODEL_LEN).contains(&model.len()) && !model.contains(char::is_control),
        "a model's name has 1 to {MAX_MODEL_LEN} bytes, and no control character"
    );
    Ok(())
}
