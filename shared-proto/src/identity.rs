//! Everything that changes a block's bytes, apart from its tokens.

use sha2::{Digest, Sha256};

use crate::wire::{Wire, wire_struct};

const MAX_TEXT: usize = 256;

/// What flash knows a tenant by. No two tenants of a node may have the same.
pub type TenantTag = [u8; 4];

/// The tag of the tenant with this name.
pub fn tenant_tag(name: &str) -> TenantTag {
    CacheIdentity::opaque(name, "flash").digest().as_chunks().0[0]
}
const MIN_DIGEST_DIGITS: usize = 32;

/// Which of a model's layers or KV heads a part holds: `first..first + count` of `total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// The first one held.
    pub first: u32,
    /// How many are held.
    pub count: u32,
    /// How many the model has.
    pub total: u32,
}
wire_struct!(Share { first, count, total });

impl Share {
    /// All `total` of them.
    pub fn all(total: u32) -> Self {
        Self { first: 0, count: total, total }
    }
}

/// Names a family of blocks. Blocks are shared only where every field is equal.
///
/// A *content id* is `scheme:digest` with at least 32 lowercase hex digits, such as
/// `sha256:9f86…` or `git:12fd…`. Paths and branch names are refused: what they point to changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheIdentity {
    /// The tenant that the token names.
    pub tenant: String,
    /// Separates groups within a tenant that must not read each other's blocks.
    pub trust_domain: String,
    /// Content id of the weights.
    pub weights: String,
    /// Content id of the adapter, if one is applied.
    pub adapter: Option<String>,
    /// Content id of the effective model config: RoPE and its scaling, sliding window, KV scales.
    pub model_config: String,
    /// Content id of the tokenizer.
    pub tokenizer: String,
    /// Element type of the KV tensors.
    pub dtype: String,
    /// Quantisation of weights and KV, if any.
    pub quantization: Option<String>,
    /// How the tensors are laid out in a block.
    pub layout: String,
    /// The engine's cache group, for models that have several.
    pub cache_group: u32,
    /// Tokens in a full block.
    pub tokens_per_block: u32,
    /// The layers in this part.
    pub layers: Share,
    /// The KV heads in this part.
    pub heads: Share,
}
wire_struct!(CacheIdentity {
    tenant,
    trust_domain,
    weights,
    adapter,
    model_config,
    tokenizer,
    dtype,
    quantization,
    layout,
    cache_group,
    tokens_per_block,
    layers,
    heads,
});

/// A field that cannot be part of an identity.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("identity field `{field}` {problem}")]
#[non_exhaustive]
pub struct IdentityError {
    /// The field's name.
    pub field: &'static str,
    /// What is wrong with it.
    pub problem: &'static str,
}

impl CacheIdentity {
    /// The `weights` of [`Self::of_erase`]. Not part of the stable interface.
    #[doc(hidden)]
    pub const ANY_WEIGHTS: &str = "any:00000000000000000000000000000000";

    /// What an erase is made under, since it is for all models. A token that is limited to some
    /// cannot use it. Not part of the stable interface.
    #[doc(hidden)]
    pub fn of_erase(tenant: &str) -> Self {
        Self { weights: Self::ANY_WEIGHTS.into(), ..Self::opaque(tenant, "") }
    }

    /// An identity for bytes that kvdock knows nothing about. Whoever picks `name` answers for
    /// changing it when the bytes' meaning changes.
    pub fn opaque(tenant: &str, name: &str) -> Self {
        let content = format!("name:{}", hex::encode(Sha256::digest(name)));
        Self {
            tenant: tenant.into(),
            trust_domain: "default".into(),
            weights: content.clone(),
            adapter: None,
            model_config: content.clone(),
            tokenizer: content,
            dtype: "bytes".into(),
            quantization: None,
            layout: "opaque".into(),
            cache_group: 0,
            tokens_per_block: 1,
            layers: Share::all(1),
            heads: Share::all(1),
        }
    }

