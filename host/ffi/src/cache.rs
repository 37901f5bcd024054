//! Clients, identities and lookups.

use std::ffi::c_char;
use std::path::Path;
use std::time::Duration;

use kvdock::{BlockId, CacheIdentity, Client, Namespace, Options, Share};

use crate::boundary::{
    Failure, array, free, guard, invalid, kvdock_status, output, required, text,
};

/// Keeps connections to a node. It does not survive a fork.
#[derive(Debug)]
pub struct kvdock_client(pub(crate) Client);

/// The blocks of one identity.
#[derive(Debug)]
pub struct kvdock_cache {
    pub(crate) namespace: Namespace,
    pub(crate) block_bytes: usize,
}

/// Which of a model's layers or KV heads a part holds.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct kvdock_share {
    pub first: u32,
    pub count: u32,
    pub total: u32,
}

/// Everything that changes a block's bytes. A content id is `scheme:digest`, with 32 or more
/// lowercase hex digits.
#[repr(C)]
#[derive(Debug)]
pub struct kvdock_identity {
    /// `sizeof(kvdock_identity)`, so that later versions can add fields.
    pub struct_size: usize,
    /// Null stands for "default".
    pub trust_domain: *const c_char,
    /// A content id.
    pub weights: *const c_char,
    /// A content id, or null for none.
    pub adapter: *const c_char,
    /// A content id.
    pub model_config: *const c_char,
    /// A content id.
    pub tokenizer: *const c_char,
    pub dtype: *const c_char,
    /// Null for none.
    pub quantization: *const c_char,
    /// How a block's bytes are ordered, in the engine's own words.
    pub layout: *const c_char,
    pub cache_group: u32,
    pub tokens_per_block: u32,
    pub layers: kvdock_share,
    pub heads: kvdock_share,
    /// The size of every block.
    pub block_bytes: usize,
}

/// A prompt, from its first token on.
#[repr(C)]
#[derive(Debug)]
pub struct kvdock_prompt {
    pub tokens: *const u32,
    pub token_count: usize,
    /// Whatever else changes this prompt's blocks. It may be empty. `kvdock_erase` cannot find
    /// blocks by it, so give an end user's salt to `kvdock_with_cache_salt`.
    pub salt: *const u8,
    pub salt_length: usize,
}

/// Makes a client. It connects on first use, so the node may be down.
///
/// A null `server` or `token_file` stands for `KVDOCK_SERVER` or `KVDOCK_TOKEN_FILE`, or else the
/// default node's. `timeout_ms` bounds every call; 0 stands for 5 seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_client_open(
    server: *const c_char,
    token_file: *const c_char,
    timeout_ms: u32,
    client: *mut *mut kvdock_client,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers.
        let (out, server, token_file) = unsafe {
            (output("client", client)?, text("server", server)?, text("token_file", token_file)?)
        };
        let mut options = Options::locate(server, token_file.map(Path::new))?;
        if timeout_ms > 0 {
            options.timeout = Duration::from_millis(timeout_ms.into());
        }
        *out = Box::into_raw(Box::new(kvdock_client(Client::new(options)?)));
        Ok(())
    })
}

/// Frees a client, which may be null. Its caches and transfers stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_client_close(client: *mut kvdock_client) {
    // SAFETY: it is null or came from `kvdock_client_open`, and is not used again.
    unsafe { free(client) }
}

/// Opens the blocks of `identity`, which is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_cache_open(
    client: *const kvdock_client,
    identity: *const kvdock_identity,
    cache: *mut *mut kvdock_cache,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers. Every version of the struct starts with
        // its size, and no more is read until that has been checked.
        let (out, client, size) = unsafe {
            (output("cache", cache)?, client.as_ref(), identity.cast::<usize>().as_ref())
        };
        let client = &required("client", client)?.0;
        if *required("identity", size)? != size_of::<kvdock_identity>() {
            return Err(invalid("struct_size", "is not this library's sizeof(kvdock_identity)"));
        }
        // SAFETY: it is not null and has this size; the header requires valid strings in it.
        let (block_bytes, identity) =
            unsafe { ((*identity).block_bytes, (*identity).read(client.tenant())?) };
        if block_bytes == 0 {
            return Err(invalid("block_bytes", "is zero"));
        }
        let namespace = client.namespace(identity)?;
        *out = Box::into_raw(Box::new(kvdock_cache { namespace, block_bytes }));
        Ok(())
    })
}

