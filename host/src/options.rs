//! Which node a client uses, and how.

use std::fs::File;
use std::io::Read;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvdock_links::{absence, tls};
use kvdock_proto::{CredentialId, Link, Token, defaults};
use zeroize::Zeroizing;

use crate::Error;

/// The settings of a [`Client`](crate::Client).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The node, as `HOST:PORT` or `HOST`. Of a fleet, any node, or several with commas between.
    pub server: String,
    /// The tenant's credential. If [`Self::locate`] read it, each new connection reads its file again.
    pub token: Token,
    /// How long a call may take. The default is 5 seconds.
    pub timeout: Duration,
    /// How long a connection and its handshake may take. The default is 3 seconds.
    pub connect_timeout: Duration,
    /// How many threads can move bytes at once, each with its own connections. The default is one
    /// for each core, up to 4.
    pub lanes: NonZeroUsize,
    /// The only link to use. By default it is the fastest that works, and at worst TCP.
    pub link: Option<Link>,
    /// The RDMA ports to choose from, each `DEVICE[:PORT[:GID]]`. By default, every active one.
    pub rdma_devices: Vec<String>,
    /// The DPU's PCI address. By default, the first that DOCA finds.
    pub doca_device: Option<String>,
    /// With this, blocks travel only over TLS or shared memory.
    pub tls: Option<Tls>,
    /// Where a token was read from, and which that was.
    token_file: Option<(PathBuf, CredentialId)>,
}

/// The PEM files for TLS. They are read again for each connection.
#[derive(Clone, Debug)]
pub struct Tls {
    ca: PathBuf,
    own: Option<tls::KeyPair>,
}

impl Tls {
    /// Trusts the certificates in `ca`. For mutual TLS, give the host's certificate and its key.
    pub fn new(
        ca: PathBuf,
        certificate_and_key: Option<(PathBuf, PathBuf)>,
    ) -> Result<Self, Error> {
        let tls = Self {
            ca,
            own: certificate_and_key.map(|(certificate, key)| tls::KeyPair { certificate, key }),
        };
        tls.config().map_err(|error| Error::Setup(error.to_string()))?;
        Ok(tls)
    }

    /// From `KVDOCK_TLS_CA`, `KVDOCK_TLS_CERT` and `KVDOCK_TLS_KEY`, for those that are not given.
    pub fn locate([ca, certificate, key]: [Option<PathBuf>; 3]) -> Result<Option<Self>, Error> {
        let or_env = |path: Option<PathBuf>, name| path.or_else(|| env(name).map(Into::into));
        match (or_env(ca, "KVDOCK_TLS_CA"), or_env(certificate, "KVDOCK_TLS_CERT"), or_env(key, "KVDOCK_TLS_KEY")) {
            (None, None, None) => Ok(None),
            (Some(ca), certificate, key) if certificate.is_some() == key.is_some() => Self::new(ca, certificate.zip(key)).map(Some),
            _ => Err(Error::Setup("TLS needs KVDOCK_TLS_CA, and both or neither of KVDOCK_TLS_CERT and KVDOCK_TLS_KEY".into())),
        }
    }

    pub(crate) fn config(&self) -> std::io::Result<tls::ClientConfig> {
        tls::client_config(&self.ca, self.own.as_ref())
    }
}

fn env(name: &'static str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

impl Options {
    /// The defaults, for this node and token.
    pub fn new(server: impl Into<String>, token: Token) -> Self {
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self {
            server: server.into(),
            token,
            timeout: Duration::from_secs(5),
            connect_timeout: Duration::from_secs(3),
            lanes: cores.min(defaults::MOST_LANES),
            link: None,
            rdma_devices: Vec::new(),
            doca_device: None,
            tls: None,
            token_file: None,
        }
    }

    /// Takes what is not given from `KVDOCK_SERVER` and `KVDOCK_TOKEN_FILE`, and failing those
    /// from the node that `kvdockd` runs on this machine with no flags. It also reads
    /// `KVDOCK_LINK`, `KVDOCK_RDMA`, `KVDOCK_DOCA_DEVICE` and [those for TLS](Tls::locate).
    pub fn locate(server: Option<&str>, token_file: Option<&Path>) -> Result<Self, Error> {
        Self::locate_with(server, token_file, Tls::locate(Default::default())?)
    }

    /// The same, with TLS as given. Not part of the stable interface.
    #[doc(hidden)]
    pub fn locate_with(
        server: Option<&str>,
        token_file: Option<&Path>,
        tls: Option<Tls>,
    ) -> Result<Self, Error> {
        let server = server.map(Into::into).or_else(|| env("KVDOCK_SERVER"));
        let server = server.unwrap_or_else(|| defaults::ADDRESS.into());
        let token_file = token_file.map(Into::into).or_else(|| env("KVDOCK_TOKEN_FILE"));
        let token_file = token_file
            .map_or_else(|| defaults::data_dir(env).join(defaults::TOKEN_FILE), PathBuf::from);
        let mut options = Self::new(server.to_string_lossy().trim(), read_token(&token_file)?);
        let text =
            |name| Some(env(name)?.to_string_lossy().trim().to_owned()).filter(|t| !t.is_empty());
        let link = text("KVDOCK_LINK").map_or(Ok(None), |name| Self::parse_link(&name));
        options.link = link.map_err(|error| Error::Setup(format!("KVDOCK_LINK: {error}")))?;
        let devices = text("KVDOCK_RDMA").unwrap_or_default();
        options.rdma_devices = devices.split_terminator(',').map(Into::into).collect();
        options.doca_device = text("KVDOCK_DOCA_DEVICE");
        let token_file = std::path::absolute(&token_file).unwrap_or(token_file);
        Ok(Self { tls, token_file: Some((token_file, options.token.id())), ..options })
    }

    /// What the token's file holds now, if the token came from one and that is still its tenant's.
    pub(crate) fn reread_token(&self) -> Option<Token> {
        let (path, _) = self.token_file.as_ref().filter(|(_, id)| *id == self.token.id())?;
        // A pipe, such as a shell's `<(…)`, would block.
        let token = path.is_file().then(|| read_token(path))?.ok()?;
        (token.tenant() == self.token.tenant()).then_some(token)
    }

    /// Each address in [`Self::server`]. There is at least one.
    pub fn seeds(&self) -> Vec<String> {
        let seeds = self.server.split(',').map(str::trim).filter(|seed| !seed.is_empty());
        Some(seeds.map(Into::into).collect::<Vec<_>>())
            .filter(|seeds| !seeds.is_empty())
            .unwrap_or(vec![String::new()])
    }

    /// A value for [`Self::link`], from the name of a link that this build has, or from `auto`.
    pub fn parse_link(name: &str) -> Result<Option<Link>, Error> {
        match Link::named(name) {
            Some(link) => absence(link).map_or(Ok(Some(link)), |why| Err(Error::Setup(why))),
            None if name.trim().eq_ignore_ascii_case("auto") => Ok(None),
            None => Err(Error::Setup(format!(
                "{name:?} is not a link; use auto, tcp, shm, rdma or doca"
            ))),
        }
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
