//! Keeps a forked child away from its parent's connections.

use pyo3::PyResult;

use crate::values::Error;

/// A value that only the process that made it may use or drop. A child has a copy of the value
/// but not of its threads, and shares its sockets with the parent.
#[derive(Debug)]
pub struct Local<T> {
    value: Option<T>,
    process: u32,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), process: std::process::id() }
    }

    pub fn get(&self) -> PyResult<&T> {
        let value = self.value.as_ref().filter(|_| self.process == std::process::id());
        value.ok_or_else(|| Error::new_err("this belongs to the process that forked this one"))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}
