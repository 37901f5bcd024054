//! Reads the one file that the bucket's credentials come from.

use std::path::Path;

use anyhow::{Context, ensure};
use object_store::aws::AwsCredential;

const MAX_FILE_LEN: u64 = 64 << 10;

/// Takes AWS's credentials file, of which the default profile counts, or `NAME=value` lines.
/// No error quotes the file.
pub(super) fn read(path: &Path) -> anyhow::Result<AwsCredential> {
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
        let is_plain = |value: &String| value.bytes().all(|byte| byte.is_ascii_graphic());
        let value = find(name).filter(|value| !value.is_empty());
        ensure!(value.iter().all(is_plain), "its {name} has a space or a character outside ASCII");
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
