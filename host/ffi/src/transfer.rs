//! Exports and imports, which run in the background.

use std::ffi::c_void;
use std::time::Duration;

use kvdock::{BlockId, Destination, Outcome, Pending, Report, Source};

use crate::boundary::{Failure, array, free, guard, invalid, kvdock_status, output, required};
use crate::cache::{kvdock_cache, kvdock_prompt};

/// Part of a block, in host memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct kvdock_piece {
    pub data: *mut c_void,
    pub length: usize,
}

/// Consecutive blocks of a prompt, and where each is in memory. The description is copied.
#[repr(C)]
#[derive(Debug)]
pub struct kvdock_blocks {
    /// The first one's position in the prompt.
    pub first: usize,
    pub count: usize,
    /// `count` times `pieces_per_block` of them, block after block.
    pub pieces: *const kvdock_piece,
    pub pieces_per_block: usize,
}

/// Blocks on their way to or from the cache. Their memory must stay valid and be left alone until
/// it is done.
#[derive(Debug)]
pub struct kvdock_transfer(pub(crate) Pending<Blocks>);

pub(crate) type Blocks = Vec<(BlockId, Block)>;

/// Pieces that are neither null nor empty.
#[derive(Debug)]
pub(crate) struct Block(pub(crate) Vec<*mut [u8]>);

// SAFETY: the header has the caller leave the memory to the transfer, on whatever thread.
unsafe impl Send for Block {}

impl Source for Block {
    fn pieces<'a>(&'a self, visit: impl FnMut(&'a [u8])) {
        // SAFETY: the header requires it to stay valid and unchanged until the transfer is done.
        self.0.iter().map(|&piece| unsafe { &*piece }).for_each(visit);
    }
}

impl Destination for Block {
    fn pieces_mut<'a>(&'a mut self, visit: impl FnMut(&'a mut [u8])) {
        // SAFETY: as above, and the header requires an import's pieces not to overlap.
        self.0.iter().map(|&piece| unsafe { &mut *piece }).for_each(visit);
    }
}

/// Starts storing blocks. One that is cached already stays as it is, and counts as stored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_export(
    cache: *const kvdock_cache,
    prompt: *const kvdock_prompt,
    blocks: *const kvdock_blocks,
    transfer: *mut *mut kvdock_transfer,
) -> kvdock_status {
    // SAFETY: the header requires valid pointers.
    guard(|| unsafe { start(cache, prompt, blocks, transfer, kvdock::Namespace::start_store) })
}

/// Starts loading blocks into pieces that do not overlap. Only the blocks that
/// `kvdock_transfer_wait` counts may be used; the others' memory may hold anything.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_import(
    cache: *const kvdock_cache,
    prompt: *const kvdock_prompt,
    blocks: *const kvdock_blocks,
    transfer: *mut *mut kvdock_transfer,
) -> kvdock_status {
    // SAFETY: the header requires valid pointers.
    guard(|| unsafe { start(cache, prompt, blocks, transfer, kvdock::Namespace::start_load) })
}

/// Waits at most `timeout_ms` for a transfer; 0 only looks.
///
/// Unless it is `KVDOCK_PENDING`, the transfer is done, and `blocks` is the number of its leading
/// blocks that were moved whole. `KVDOCK_OK` means all of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_transfer_wait(
    transfer: *const kvdock_transfer,
    timeout_ms: u32,
    blocks: *mut usize,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers.
        let (out, transfer) = unsafe { (output("blocks", blocks)?, transfer.as_ref()) };
        let transfer = required("transfer", transfer)?;
        transfer.0.wait_for(Duration::from_millis(timeout_ms.into()));
        let report = transfer.report()?;
        *out = report.prefix();
        let Some(outcome) = report.outcomes().get(*out) else { return Ok(()) };
        let cause = report.error().map_or(outcome.to_string(), ToString::to_string);
        Err(Failure(kvdock_status::KvdockMiss, cause))
    })
}

