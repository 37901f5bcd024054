//! Python objects as the shim's buffers.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem::MaybeUninit;

use kvdock::{Destination, Source};
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyMemoryView, PyTuple};

#[derive(Debug)]
pub struct Piece {
    /// Nobody else has this view, so its exporter can neither free nor resize the memory. A `Py`
    /// may be dropped on any thread.
    _view: Py<PyMemoryView>,
    address: usize,
    length: usize,
}

/// One block's memory. `WRITABLE` says whether every piece was exported as writable.
#[derive(Debug)]
pub struct Block<const WRITABLE: bool>(Vec<Piece>);

impl<const WRITABLE: bool> Block<WRITABLE> {
    /// From a buffer or a tensor, or a list or tuple of them.
    pub fn new(block: &Bound<'_, PyAny>) -> PyResult<Self> {
        if block.is_instance_of::<PyList>() || block.is_instance_of::<PyTuple>() {
            block.try_iter()?.map(|item| piece(&item?, WRITABLE)).collect::<PyResult<_>>().map(Self)
        } else {
            Ok(Self(vec![piece(block, WRITABLE)?]))
        }
    }
}

/// A later block would overwrite an earlier one after that had been verified.
pub fn check_apart<'a>(blocks: impl Iterator<Item = &'a Block<true>>) -> PyResult<()> {
    let pieces = blocks.flat_map(|block| &block.0);
    let mut spans: Vec<_> =
        pieces.map(|p| (p.address, p.length)).filter(|span| span.1 > 0).collect();
    spans.sort_unstable();
    if spans.windows(2).any(|pair| pair[0].0 + pair[0].1 > pair[1].0) {
        return Err(PyValueError::new_err("two destinations overlap; give each its own memory"));
    }
    Ok(())
}

pub fn piece(object: &Bound<'_, PyAny>, must_be_writable: bool) -> PyResult<Piece> {
    static AS_BYTES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let view = PyMemoryView::from(object).or_else(|_| {
        PyMemoryView::from(&AS_BYTES.import(py, "kvdock._buffers", "as_bytes")?.call1((object,))?)
    })?;
    let mut buffer = MaybeUninit::<ffi::Py_buffer>::uninit();
    // SAFETY: the thread is attached, and `buffer` is read only if the call has filled it. Its
    // format is a C string, since one was asked for, and is not used after the release.
    let (address, length, is_read_only, has_objects, is_whole) = unsafe {
        if ffi::PyObject_GetBuffer(view.as_ptr(), buffer.as_mut_ptr(), ffi::PyBUF_FULL_RO) != 0 {
            return Err(PyErr::fetch(py));
        }
        let buffer = buffer.assume_init_mut();
        let has_objects = CStr::from_ptr(buffer.format).to_bytes().contains(&b'O');
        let is_whole = ffi::PyBuffer_IsContiguous(buffer, c"C".as_ptr().read()) != 0;
        let facts = (
            buffer.buf.expose_provenance(),
            buffer.len,
            buffer.readonly != 0,
            has_objects,
            is_whole,
        );
        ffi::PyBuffer_Release(buffer);
        facts
    };
    if !is_whole {
        let remedy = "make it contiguous, or give a list of its contiguous pieces";
        return Err(PyValueError::new_err(format!(
            "a buffer has gaps or is not in C order; {remedy}"
        )));
    }
    if has_objects {
        return Err(PyValueError::new_err("a buffer holds Python objects, and not plain data"));
    }
    if must_be_writable && is_read_only {
        return Err(PyValueError::new_err(
            "a destination is read-only; use a bytearray or an array",
        ));
    }
    Ok(Piece { _view: view.unbind(), address, length: length.cast_unsigned() })
}

impl Piece {
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(self.address),
            self.length,
        )
    }
}

impl Source for Block<false> {
    fn pieces<'a>(&'a self, mut visit: impl FnMut(&'a [u8])) {
        for piece in self.0.iter().filter(|piece| piece.length > 0) {
            // SAFETY: the view keeps the memory valid. As with `socket.send`, the caller must not
            // change it meanwhile; if it does, the block fails its checksum.
            visit(unsafe { &*piece.bytes() });
        }
    }
}

impl Destination for Block<true> {
    fn pieces_mut<'a>(&'a mut self, mut visit: impl FnMut(&'a mut [u8])) {
        for piece in self.0.iter().filter(|piece| piece.length > 0) {
            // SAFETY: the view keeps the memory valid, it is writable, and `check_apart` has
            // passed. As with `socket.recv_into`, the caller must leave it alone meanwhile.
            visit(unsafe { &mut *piece.bytes() });
        }
    }
}
