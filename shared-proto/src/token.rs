//! A tenant's credential, and its form in a token file.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::wire::wire_struct;

const FORMAT: &str = "kvdock1";
const MAX_TENANT: usize = 64;

/// Names a credential on the wire and reveals nothing of its secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CredentialId(pub [u8; 16]);
wire_struct!(CredentialId { 0 });

impl fmt::Display for CredentialId {
    /// Enough of it to tell a tenant's credentials apart.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0[..6]))
    }
}

/// A tenant's name and 256-bit secret. `Debug` leaves the secret out.
#[derive(Clone)]
pub struct Token {
    tenant: String,
    secret: Zeroizing<[u8; 32]>,
}

/// Why some text is not a token. It never quotes the text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TokenError {
    /// There is no text.
    #[error("the token is empty; use the token file that kvdockd wrote")]
    Empty,
    /// The text has another shape.
    #[error(
        "the token does not have the form `kvdock1:TENANT:64 hex digits`; \
         use the token file that kvdockd wrote"
    )]
    Malformed,
    /// The tenant's name is not allowed.
    #[error("a tenant name is 1 to 64 ASCII letters, digits, `-` or `_`")]
    TenantName,
}

impl Token {
    /// More than any token file holds; readers stop here.
    pub const MAX_FILE_LEN: u64 = 4096;

    /// A token from 32 random bytes. Tenant names ignore letter case.
    pub fn new(tenant: &str, secret: [u8; 32]) -> Result<Self, TokenError> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        if !(1..=MAX_TENANT).contains(&tenant.len()) || !tenant.bytes().all(allowed) {
            return Err(TokenError::TenantName);
        }
        Ok(Self { tenant: tenant.to_ascii_lowercase(), secret: Zeroizing::new(secret) })
    }

    /// Reads a token file's contents, whatever the byte-order mark, blank space or letter case.
    pub fn parse(contents: &[u8]) -> Result<Self, TokenError> {
        // Checked first, since the decoder would mend bad text in a copy that is not wiped.
        str::from_utf8(contents).map_err(|_| TokenError::Malformed)?;
        let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(contents);
        let text = text.trim();
        if text.is_empty() {
            return Err(TokenError::Empty);
        }
        let (format, rest) = text.split_once(':').ok_or(TokenError::Malformed)?;
        let (tenant, digits) = rest.split_once(':').ok_or(TokenError::Malformed)?;
        let mut secret = Zeroizing::new([0; 32]);
        if !format.eq_ignore_ascii_case(FORMAT)
            || hex::decode_to_slice(digits, secret.as_mut()).is_err()
        {
            return Err(TokenError::Malformed);
        }
        Self::new(tenant, *secret)
    }

    /// The contents of this token's file, secret included.
    pub fn to_file_contents(&self) -> Zeroizing<String> {
        let digits = Zeroizing::new(hex::encode(self.secret.as_ref()));
        Zeroizing::new(format!("{FORMAT}:{}:{}\n", self.tenant, digits.as_str()))
    }

    /// The tenant's name, in lower case.
    pub fn tenant(&self) -> &str {
        &self.tenant
    }

    /// The public name of this credential.
    pub fn id(&self) -> CredentialId {
        let mac = self.mac(b"kvdock credential 1\0").chain_update(&self.tenant).finalize();
        let mut id = [0; 16];
        id.copy_from_slice(&mac.into_bytes()[..16]);
        CredentialId(id)
    }

    /// A new token that any holder of this one can work out from a random `nonce`, so that making
    /// one puts no secret on the wire. Not part of the stable interface.
    #[doc(hidden)]
    pub fn derive(&self, tenant: &str, nonce: &[u8; 32]) -> Result<Self, TokenError> {
        let mac = self.mac(b"kvdock new token 1\0").chain_update(nonce).finalize();
        Self::new(tenant, mac.into_bytes().into())
    }

    /// An HMAC under the secret, for the one purpose that `label` names.
    pub(crate) fn mac(&self, label: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(self.secret.as_ref());
        mac.expect("HMAC takes a key of any length").chain_update(label)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("tenant", &self.tenant).finish_non_exhaustive()
    }
}
