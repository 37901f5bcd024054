//! A client and its namespaces.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use kvdock::{CacheIdentity, Options};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyString};

use crate::memory::{Block, check_apart};
use crate::process::Local;
use crate::transfer::{Transfer, run};
use crate::values::{BlockId, Report, duration, identity, to_python};

#[pyclass(frozen)]
#[derive(Debug)]
pub struct Client {
    options: Options,
    client: Local<kvdock::Client>,
}

impl Client {
    fn open(options: Options) -> PyResult<Self> {
        let client = kvdock::Client::new(options.clone()).map_err(to_python)?;
        Ok(Self { options, client: Local::new(client) })
    }
}

#[pymethods]
impl Client {
    #[new]
    fn new(
        server: Option<&str>,
        token_file: Option<PathBuf>,
        timeout: f64,
        lanes: Option<NonZeroUsize>,
        link: Option<&str>,
    ) -> PyResult<Self> {
        let mut options = Options::locate(server, token_file.as_deref()).map_err(to_python)?;
        options.timeout = duration(timeout)?;
        options.lanes = lanes.unwrap_or(options.lanes);
        let chosen = link.map_or(Ok(options.link), Options::parse_link);
        options.link = chosen.map_err(|error| PyValueError::new_err(error.to_string()))?;
        Self::open(options)
    }

    /// A client with the same options and its own connections, for after a fork.
    fn reopen(&self) -> PyResult<Self> {
        Self::open(self.options.clone())
    }

    #[getter]
    fn tenant(&self) -> &str {
        self.options.token.tenant()
    }

    fn namespace(
        &self,
        named: &Bound<'_, PyAny>,
        timeout: f64,
        model_name: Option<&str>,
    ) -> PyResult<Namespace> {
        let identity = match named.cast::<PyString>() {
            Ok(name) => CacheIdentity::opaque(self.tenant(), name.to_str()?),
            Err(_) => identity(named, self.tenant())?,
        };
        let mut namespace = self.client.get()?.namespace(identity).map_err(to_python)?;
        if let Some(name) = model_name {
            namespace = namespace.with_model_name(name).map_err(to_python)?;
        }
        Ok(Namespace(Local::new(namespace.with_timeout(duration(timeout)?))))
    }

    fn erase(&self, py: Python<'_>, cache_salts: Vec<PyBackedBytes>) -> PyResult<()> {
        let client = self.client.get()?;
        py.detach(|| client.erase(&cache_salts)).map_err(to_python)
    }

    fn link(&self, py: Python<'_>) -> PyResult<String> {
        let client = self.client.get()?;
        let stats = py.detach(|| client.stats()).map_err(to_python)?;
        Ok(stats.links.iter().map(|link| link.name()).collect::<Vec<_>>().join("+"))
    }

    fn stats(&self, py: Python<'_>) -> PyResult<BTreeMap<String, u64>> {
        let client = self.client.get()?;
        let mut stats = py.detach(|| client.stats()).map_err(to_python)?;
        stats.counters.insert("shards".into(), stats.shards as u64);
        stats.counters.insert("largest_block_bytes".into(), stats.largest_block as u64);
        stats.counters.insert("epoch".into(), stats.epoch);
        stats.counters.insert("nodes".into(), stats.nodes as u64);
        stats.counters.insert("unreachable_nodes".into(), stats.unreachable.len() as u64);
        Ok(stats.counters)
    }
}

#[pyclass(frozen)]
#[derive(Debug)]
pub struct Namespace(Local<kvdock::Namespace>);

#[pymethods]
impl Namespace {
    fn with_cache_salt(&self, cache_salt: &[u8]) -> PyResult<Self> {
        Ok(Self(Local::new(self.0.get()?.with_cache_salt(cache_salt))))
    }

    fn as_replica(&self) -> PyResult<Self> {
        Ok(Self(Local::new(self.0.get()?.as_replica())))
    }

    fn chain(
        &self,
        py: Python<'_>,
        tokens: Vec<u32>,
        extras: Vec<PyBackedBytes>,
    ) -> PyResult<Vec<BlockId>> {
        let (keys, extras): (_, Vec<&[u8]>) =
            (self.0.get()?.keys(), extras.iter().map(|e| &**e).collect());
        Ok(py.detach(|| keys.chain(&tokens, &extras).into_iter().map(BlockId).collect()))
    }

    fn named_chain(
        &self,
        py: Python<'_>,
        names: Vec<PyBackedBytes>,
        parent: Option<PyRef<'_, BlockId>>,
    ) -> PyResult<Vec<BlockId>> {
        let (keys, mut last) = (self.0.get()?.keys(), parent.map(|parent| parent.0));
        let next = |name: &PyBackedBytes| BlockId(*last.insert(keys.named(last.as_ref(), name)));
        Ok(py.detach(|| names.iter().map(next).collect()))
    }

    fn lookup(&self, ids: &Bound<'_, PyAny>) -> PyResult<Report> {
        let (py, ids) = (ids.py(), self.ids(ids)?);
        run(py, self.0.get()?, |namespace| namespace.start_lookup(&ids))
    }

    fn invalidate(&self, ids: &Bound<'_, PyAny>) -> PyResult<Report> {
        let (py, ids) = (ids.py(), self.ids(ids)?);
        run(py, self.0.get()?, |namespace| namespace.start_invalidate(&ids))
    }

    fn store(&self, ids: &Bound<'_, PyAny>, blocks: &Bound<'_, PyAny>) -> PyResult<Report> {
        let blocks = self.pair::<false>(ids, blocks)?;
        run(ids.py(), self.0.get()?, |namespace| namespace.start_store(blocks))
    }