/// Sets `blocks` to how many blocks a finished export or store found cached, and left as they were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_transfer_existing(
    transfer: *const kvdock_transfer,
    blocks: *mut usize,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers.
        let (out, transfer) = unsafe { (output("blocks", blocks)?, transfer.as_ref()) };
        let report = required("transfer", transfer)?.report()?;
        *out = report.outcomes().iter().filter(|&&outcome| outcome == Outcome::Exists).count();
        Ok(())
    })
}

/// Ends a transfer, which may be null. Once this returns, nothing touches its memory, unless that
/// is in a `kvdock_buffer` that has yet to be reclaimed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_transfer_cancel(transfer: *const kvdock_transfer) {
    guard(|| {
        // SAFETY: the header requires a valid pointer.
        if let Some(kvdock_transfer(pending)) = unsafe { transfer.as_ref() }
            && !pending.is_done()
        {
            pending.cancel();
            pending.wait_for(Duration::MAX);
        }
        Ok(())
    });
}

/// Cancels a transfer if it is not done, and frees it. It may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_transfer_free(transfer: *mut kvdock_transfer) {
    // SAFETY: it is null or came from `start`, and is not used again.
    unsafe {
        kvdock_transfer_cancel(transfer);
        free(transfer);
    }
}

impl kvdock_transfer {
    fn report(&self) -> Result<Report, Failure> {
        let unfinished =
            || Failure(kvdock_status::KvdockPending, "the transfer is not done".into());
        self.0.report().ok_or_else(unfinished)
    }
}

/// # Safety
/// Each pointer is null or valid, and so are those inside.
unsafe fn start(
    cache: *const kvdock_cache,
    prompt: *const kvdock_prompt,
    blocks: *const kvdock_blocks,
    transfer: *mut *mut kvdock_transfer,
    call: fn(&kvdock::Namespace, Blocks) -> Pending<Blocks>,
) -> Result<(), Failure> {
    // SAFETY: the caller's promise.
    let (out, cache, blocks) = unsafe {
        let out = output("transfer", transfer)?;
        (out, required("cache", cache.as_ref())?, required("blocks", blocks.as_ref())?)
    };
    let &kvdock_blocks { first, count, pieces, pieces_per_block } = blocks;
    // SAFETY: the caller's promise.
    let chain = unsafe { cache.chain(prompt) }?;
    let ids = chain.get(first..first.saturating_add(count)).ok_or_else(|| {
        let problem = format!("the prompt fills only {} blocks; leave out the rest", chain.len());
        Failure(kvdock_status::KvdockPartialBlock, problem)
    })?;
    if pieces_per_block == 0 {
        return Err(invalid("pieces_per_block", "is zero"));
    }
    // SAFETY: the caller's promise.
    let pieces = unsafe { array("pieces", pieces, count.saturating_mul(pieces_per_block)) }?;
    let memory =
        pieces.chunks(pieces_per_block).map(|pieces| Block::of_size(pieces, cache.block_bytes));
    let blocks = ids.iter().zip(memory).map(|(&id, block)| Ok((id, block?)));
    let blocks = blocks.collect::<Result<_, Failure>>()?;
    *out = Box::into_raw(Box::new(kvdock_transfer(call(&cache.namespace, blocks))));
    Ok(())
}

impl Block {
    fn of_size(pieces: &[kvdock_piece], block_bytes: usize) -> Result<Self, Failure> {
        let bytes = pieces.iter().map(|piece| piece.length).fold(0, usize::saturating_add);
        if bytes != block_bytes {
            let problem = format!("a block has {bytes} bytes, and the identity says {block_bytes}");
            return Err(Failure(kvdock_status::KvdockWrongLayout, problem));
        }
        Self::new(pieces)
    }

    pub(crate) fn new(pieces: &[kvdock_piece]) -> Result<Self, Failure> {
        let memory = |piece: &kvdock_piece| match piece.data.is_null() {
            true => Err(invalid("data", "is null")),
            false => Ok(std::ptr::slice_from_raw_parts_mut(piece.data.cast(), piece.length)),
        };
        pieces
            .iter()
            .filter(|piece| piece.length > 0)
            .map(memory)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}
