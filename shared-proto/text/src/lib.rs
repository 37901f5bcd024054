//! The one call with which the node and the command read a text file that a person has saved.
//!
//! It is a crate of its own because `kvdock-proto`, which both use, does no I/O.

#![forbid(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use kvdock_proto::size;
use zeroize::Zeroizing;

/// Reads a UTF-8 file of up to `max_len` bytes, without its byte-order mark.
///
/// The file may hold a secret, so no error quotes it. The caller adds the path to an error.
pub fn read(path: &Path, max_len: u64) -> io::Result<Zeroizing<String>> {
    let invalid = |cause: String| io::Error::new(ErrorKind::InvalidData, cause);
    let file = File::open(path)?;
    // A buffer that had to grow would leave copies behind that are not wiped.
    let room = usize::try_from(file.metadata()?.len().min(max_len) + 1).unwrap_or(0);
    let mut bytes = Zeroizing::new(Vec::with_capacity(room));
    if file.take(max_len + 1).read_to_end(&mut bytes)? as u64 > max_len {
        let limit = size::format(max_len);
        return Err(invalid(format!("it is larger than {limit}; is it the right file?")));
    }
    // Checked first, since the decoder would mend bad text in a copy.
    str::from_utf8(&bytes).map_err(|_| invalid("it is not UTF-8; save it so".into()))?;
    Ok(Zeroizing::new(encoding_rs::UTF_8.decode_with_bom_removal(&bytes).0.into_owned()))
}
