//! Credentials from a file, which is read again so that a session token can be renewed.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;

use super::is_plain;

const MAX_FILE_LEN: u64 = 64 << 10;
const READ_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct FollowedFile {
    path: PathBuf,
    last: Mutex<LastRead>,
}

#[derive(Debug)]
struct LastRead {
    at: Instant,
    has_failed: bool,
    /// From the last read that did not fail.
    credential: Arc<AwsCredential>,
}

impl FollowedFile {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let last =
            LastRead { at: Instant::now(), has_failed: false, credential: read(path)?.into() };
        Ok(Self { path: path.into(), last: last.into() })
    }
}

#[async_trait::async_trait]
impl CredentialProvider for FollowedFile {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if last.at.elapsed() >= READ_INTERVAL {
            let found = read(&self.path).map(|credential| last.credential = credential.into());
            if let Some(error) = found.as_ref().err().filter(|_| !last.has_failed) {
                tracing::warn!("keeping the credentials that it has: {:?}: {error:#}", self.path);
            }
            (last.at, last.has_failed) = (Instant::now(), found.is_err());
        }
        Ok(last.credential.clone())
    }
}

/// Takes AWS's credentials file, of which the default profile counts, or `NAME=value` lines.
/// No error quotes the file.
fn read(path: &Path) -> anyhow::Result<AwsCredential> {
    let text = kvdock_text::read(path, MAX_FILE_LEN)?;
    let find = |wanted: &str| {
        let mut is_default = true;
        text.split(['\n', '\r']).map(str::trim).find_map(|line| {
            if line.starts_with('[') {
                is_default = line.to_ascii_lowercase().starts_with("[default]");
            }
            let (name, value) = line.trim_start_matches("export ").split_once('=')?;
            let value = value.trim().trim_matches(['"', '\'']);
            (is_default && name.trim().eq_ignore_ascii_case(wanted)).then(|| value.to_owned())
        })
    };
    let checked = |name: &str| {
        let value = find(name).filter(|value| !value.is_empty());
        ensure!(
            value.as_deref().is_none_or(is_plain),
            "its {name} has a space or a character outside ASCII"
        );
        Ok(value)
    };
    let required = |name| {
        checked(name)?
            .with_context(|| format!("it has no line `{name} = …`, at its top or under [default]"))
    };
    Ok(AwsCredential {
        key_id: required("aws_access_key_id")?,
        secret_key: required("aws_secret_access_key")?,
        token: checked("aws_session_token")?,
    })
}
