//! What a node keeps between starts: its tenants' tokens, its fleet's state, and how often it has started.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use kvdock_fleet::FleetState;
use kvdock_proto::{Token, defaults};
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::config::DEFAULT_TENANT;

const STATE_VERSION: u32 = 1;

/// The contents of the file `state`.
#[derive(Deserialize)]
struct StartCount {
    version: u32,
    /// Optional only so that a later version is refused by its number.
    starts: Option<u32>,
}

/// A data directory that no other node is using.
#[derive(Debug)]
pub(crate) struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let unusable = || format!("cannot use data directory {path:?}; pass another --data-dir");
        create_private_dir(path).with_context(unusable)?;
        let lock = File::create(path.join("lock")).with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!("another kvdockd is using data directory {path:?}; pass another --data-dir")
            }
            Err(TryLockError::Error(error)) => Err(error).with_context(unusable),
        }
    }

    pub fn starts(&self) -> anyhow::Result<u32> {
        let path = self.file("state");
        let read = || read_small(&path)?.map_or(Ok(0), |bytes| parse_starts(&bytes));
        read().with_context(|| format!("node state {path:?}"))
    }

    /// Durably counts this start, and returns its number, which is above `known`. Ids are built on it.
    pub fn count_start(&self, known: u32) -> anyhow::Result<u32> {
        let (path, starts) = (self.file("state"), self.starts()?.max(known).saturating_add(1));
        let text = format!("version = {STATE_VERSION}\nstarts = {starts}\n");
        write_durably(&path, text.as_bytes()).with_context(|| format!("node state {path:?}"))?;
        Ok(starts)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn token_path(&self, tenant: &str) -> PathBuf {
        match tenant {
            DEFAULT_TENANT => self.path.join(defaults::TOKEN_FILE),
            _ => self.path.join("tokens").join(tenant),
        }
    }

    /// The tenant's token, which is made if it has none yet.
    pub fn token(&self, tenant: &str) -> anyhow::Result<Token> {
        let path = self.token_path(tenant);
        read_or_make_token(&path, tenant).with_context(|| format!("token file {path:?}"))
    }

    /// The fleet state that was saved last, or an empty one.
    pub fn fleet_state(&self) -> anyhow::Result<FleetState> {
        let path = self.file("fleet");
        let read = || {
            anyhow::Ok(read_if_there(&path)?.map(|bytes| FleetState::decode(&bytes)).transpose()?)
        };
        Ok(read().with_context(|| format!("node state {path:?}"))?.unwrap_or_default())
    }

    /// The token files go first, so that a start never takes a retired token from one.
    pub fn save_fleet_state(&self, state: &FleetState, old: &FleetState) -> anyhow::Result<()> {
        let filed = |state: &FleetState, name: &str| {
            let mut credentials = state.tenants.get(name)?.credentials.iter();
            credentials
                .find(|credential| credential.is_filed)
                .map(|credential| credential.token.clone())
        };
        for name in state.tenants.keys().chain(old.tenants.keys()) {
            let path = self.token_path(name);
            let found =
                read_small(&path).ok().flatten().and_then(|bytes| Token::parse(&bytes).ok());
            let (found, was_filed) =
                (found.map(|token| token.id()), filed(old, name).map(|token| token.id()));
            let kept = match filed(state, name) {
                Some(token) if found != Some(token.id()) => {
                    write_durably(&path, token.to_file_contents().as_bytes())
                }
                None if found.is_some()
                    && found == was_filed
                    && state.tenants.contains_key(name) =>
                {
                    std::fs::remove_file(&path)
                }
                _ => Ok(()),
            };
            kept.with_context(|| format!("cannot write {path:?}"))?;
        }
        let (path, bytes) = (self.file("fleet"), Zeroizing::new(state.encode()));
        write_durably(&path, &bytes).with_context(|| format!("cannot write {path:?}"))
    }
}

pub(crate) fn check_version(found: u32, known: u32) -> anyhow::Result<()> {
    ensure!(
        found == known,
        "it has format version {found}, and this kvdockd reads {known}; run the newer kvdockd"
    );
    Ok(())
}

fn parse_starts(bytes: &[u8]) -> anyhow::Result<u32> {
    let damaged = || anyhow!("it is damaged; delete it, and restart every host of this node");
    let state: StartCount = toml::from_slice(bytes).map_err(|_| damaged())?;
    check_version(state.version, STATE_VERSION)?;
    state.starts.ok_or_else(damaged)
}

fn read_or_make_token(path: &Path, tenant: &str) -> anyhow::Result<Token> {
    if let Some(contents) = read_small(path)? {
        let remedy = "delete it to have a new one made";
        let token = Token::parse(&contents).map_err(|error| anyhow!("{error}, or {remedy}"))?;
        ensure!(token.tenant() == tenant, "it belongs to tenant {}; {remedy}", token.tenant());
        return Ok(token);
    }
    let mut secret = Zeroizing::new([0; 32]);
    getrandom::fill(secret.as_mut()).map_err(|error| anyhow!("no random bytes: {error}"))?;
    let token = Token::new(tenant, *secret)?;
    write_durably(path, token.to_file_contents().as_bytes())?;
    Ok(token)
}

fn read_small(path: &Path) -> io::Result<Option<Zeroizing<Vec<u8>>>> {
    let mut contents = Zeroizing::new(Vec::new());
    match File::open(path) {
        Ok(file) => file.take(Token::MAX_FILE_LEN).read_to_end(&mut contents)?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(error),
    };
    Ok(Some(contents))
}

pub(crate) fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Replaces the file whole or not at all. Only its owner can read it.
pub(crate) fn write_durably(path: &Path, contents: &[u8]) -> io::Result<()> {
    let dir = path.parent().unwrap_or(path);
    create_private_dir(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(dir)?.sync_all()
}

fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
