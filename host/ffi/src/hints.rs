//! What should become of a prompt's blocks, and of an end user's.

use std::ffi::c_char;
use std::time::Duration;

use kvdock::{BlockId, Namespace, Outcome, Report};

use crate::boundary::{Failure, array, guard, invalid, kvdock_status, required, text};
use crate::cache::{kvdock_cache, kvdock_client, kvdock_prompt};

/// Keeps a prompt's blocks ahead of the tenant's others for `time_ms`. They need not be stored yet.
///
/// A null `session_id` stands for this very prompt, here and in the functions below. They all give
/// `KVDOCK_MISS` if the node refuses or does not answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_retain(
    cache: *const kvdock_cache,
    prompt: *const kvdock_prompt,
    time_ms: u32,
    session_id: *const c_char,
) -> kvdock_status {
    let time = Duration::from_millis(time_ms.into());
    // SAFETY: the header requires valid pointers.
    unsafe { hint(cache, Some(prompt), session_id, |own, ids, id| own.retain(ids, time, id)) }
}

/// Retains a prompt's blocks until they are released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_pin(
    cache: *const kvdock_cache,
    prompt: *const kvdock_prompt,
    session_id: *const c_char,
) -> kvdock_status {
    // SAFETY: the header requires valid pointers.
    unsafe { hint(cache, Some(prompt), session_id, Namespace::pin) }
}

/// Ends what `session_id` retains or pins, and has those blocks and the prompt's evicted first.
/// `prompt` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_release(
    cache: *const kvdock_cache,
    prompt: *const kvdock_prompt,
    session_id: *const c_char,
) -> kvdock_status {
    // SAFETY: the header requires valid pointers.
    unsafe { hint(cache, (!prompt.is_null()).then_some(prompt), session_id, Namespace::release) }
}

/// Starts to bring a prompt's blocks from flash or the cold tier into the node's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_prefetch(
    cache: *const kvdock_cache,
    prompt: *const kvdock_prompt,
) -> kvdock_status {
    // SAFETY: the header requires valid pointers.
    unsafe { hint(cache, Some(prompt), std::ptr::null(), |own, ids, _| own.prefetch(ids)) }
}

/// Erases the tenant's blocks that were stored through `kvdock_with_cache_salt` with this salt, of
/// every model. After `KVDOCK_MISS` some may be left, so call it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_erase(
    client: *const kvdock_client,
    cache_salt: *const u8,
    length: usize,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers.
        let (client, salt) = unsafe { (client.as_ref(), array("cache_salt", cache_salt, length)?) };
        if salt.is_empty() {
            return Err(invalid("cache_salt", "is empty"));
        }
        required("client", client)?.0.erase(&[salt]).map_err(|error| miss(&error))
    })
}

/// # Safety
/// Each pointer is null or valid.
unsafe fn hint(
    cache: *const kvdock_cache,
    prompt: Option<*const kvdock_prompt>,
    session_id: *const c_char,
    call: impl FnOnce(&Namespace, &[BlockId], &str) -> Report,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the caller's promise.
        let (cache, session_id) =
            unsafe { (required("cache", cache.as_ref())?, text("session_id", session_id)?) };
        // SAFETY: as above.
        let ids = prompt.map(|prompt| unsafe { cache.chain(prompt) }).transpose()?;
        let report = call(&cache.namespace, &ids.unwrap_or_default(), session_id.unwrap_or(""));
        let refusal = report.outcomes().iter().find(|own| matches!(own, Outcome::Refused(_)));
        let failure = report.error().map(miss).or(refusal.map(miss));
        failure.map_or(Ok(()), Err)
    })
}

fn miss(cause: &impl ToString) -> Failure {
    Failure(kvdock_status::KvdockMiss, cause.to_string())
}
