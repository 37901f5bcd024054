//! Says why a request has failed. A server's answer can echo credentials, so of that only the error
//! code or the status is kept.

use std::error::Error;

use object_store::client::{HttpError, HttpErrorKind};

const MAX_CODE_LEN: usize = 64;
const MAX_CAUSE_LEN: usize = 300;

/// A cause that holds no secret, and is shown whole.
#[derive(Debug)]
pub(super) struct Cause(pub String);

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Cause {}

impl From<Cause> for object_store::Error {
    fn from(cause: Cause) -> Self {
        Self::Generic { store: "S3", source: cause.into() }
    }
}

pub(super) fn describe(error: &object_store::Error) -> String {
    let chain = || std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    if let Some(Cause(cause)) = chain().find_map(|error| error.downcast_ref()) {
        return cause.clone();
    }
    let root = chain().last().map(ToString::to_string).unwrap_or_default();
    // A decoder's message quotes what it could not take.
    let mut failures = chain().filter_map(|error| error.downcast_ref::<HttpError>());
    if failures.any(|failure| failure.kind() != HttpErrorKind::Decode) {
        let hint = if root.contains("UnknownIssuer") { "; set cold.ca_file to its CA" } else { "" };
        let printable = root.chars().filter(|c| !c.is_control()).take(MAX_CAUSE_LEN);
        return printable.chain(hint.chars()).collect();
    }
    // The library's type for a refusal is private, so only its text can be read.
    let between = |start, end| Some(root.split_once(start)?.1.split_once(end)?.0);
    let is_code = |code: &&str| {
        code.len() <= MAX_CODE_LEN && code.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'.')
    };
    match (between("<Code>", '<').filter(is_code), between("status code: ", ':')) {
        (Some(code), _) => code.into(),
        (None, Some(status)) => format!("it answered {status}"),
        (None, None) if root.starts_with("Received redirect") => {
            "it answered with a redirect; check cold.region and cold.addressing".into()
        }
        (None, None) => "its answer is not understood".into(),
    }
}
