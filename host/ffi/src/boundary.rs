//! What every function does at the border: check pointers, catch panics, and report errors.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What a function returns. After anything but `KVDOCK_OK`, `kvdock_last_error` has the cause.
///
/// Every pointer that a function takes must be valid or null. A null one is
/// `KVDOCK_INVALID_ARGUMENT` unless its description allows it. Any thread may use any handle.
#[repr(i32)]
#[allow(clippy::enum_variant_names)] // C has one namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum kvdock_status {
    KvdockOk = 0,
    /// The transfer is not done yet.
    KvdockPending = 1,
    /// Not every block was moved, or the node gave no answer. Compute the rest.
    KvdockMiss = 2,
    KvdockInvalidArgument = 3,
    /// The prompt does not fill one of the blocks. Only full blocks are cached.
    KvdockPartialBlock = 4,
    /// A block's pieces do not add up to the identity's `block_bytes`.
    KvdockWrongLayout = 5,
    /// The token file cannot be used, or the system refused a thread.
    KvdockSetupFailed = 6,
    /// A fault in kvdock itself.
    KvdockInternalError = 7,
}

pub struct Failure(pub kvdock_status, pub String);

impl From<kvdock::Error> for Failure {
    fn from(error: kvdock::Error) -> Self {
        let status = match error {
            kvdock::Error::Identity(_) => kvdock_status::KvdockInvalidArgument,
            _ => kvdock_status::KvdockSetupFailed,
        };
        Self(status, error.to_string())
    }
}

pub fn invalid(name: &str, problem: &str) -> Failure {
    Failure(kvdock_status::KvdockInvalidArgument, format!("`{name}` {problem}"))
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The cause of this thread's last status other than `KVDOCK_OK`. Valid until its next call.
#[unsafe(no_mangle)]
pub extern "C" fn kvdock_last_error() -> *const c_char {
    LAST_ERROR.try_with(|error| error.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs a function's body, so that no panic leaves it.
pub fn guard(body: impl FnOnce() -> Result<(), Failure>) -> kvdock_status {
    let Failure(status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return kvdock_status::KvdockOk,
        Ok(Err(failure)) => failure,
        Err(_) => Failure(kvdock_status::KvdockInternalError, kvdock::Error::Internal.to_string()),
    };
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|error| error.replace(message));
    status
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T, Failure> {
    value.ok_or_else(|| invalid(name, "is null"))
}

/// # Safety
/// `text` is null, or a C string that outlives `'a`.
pub unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<Option<&'a str>, Failure> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|_| invalid(name, "is not UTF-8"))
}

/// # Safety
/// `start` is null, or points to `count` values that outlive `'a`.
pub unsafe fn array<'a, T>(name: &str, start: *const T, count: usize) -> Result<&'a [T], Failure> {
    match (start.is_null(), count) {
        (_, 0) => Ok(&[]),
        (true, _) => Err(invalid(name, "is null")),
        _ if count > isize::MAX as usize / size_of::<T>() => Err(invalid(name, "is too long")),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

/// Clears a result, so that it is null or zero after a failure.
///
/// # Safety
/// `place` is null, or can be written for `'a`.
pub unsafe fn output<'a, T: Default>(name: &str, place: *mut T) -> Result<&'a mut T, Failure> {
    // SAFETY: the caller's promise.
    let place = unsafe { place.cast::<std::mem::MaybeUninit<T>>().as_mut() };
    Ok(required(name, place)?.write(T::default()))
}

/// # Safety
/// `handle` is null or from `Box::into_raw`, and is not used again.
pub unsafe fn free<T>(handle: *mut T) {
    guard(|| {
        // SAFETY: the caller's promise.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    });
}
