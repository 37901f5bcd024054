//! The plain values that cross between Rust and Python.

use std::time::Duration;

use kvdock::{CacheIdentity, Share};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyType;

pyo3::create_exception!(kvdock, Error, PyException, "The client cannot be set up, or has no node.");

pub fn to_python(error: kvdock::Error) -> PyErr {
    match error {
        kvdock::Error::Identity(_) => PyValueError::new_err(error.to_string()),
        _ => Error::new_err(error.to_string()),
    }
}

pub fn duration(seconds: f64) -> PyResult<Duration> {
    match Duration::try_from_secs_f64(seconds) {
        Ok(duration) => Ok(duration),
        Err(_) if seconds > 0.0 => Ok(Duration::MAX),
        Err(_) => Err(PyValueError::new_err("a timeout must be zero or more seconds")),
    }
}

/// Reads a `kvdock.CacheIdentity`.
pub fn identity(fields: &Bound<'_, PyAny>, tenant: &str) -> PyResult<CacheIdentity> {
    fn get<'py, T: FromPyObjectOwned<'py>>(fields: &Bound<'py, PyAny>, name: &str) -> PyResult<T> {
        fields.getattr(name)?.extract::<T>().map_err(|error| {
            let error: PyErr = error.into();
            PyValueError::new_err(format!("identity field `{name}` cannot be used: {error}"))
        })
    }
    let share = |name| get(fields, name).map(|(first, count, total)| Share { first, count, total });
    Ok(CacheIdentity {
        tenant: tenant.into(),
        trust_domain: get(fields, "trust_domain")?,
        weights: get(fields, "weights")?,
        adapter: get(fields, "adapter")?,
        model_config: get(fields, "model_config")?,
        tokenizer: get(fields, "tokenizer")?,
        dtype: get(fields, "dtype")?,
        quantization: get(fields, "quantization")?,
        layout: get(fields, "layout")?,
        cache_group: get(fields, "cache_group")?,
        tokens_per_block: get(fields, "tokens_per_block")?,
        layers: share("layers")?,
        heads: share("heads")?,
    })
}

/// A block's key and its place in its chain.
#[pyclass(frozen, eq, hash, module = "kvdock")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId(pub kvdock::BlockId);

type Parts = ([u8; 32], u32, [u64; 2]);

#[pymethods]
impl BlockId {
    #[getter]
    fn key(&self) -> [u8; 32] {
        self.0.key().0
    }

    #[getter]
    fn depth(&self) -> u32 {
        self.0.depth()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (Parts,))> {
        Ok((py.get_type::<Self>().getattr("_from_parts")?, (self.0.into_parts(),)))
    }

    #[classmethod]
    fn _from_parts(_: &Bound<'_, PyType>, parts: Parts) -> Self {
        Self(kvdock::BlockId::from_parts(parts))
    }

    fn __repr__(&self) -> String {
        format!("BlockId({}, depth={})", self.0.key(), self.0.depth())
    }
}

/// The outcome of each block of a call, in the call's order.
#[pyclass(frozen, module = "kvdock")]
#[derive(Debug)]
pub struct Report(pub kvdock::Report);

#[pymethods]
impl Report {
    #[getter]
    fn prefix(&self) -> usize {
        self.0.prefix()
    }

    #[getter]
    fn ok(&self) -> Vec<bool> {
        self.0.outcomes().iter().map(|outcome| outcome.is_ok()).collect()
    }

    #[getter]
    fn outcomes(&self) -> Vec<&'static str> {
        self.0.outcomes().iter().map(|outcome| outcome.name()).collect()
    }

    #[getter]
    fn lengths(&self) -> Vec<Option<usize>> {
        (0..self.0.outcomes().len()).map(|block| self.0.length(block)).collect()
    }

    #[getter]
    fn on_its_way(&self) -> Vec<bool> {
        (0..self.0.outcomes().len()).map(|block| self.0.is_on_its_way(block)).collect()
    }

    #[getter(_on_device)]
    fn on_device(&self) -> Vec<bool> {
        (0..self.0.outcomes().len()).map(|block| self.0.is_on_device(block)).collect()
    }

    #[getter]
    fn error(&self) -> Option<String> {
        let is_fault =
            |outcome: &&kvdock::Outcome| !outcome.is_ok() && **outcome != kvdock::Outcome::Absent;
        let refusal = || self.0.outcomes().iter().find(is_fault).map(ToString::to_string);
        self.0.error().map(ToString::to_string).or_else(refusal)
    }

    fn __bool__(&self) -> bool {
        self.prefix() == self.0.outcomes().len()
    }

    fn __repr__(&self) -> String {
        let error = self.error().map_or(String::new(), |error| format!(", error={error:?}"));
        format!("Report(prefix={} of {}{error})", self.prefix(), self.0.outcomes().len())
    }
}
