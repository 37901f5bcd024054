//! Which node a client uses, and how.

use std::fs::File;
use std::io::Read;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvdock_proto::{Token, defaults};
use zeroize::Zeroizing;

use crate::Error;

/// The settings of a [`Client`](crate::Client).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The node, as `HOST:PORT` or `HOST`.
    pub server: String,
    /// The tenant's credential.
    pub token: Token,
    /// How long a call may take. The default is 5 seconds.
    pub timeout: Duration,
    /// How long a connection and its handshake may take. The default is 3 seconds.
    pub connect_timeout: Duration,
    /// How many threads can move bytes at once, each with its own connections. The default is one
    /// for each core, up to 4.
    pub lanes: NonZeroUsize,
}

impl Options {
    /// The defaults, for this node and token.
    pub fn new(server: impl Into<String>, token: Token) -> Self {
        const MOST_LANES: NonZeroUsize = NonZeroUsize::new(4).unwrap();
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self {
            server: server.into(),
            token,
            timeout: Duration::from_secs(5),
            connect_timeout: Duration::from_secs(3),
            lanes: cores.min(MOST_LANES),
        }
    }

    /// Takes what is not given from `KVDOCK_SERVER` and `KVDOCK_TOKEN_FILE`, and failing those
    /// from the node that `kvdockd` runs on this machine with no flags.
    pub fn locate(server: Option<&str>, token_file: Option<&Path>) -> Result<Self, Error> {
        let env = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let server = server.map(Into::into).or_else(|| env("KVDOCK_SERVER"));
        let server = server.unwrap_or_else(|| defaults::ADDRESS.into());
        let token_file = token_file.map(Into::into).or_else(|| env("KVDOCK_TOKEN_FILE"));
        let token_file = token_file
            .map_or_else(|| defaults::data_dir(env).join(defaults::TOKEN_FILE), PathBuf::from);
        Ok(Self::new(server.to_string_lossy().trim(), read_token(&token_file)?))
    }
}

fn read_token(path: &Path) -> Result<Token, Error> {
    if path.to_string_lossy().to_ascii_lowercase().contains("kvdock1:") {
        // The other messages name the path, which here is the secret.
        return Err(Error::Setup("a token was given where the path of its file belongs".into()));
    }
    let mut contents = Zeroizing::new(Vec::new());
    let read =
        File::open(path).and_then(|f| f.take(Token::MAX_FILE_LEN).read_to_end(&mut contents));
    read.map_err(|error| {
        Error::Setup(format!(
            "cannot read token file {path:?}: {error}; kvdockd writes it into its data directory \
             when it first starts; name that file, or set KVDOCK_TOKEN_FILE"
        ))
    })?;
    Token::parse(&contents).map_err(|error| Error::Setup(format!("token file {path:?}: {error}")))
}
