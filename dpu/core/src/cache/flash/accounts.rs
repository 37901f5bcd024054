//! What each tenant has on flash.
//!
//! A start may find blocks of a tenant that the shard does not have. They get an account all the
//! same, and are there for the tenant if it comes back before they are evicted.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use kvdock_proto::counters::Totals;

use super::format::{TenantTag, tenant_tag};
use crate::cache::policy::Share;
use crate::{ModelTag, TenantId};

/// Blocks in one zone.
#[derive(Clone, Debug, Default)]
pub(super) struct Holding {
    /// Those that are served, and their bytes by the number of their model.
    pub blocks: u64,
    pub bytes: Vec<u64>,
    /// The weight of those and of the ones being written.
    pub weight: u64,
}

impl Holding {
    pub fn of_model(&mut self, number: u16) -> &mut u64 {
        self.bytes.resize(self.bytes.len().max(usize::from(number) + 1), 0);
        &mut self.bytes[usize::from(number)]
    }
}

/// Numbers a tenant's models, since an entry has no room for a whole tag.
#[derive(Debug, Default)]
pub(super) struct Models {
    /// The first has number one. Zero is [`ModelTag::UNKNOWN`].
    tags: Vec<ModelTag>,
    numbers: BTreeMap<ModelTag, u16>,
}

impl Models {
    /// Once the numbers are used up, further models are unknown until the next start.
    pub fn number(&mut self, tag: ModelTag) -> u16 {
        match (self.numbers.get(&tag), u16::try_from(self.tags.len() + 1)) {
            (Some(&known), _) => known,
            (None, Ok(new)) if tag != ModelTag::UNKNOWN => {
                self.tags.push(tag);
                *self.numbers.entry(tag).or_insert(new)
            }
            _ => 0,
        }
    }

    pub fn tag(&self, number: u16) -> ModelTag {
        number.checked_sub(1).map_or(ModelTag::UNKNOWN, |at| self.tags[usize::from(at)])
    }
}

#[derive(Debug)]
pub(super) struct Account {
    pub tag: TenantTag,
    /// `None` while the shard does not have the tenant.
    pub tenant: Option<TenantId>,
    pub models: Models,
    /// It holds the sum of the weights.
    pub share: Share,
    /// By zone. One that is out of use has none.
    pub holdings: Vec<Holding>,
    /// Bytes that are queued or being written.
    pub backlog: u64,
    pub counters: Totals,
}

#[derive(Debug)]
pub(super) struct Accounts {
    all: Vec<Account>,
    by_tag: BTreeMap<TenantTag, u16>,
    by_tenant: Vec<u16>,
    zones: usize,
}

impl Accounts {
    pub fn new(zones: usize) -> Self {
        Self { all: Vec::new(), by_tag: BTreeMap::new(), by_tenant: Vec::new(), zones }
    }

    pub fn add_tenant(&mut self, name: &str) {
        // A node has far fewer tenants than there are numbers, so only junk can have used them up.
        let account = self.open(tenant_tag(name)).unwrap_or(u16::MAX);
        self[account].tenant = Some(self.by_tenant.len());
        self.by_tenant.push(account);
    }

    pub fn of_tenant(&self, tenant: TenantId) -> u16 {
        self.by_tenant[tenant]
    }

    /// Finds or adds the account. `None` if there are too many.
    pub fn open(&mut self, tag: TenantTag) -> Option<u16> {
        if let Some(&known) = self.by_tag.get(&tag) {
            return Some(known);
        }
        let account = self.all.len().try_into().ok()?;
        self.by_tag.insert(tag, account);
        self.all.push(Account {
            tag,
            tenant: None,
            models: Models::default(),
            share: Share { cap: u64::MAX, ..Share::default() },
            holdings: vec![Holding::default(); self.zones],
            backlog: 0,
            counters: Totals::default(),
        });
        Some(account)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Account> + Clone {
        self.all.iter()
    }

    /// The zone is out of use, and what it holds no longer counts.
    pub fn write_off(&mut self, zone: usize) {
        for account in &mut self.all {
            account.share.held -= std::mem::take(&mut account.holdings[zone]).weight;
        }
    }
}

impl Index<u16> for Accounts {
    type Output = Account;

    fn index(&self, account: u16) -> &Account {
        &self.all[usize::from(account)]
    }
}

impl IndexMut<u16> for Accounts {
    fn index_mut(&mut self, account: u16) -> &mut Account {
        &mut self.all[usize::from(account)]
    }
}
