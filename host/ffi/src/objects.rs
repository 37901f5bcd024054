//! Blocks of any size under keys of the caller's own, for callers that never see the tokens.

use std::ffi::c_char;

use kvdock::{BlockId, CacheIdentity, Namespace, Pending};

use crate::boundary::{
    Failure, array, free, guard, invalid, kvdock_status, output, required, text,
};
use crate::cache::kvdock_client;
use crate::transfer::{Block, Blocks, kvdock_piece, kvdock_transfer};

/// The objects under one name. Python's `client.namespace(name)` has the same ones.
#[derive(Debug)]
pub struct kvdock_namespace(Namespace);

/// A block with a key of the caller's own, and where it is in memory. The description is copied.
#[repr(C)]
#[derive(Debug)]
pub struct kvdock_object {
    /// It must not be empty.
    pub key: *const u8,
    pub key_length: usize,
    pub pieces: *const kvdock_piece,
    pub piece_count: usize,
}

/// Opens the objects under `name`. kvdock cannot tell what they hold, so the name and the keys
/// must cover everything that changes their bytes, such as the weights and the layout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_namespace_open(
    client: *const kvdock_client,
    name: *const c_char,
    opened: *mut *mut kvdock_namespace,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers.
        let (out, client, name) =
            unsafe { (output("opened", opened)?, client.as_ref(), text("name", name)?) };
        let (client, name) = (&required("client", client)?.0, required("name", name)?);
        if name.is_empty() {
            return Err(invalid("name", "is empty"));
        }
        let namespace = client.namespace(CacheIdentity::opaque(client.tenant(), name))?;
        *out = Box::into_raw(Box::new(kvdock_namespace(namespace)));
        Ok(())
    })
}

/// Frees a namespace handle, which may be null. Its transfers stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_namespace_close(space: *mut kvdock_namespace) {
    // SAFETY: it is null or came from `kvdock_namespace_open`, and is not used again.
    unsafe { free(space) }
}

/// Sets each of `count` `lengths` to the size of that object, or to 0 if it is not cached now.
/// It reads only the objects' keys.
///
/// It is `KVDOCK_MISS` only if a node gave no answer; `lengths` are set then too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_find(
    space: *const kvdock_namespace,
    objects: *const kvdock_object,
    count: usize,
    lengths: *mut usize,
) -> kvdock_status {
    guard(|| {
        // SAFETY: the header requires valid pointers.
        let (space, objects) = unsafe { (space.as_ref(), array("objects", objects, count)?) };
        let namespace = &required("space", space)?.0;
        if lengths.is_null() && count > 0 {
            return Err(invalid("lengths", "is null"));
        }
        // SAFETY: as above.
        let ids = objects.iter().map(|object| unsafe { object.id(namespace) });
        let report = namespace.lookup(&ids.collect::<Result<Vec<_>, _>>()?);
        for object in 0..count {
            // SAFETY: it is not null, and the header requires room for `count`.
            unsafe { lengths.add(object).write(report.length(object).unwrap_or(0)) };
        }
        report
            .error()
            .map_or(Ok(()), |error| Err(Failure(kvdock_status::KvdockMiss, error.to_string())))
    })
}

/// Starts storing objects. One whose key is cached already keeps its old bytes and counts as
/// stored; `kvdock_transfer_existing` tells whether there were any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_store(
    space: *const kvdock_namespace,
    objects: *const kvdock_object,
    count: usize,
    transfer: *mut *mut kvdock_transfer,
) -> kvdock_status {
    // SAFETY: the header requires valid pointers.
    guard(|| unsafe { start(space, objects, count, transfer, |own, all| Ok(own.start_store(all))) })
}

/// Starts loading objects into pieces that do not overlap. An object of another size than its
/// pieces is a miss. Only the objects that `kvdock_transfer_wait` counts may be used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvdock_load(
    space: *const kvdock_namespace,
    objects: *const kvdock_object,
    count: usize,
    transfer: *mut *mut kvdock_transfer,
) -> kvdock_status {
    let load = |namespace: &Namespace, blocks: Blocks| match overlap(&blocks) {
        true => Err(invalid("pieces", "overlap, so one object would overwrite another")),
        false => Ok(namespace.start_load(blocks)),
    };
    // SAFETY: the header requires valid pointers.
    guard(|| unsafe { start(space, objects, count, transfer, load) })
}

/// # Safety
/// Each pointer is null or valid, and so are those inside.
unsafe fn start(
    space: *const kvdock_namespace,
    objects: *const kvdock_object,
    count: usize,
    transfer: *mut *mut kvdock_transfer,
    call: fn(&Namespace, Blocks) -> Result<Pending<Blocks>, Failure>,
) -> Result<(), Failure> {
    // SAFETY: the caller's promise.
    let (out, space, objects) = unsafe {
        (output("transfer", transfer)?, space.as_ref(), array("objects", objects, count)?)
    };
    let namespace = &required("space", space)?.0;
    // SAFETY: the caller's promise.
    let blocks = objects.iter().map(|own| unsafe { Ok((own.id(namespace)?, own.memory()?)) });
    let pending = call(namespace, blocks.collect::<Result<_, Failure>>()?)?;
    *out = Box::into_raw(Box::new(kvdock_transfer(pending)));
    Ok(())
}

fn overlap(blocks: &Blocks) -> bool {
    let pieces = blocks.iter().flat_map(|(_, block)| &block.0);
    let mut pieces: Vec<_> = pieces.map(|piece| (piece.addr(), piece.len())).collect();
    pieces.sort_unstable();
    pieces.windows(2).any(|pair| pair[1].0 - pair[0].0 < pair[0].1)
}

impl kvdock_object {
    /// # Safety
    /// Its key is null or valid.
    unsafe fn id(&self, namespace: &Namespace) -> Result<BlockId, Failure> {
        // SAFETY: the caller's promise.
        match unsafe { array("key", self.key, self.key_length) }? {
            [] => Err(invalid("key", "is empty")),
            key => Ok(namespace.keys().named(None, key)),
        }
    }

    /// # Safety
    /// Its list of pieces is null or valid.
    unsafe fn memory(&self) -> Result<Block, Failure> {
        // SAFETY: the caller's promise.
        let block = Block::new(unsafe { array("pieces", self.pieces, self.piece_count) }?)?;
        if block.0.is_empty() { Err(invalid("pieces", "hold no bytes")) } else { Ok(block) }
    }
}