/// Opens another handle on the same identity, for the blocks of one end user.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_with_cache_salt(
    cache: *const kvdock_cache,
    cache_salt: *const u8,
    length: usize,
    salted: *mut *mut kvdock_cache,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers.
        let (out, cache, salt) = unsafe {
            (output("salted", salted)?, cache.as_ref(), array("cache_salt", cache_salt, length)?)
        };
        let &kvdock_cache { ref namespace, block_bytes } = required("cache", cache)?;
        let namespace = namespace.with_cache_salt(salt);
        *out = Box::into_raw(Box::new(kvdock_cache { namespace, block_bytes }));
        Ok(())
    })
}

/// Frees a cache handle, which may be null. Its transfers stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_cache_close(cache: *mut kvdock_cache) {
    // SAFETY: it is null or came from `kvdock_cache_open`, and is not used again.
    unsafe { free(cache) }
}

/// Sets `blocks` to the number of the prompt's leading blocks that are cached now.
///
/// It is `KVDOCK_MISS` only if the node gave no answer; `blocks` is set then too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_lookup(
    cache: *const kvdock_cache,
    prompt: *const kvdock_prompt,
    blocks: *mut usize,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers.
        let (out, cache) =
            unsafe { (output("blocks", blocks)?, required("cache", cache.as_ref())?) };
        // SAFETY: as above.
        let report = cache.namespace.lookup(&unsafe { cache.chain(prompt) }?);
        *out = (0..).take_while(|&block| report.length(block) == Some(cache.block_bytes)).count();
        report
            .error()
            .map_or(Ok(()), |error| Err(Failure(kvdock_status::KvdockMiss, error.to_string())))
    })
}

impl kvdock_cache {
    /// # Safety
    /// `prompt` is null or valid, and so are its arrays.
    pub(crate) unsafe fn chain(
        &self,
        prompt: *const kvdock_prompt,
    ) -> Result<Vec<BlockId>, Failure> {
        // SAFETY: the caller's promise.
        let (tokens, salt) = unsafe {
            let prompt = required("prompt", prompt.as_ref())?;
            let tokens = array("tokens", prompt.tokens, prompt.token_count)?;
            (tokens, array("salt", prompt.salt, prompt.salt_length)?)
        };
        let extras = if salt.is_empty() { &[][..] } else { &[salt] };
        Ok(self.namespace.keys().chain(tokens, extras))
    }
}

impl kvdock_identity {
    /// # Safety
    /// Each of its strings is null or valid.
    unsafe fn read(&self, tenant: &str) -> Result<CacheIdentity, Failure> {
        // SAFETY: the caller's promise.
        let optional =
            |name, field| Ok::<_, Failure>(unsafe { text(name, field) }?.map(String::from));
        let given = |name, field| required(name, optional(name, field)?);
        let share = |kvdock_share { first, count, total }| Share { first, count, total };
        Ok(CacheIdentity {
            tenant: tenant.into(),
            trust_domain: optional("trust_domain", self.trust_domain)?.unwrap_or("default".into()),
            weights: given("weights", self.weights)?,
            adapter: optional("adapter", self.adapter)?,
            model_config: given("model_config", self.model_config)?,
            tokenizer: given("tokenizer", self.tokenizer)?,
            dtype: given("dtype", self.dtype)?,
            quantization: optional("quantization", self.quantization)?,
            layout: given("layout", self.layout)?,
            cache_group: self.cache_group,
            tokens_per_block: self.tokens_per_block,
            layers: share(self.layers),
            heads: share(self.heads),
        })
    }
}
