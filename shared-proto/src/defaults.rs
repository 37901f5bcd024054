//! What a node and a host with no settings assume of each other.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

/// The default node's address.
pub const ADDRESS: &str = "127.0.0.1:7460";

/// The port in [`ADDRESS`].
pub const PORT: u16 = 7460;

/// A host process has up to so many connections to each shard.
pub const MOST_LANES: NonZeroUsize = NonZeroUsize::new(4).unwrap();

/// The default tenant's token file, inside the data directory.
pub const TOKEN_FILE: &str = "token";

/// The default data directory, given a way to read environment variables.
pub fn data_dir(env: impl Fn(&'static str) -> Option<OsString>) -> PathBuf {
    let absolute = |name| env(name).map(PathBuf::from).filter(|path| path.is_absolute());
    absolute("XDG_STATE_HOME")
        .or_else(|| Some(absolute("HOME")?.join(".local/state")))
        .unwrap_or_else(|| "/var/lib".into())
        .join("kvdock")
}