    /// Each field's name and its value as text. Not part of the stable interface.
    #[doc(hidden)]
    pub fn fields(&self) -> [(&'static str, String); 13] {
        let share = |Share { first, count, total }| format!("{count} of {total}, from {first}");
        [
            ("tenant", self.tenant.clone()),
            ("trust_domain", self.trust_domain.clone()),
            ("weights", self.weights.clone()),
            ("adapter", self.adapter.clone().unwrap_or("none".into())),
            ("model_config", self.model_config.clone()),
            ("tokenizer", self.tokenizer.clone()),
            ("dtype", self.dtype.clone()),
            ("quantization", self.quantization.clone().unwrap_or("none".into())),
            ("layout", self.layout.clone()),
            ("cache_group", self.cache_group.to_string()),
            ("tokens_per_block", self.tokens_per_block.to_string()),
            ("layers", share(self.layers)),
            ("heads", share(self.heads)),
        ]
    }

    /// Refuses the first field that is empty, oversized, unprintable or inconsistent.
    pub fn validate(&self) -> Result<(), IdentityError> {
        let no_tokens = (self.tokens_per_block == 0).then_some("is zero");
        [
            ("tenant", text_problem(&self.tenant)),
            ("trust_domain", text_problem(&self.trust_domain)),
            ("weights", content_id_problem(&self.weights)),
            ("adapter", self.adapter.as_deref().and_then(content_id_problem)),
            ("model_config", content_id_problem(&self.model_config)),
            ("tokenizer", content_id_problem(&self.tokenizer)),
            ("dtype", text_problem(&self.dtype)),
            ("quantization", self.quantization.as_deref().and_then(text_problem)),
            ("layout", text_problem(&self.layout)),
            ("tokens_per_block", no_tokens),
            ("layers", share_problem(self.layers)),
            ("heads", share_problem(self.heads)),
        ]
        .into_iter()
        .find_map(|(field, problem)| Some(IdentityError { field, problem: problem? }))
        .map_or(Ok(()), Err)
    }

    /// SHA-256 of the canonical encoding.
    pub fn digest(&self) -> [u8; 32] {
        let mut encoded = b"kvdock identity 1\0".to_vec();
        self.put(&mut encoded);
        Sha256::digest(encoded).into()
    }
}

pub(crate) fn check_weights(weights: &str) -> Result<(), IdentityError> {
    content_id_problem(weights)
        .map_or(Ok(()), |problem| Err(IdentityError { field: "weights", problem }))
}

pub(crate) fn check_model_name(name: &str) -> Result<(), IdentityError> {
    text_problem(name).map_or(Ok(()), |problem| Err(IdentityError { field: "model_name", problem }))
}

fn text_problem(text: &str) -> Option<&'static str> {
    if text.trim().is_empty() {
        Some("is empty")
    } else if text.len() > MAX_TEXT {
        Some("is longer than 256 bytes")
    } else if text.chars().any(char::is_control) {
        Some("contains a control character")
    } else {
        None
    }
}

fn content_id_problem(text: &str) -> Option<&'static str> {
    let well_formed = text.split_once(':').is_some_and(|(scheme, digest)| {
        !scheme.is_empty()
            && scheme.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && digest.len() >= MIN_DIGEST_DIGITS
            && digest.bytes().all(|byte| matches!(byte, b'a'..=b'f' | b'0'..=b'9'))
    });
    text_problem(text).or((!well_formed).then_some(
        "is not a content id; give `scheme:digest` with 32 or more lowercase hex digits, \
         not a path or a name",
    ))
}

fn share_problem(share: Share) -> Option<&'static str> {
    if share.count == 0 {
        Some("has a count of zero")
    } else if share.first.checked_add(share.count).is_none_or(|end| end > share.total) {
        Some("reaches past its total")
    } else {
        None
    }
}