    fn load(&self, ids: &Bound<'_, PyAny>, blocks: &Bound<'_, PyAny>) -> PyResult<Report> {
        let blocks = self.destinations(ids, blocks)?;
        run(ids.py(), self.0.get()?, |namespace| namespace.start_load(blocks))
    }

    fn retain(&self, ids: &Bound<'_, PyAny>, seconds: f64, session_id: &str) -> PyResult<Report> {
        let time = duration(seconds)?;
        self.hint(ids, |namespace, ids| namespace.retain(ids, time, session_id))
    }

    fn pin(&self, ids: &Bound<'_, PyAny>, session_id: &str) -> PyResult<Report> {
        self.hint(ids, |namespace, ids| namespace.pin(ids, session_id))
    }

    fn release(&self, ids: &Bound<'_, PyAny>, session_id: &str) -> PyResult<Report> {
        self.hint(ids, |namespace, ids| namespace.release(ids, session_id))
    }

    fn prefetch(&self, ids: &Bound<'_, PyAny>) -> PyResult<Report> {
        self.hint(ids, kvdock::Namespace::prefetch)
    }

    fn start_lookup(&self, ids: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        Ok(Transfer::new(self.0.get()?.start_lookup(&self.ids(ids)?)))
    }

    fn start_invalidate(&self, ids: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        Ok(Transfer::new(self.0.get()?.start_invalidate(&self.ids(ids)?)))
    }

    fn start_refresh(&self, ids: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        Ok(Transfer::new(self.0.get()?.start_refresh(&self.ids(ids)?)))
    }

    fn start_reorder(&self, ids: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        Ok(Transfer::new(self.0.get()?.start_reorder(&self.ids(ids)?)))
    }

    fn start_reserve(&self, ids: &Bound<'_, PyAny>, reserve_ms: u64) -> PyResult<Transfer> {
        let time = std::time::Duration::from_millis(reserve_ms);
        Ok(Transfer::new(self.0.get()?.start_reserve(&self.ids(ids)?, time)))
    }

    fn start_store(&self, ids: &Bound<'_, PyAny>, blocks: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        Ok(Transfer::new(self.0.get()?.start_store(self.pair::<false>(ids, blocks)?)))
    }

    fn start_load(&self, ids: &Bound<'_, PyAny>, blocks: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        Ok(Transfer::new(self.0.get()?.start_load(self.destinations(ids, blocks)?)))
    }

    fn start_store_with_crcs(
        &self,
        ids: &Bound<'_, PyAny>,
        blocks: &Bound<'_, PyAny>,
        crcs: Vec<u32>,
    ) -> PyResult<Transfer> {
        let blocks = self.pair::<false>(ids, blocks)?;
        if blocks.len() != crcs.len() {
            return Err(PyValueError::new_err("give one CRC for each block"));
        }
        Ok(Transfer::new(self.0.get()?.start_store_with_crcs(blocks, crcs)))
    }

    fn start_load_unverified(
        &self,
        ids: &Bound<'_, PyAny>,
        blocks: &Bound<'_, PyAny>,
        may_use_twins: bool,
    ) -> PyResult<Transfer> {
        let blocks = self.destinations(ids, blocks)?;
        Ok(Transfer::new(self.0.get()?.start_load_unverified(blocks, may_use_twins)))
    }

    fn verify(&self, report: &Report, crcs: Vec<u32>) -> PyResult<Report> {
        Ok(Report(self.0.get()?.verify(report.0.clone(), &crcs)))
    }
}

impl Namespace {
    fn hint(
        &self,
        ids: &Bound<'_, PyAny>,
        call: impl FnOnce(&kvdock::Namespace, &[kvdock::BlockId]) -> kvdock::Report + Send,
    ) -> PyResult<Report> {
        let (py, ids, namespace) = (ids.py(), self.ids(ids)?, self.0.get()?);
        Ok(Report(py.detach(|| call(namespace, &ids))))
    }

    fn destinations(
        &self,
        ids: &Bound<'_, PyAny>,
        blocks: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<(kvdock::BlockId, Block<true>)>> {
        let blocks = self.pair(ids, blocks)?;
        check_apart(blocks.iter().map(|(_, block)| block))?;
        Ok(blocks)
    }

    fn ids(&self, ids: &Bound<'_, PyAny>) -> PyResult<Vec<kvdock::BlockId>> {
        if ids.is_instance_of::<PyString>() || ids.is_instance_of::<PyBytes>() {
            return Err(PyTypeError::new_err("give a list of keys, even for one block"));
        }
        let keys = self.0.get()?.keys();
        let id = |key: Bound<'_, PyAny>| {
            if let Ok(id) = key.cast::<BlockId>() {
                Ok(id.get().0)
            } else if let Ok(name) = key.cast::<PyBytes>() {
                Ok(keys.named(None, name.as_bytes()))
            } else if let Ok(name) = key.cast::<PyString>() {
                Ok(keys.named(None, name.to_str()?.as_bytes()))
            } else {
                let found = key.get_type().name()?;
                Err(PyTypeError::new_err(format!("a key is a BlockId, str or bytes, not {found}")))
            }
        };
        ids.try_iter()?.map(|key| id(key?)).collect()
    }

    fn pair<const WRITABLE: bool>(
        &self,
        ids: &Bound<'_, PyAny>,
        blocks: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<(kvdock::BlockId, Block<WRITABLE>)>> {
        let (ids, count) = (self.ids(ids)?, blocks.len()?);
        if ids.len() != count {
            let keys = ids.len();
            return Err(PyValueError::new_err(format!("there are {keys} keys and {count} blocks")));
        }
        let pairs = ids.into_iter().zip(blocks.try_iter()?);
        pairs.map(|(id, block)| Ok((id, Block::new(&block?)?))).collect()
    }
}
