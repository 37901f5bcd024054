//! The shim's shared buffer as a Python buffer, and its registration of other memory.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::memory::{Piece, piece};
use crate::values::to_python;

#[pyclass(frozen, weakref, module = "kvdock")]
#[derive(Debug)]
pub struct SharedBuffer {
    buffer: kvdock::SharedBuffer,
    length: usize,
}

#[pymethods]
impl SharedBuffer {
    #[new]
    fn new(py: Python<'_>, size: usize) -> PyResult<Self> {
        let buffer = py.detach(|| kvdock::SharedBuffer::new(size)).map_err(to_python)?;
        Ok(Self { buffer, length: size })
    }

    fn reclaim(&self) -> bool {
        self.buffer.reclaim()
    }

    /// The caller keeps its descriptor.
    #[pyo3(name = "_set_twin")]
    fn set_twin(&self, dma_buf: RawFd, address: usize) -> PyResult<()> {
        if dma_buf < 0 {
            return Err(PyValueError::new_err("a descriptor cannot be negative"));
        }
        // SAFETY: it is not -1, and is used only for a duplicate, which fails if it is not open.
        let own = unsafe { BorrowedFd::borrow_raw(dma_buf) }.try_clone_to_owned()?;
        self.buffer.set_twin(own, address);
        Ok(())
    }

    #[getter(_twin_fault)]
    fn twin_fault(&self) -> Option<&str> {
        self.buffer.twin_fault()
    }

    fn __len__(&self) -> usize {
        self.length
    }

    unsafe fn __getbuffer__(
        own: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (start, length) = (own.get().buffer.as_raw().cast(), own.get().length.cast_signed());
        // SAFETY: Python gives a valid view, which then keeps this object and its memory alive.
        match unsafe { ffi::PyBuffer_FillInfo(view, own.as_ptr(), start, length, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(own.py())),
        }
    }
}

#[pyclass(frozen)]
#[derive(Debug)]
pub struct Registration {
    /// Before the memory, so that it is dropped first.
    _registration: kvdock::Registration,
    _memory: Piece,
}

#[pymethods]
impl Registration {
    #[new]
    fn new(memory: &Bound<'_, PyAny>) -> PyResult<Self> {
        let _memory = piece(memory, true)?;
        // SAFETY: the piece keeps the memory valid, and so does each call's own view of it.
        let _registration = unsafe { kvdock::Registration::new(_memory.bytes()) };
        Ok(Self { _registration: _registration.map_err(to_python)?, _memory })
    }
}
