//! The state's stored forms: one file, or a root and pages in etcd. They have the tenants' secrets.

use std::collections::BTreeMap;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{FleetState, Refused, require};

/// The latest format version. A state that needs nothing of it is stored as version 1, which nodes
/// that have not been upgraded yet can follow.
pub const VERSION: u32 = 2;
/// The longest state that is stored as version 1. etcd takes 1.5 MiB in a request by default.
const MAX_LEN: usize = 1 << 20;
const PAGE_LENS: (usize, usize) = (8 << 10, 256 << 10);

/// By name, which is a hash of the content.
pub type Pages = BTreeMap<String, Vec<u8>>;

#[derive(Deserialize, Serialize)]
struct Stored<S> {
    version: u32,
    state: S,
}

/// What stands in a root for the state: the names of its pages, in order.
#[derive(Deserialize, Serialize)]
struct Root {
    pages: Vec<String>,
}

impl FleetState {
    pub fn encode(&self) -> Vec<u8> {
        let whole = |version| to_json(&Stored { version, state: self });
        let has_ages = self
            .tenants
            .values()
            .any(|tenant| tenant.limits.max_age.or(tenant.expired_through).is_some());
        let first = (self.runs.is_empty() && self.missed.is_empty() && !has_ages).then(|| whole(1));
        first.filter(|bytes| bytes.len() <= MAX_LEN).unwrap_or_else(|| whole(VERSION))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refused> {
        version_of(bytes)?;
        Ok(from_json::<Stored<Self>>(bytes)?.state)
    }

    /// A root, and the pages that it names. Where a page ends depends on its content and not on its
    /// offset, so that a change rewrites only a page or two however many purges the state holds.
    pub fn to_pages(&self) -> (Vec<u8>, Pages) {
        let whole = self.encode();
        if version_of(&whole) == Ok(1) {
            return (whole, Pages::new());
        }
        let (mut names, mut pages, mut page) = (Vec::new(), Pages::new(), Vec::new());
        let mut pieces = whole.split_inclusive(|&byte| byte == b',').peekable();
        while let Some(piece) = pieces.next() {
            page.extend(piece);
            let is_end = page.len() >= PAGE_LENS.0 && Sha256::digest(piece)[0] == 0;
            if is_end || page.len() >= PAGE_LENS.1 || pieces.peek().is_none() {
                let name = hex::encode(&Sha256::digest(&page)[..12]);
                pages.insert(name.clone(), std::mem::take(&mut page));
                names.push(name);
            }
        }
        (to_json(&Stored { version: VERSION, state: Root { pages: names } }), pages)
    }

    pub fn from_pages(root: &[u8], pages: &Pages) -> Result<Self, Refused> {
        if version_of(root)? == 1 {
            return Self::decode(root);
        }
        let names = from_json::<Stored<Root>>(root)?.state.pages;
        let found: Option<Vec<&[u8]>> =
            names.iter().map(|name| Some(&pages.get(name)?[..])).collect();
        Self::decode(&found.ok_or(Refused("one of its pages is missing".into()))?.concat())
    }
}

fn version_of(bytes: &[u8]) -> Result<u32, Refused> {
    let Stored::<IgnoredAny> { version, .. } = from_json(bytes)?;
    require!(
        (1..=VERSION).contains(&version),
        "it has format version {version}, and this kvdockd reads up to {VERSION}; run the newer kvdockd"
    );
    Ok(version)
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("every key is text")
}

pub(crate) fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refused> {
    // The library's own message could quote a secret.
    serde_json::from_slice(bytes)
        .map_err(|error| Refused(format!("it is damaged at byte {}", error.column())))
}
