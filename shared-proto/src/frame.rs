//! The header in front of every message.

use crate::IdentityError;
use crate::wire::{Wire, wire_struct};

/// The protocol version that this build speaks.
pub const VERSION: u8 = 1;
/// Bytes in a frame header.
pub const HEADER_LEN: usize = 16;
/// The longest body: a head and [`MAX_ITEMS`](crate::MAX_ITEMS) items fit.
pub const MAX_BODY: usize = 17 * 1024;

const MAGIC: [u8; 2] = *b"KV";

/// Why bytes are not a frame.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    #[error("the bytes are not a kvdock frame; check the address and port")]
    BadMagic,
    #[error("the frame has unknown protocol version {0}; this build speaks version {VERSION}")]
    UnknownVersion(u8),
    #[error("the frame is oversized: {what} is {found}, and the limit is {limit}")]
    Oversized { what: &'static str, found: u64, limit: u64 },
    #[error("the frame is truncated")]
    Truncated,
    #[error("the frame fails its checksum")]
    Damaged,
    #[error("the frame has unknown {what} code {code}")]
    UnknownCode { what: &'static str, code: u8 },
    #[error("the frame is invalid: {0}")]
    Invalid(&'static str),
    #[error(transparent)]
    Identity(#[from] IdentityError),
}

impl FrameError {
    /// Refuses a `found` that is over `limit`.
    pub fn check_limit(what: &'static str, found: u64, limit: u64) -> Result<(), Self> {
        if found > limit { Err(Self::Oversized { what, found, limit }) } else { Ok(()) }
    }
}

/// A checked frame header. The body follows it, and on a stream the payload follows the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    magic: [u8; 2],
    version: u8,
    pub(crate) kind: u8,
    body_len: u32,
    payload_len: u32,
    crc: u32,
}
wire_struct!(Header { magic, version, kind, body_len, payload_len, crc });

impl Header {
    /// Reads the header at the start of `frame`.
    pub fn decode(mut frame: &[u8]) -> Result<Self, FrameError> {
        let header = Self::take(&mut frame)?;
        if header.magic != MAGIC {
            return Err(FrameError::BadMagic);
        }
        if header.version != VERSION {
            return Err(FrameError::UnknownVersion(header.version));
        }
        FrameError::check_limit("the body's length", header.body_len.into(), MAX_BODY as u64)?;
        Ok(header)
    }

    /// How many bytes of a frame to have, given those received so far: first its header, then
    /// its body too. Reading no more than this leaves the payload in the socket.
    pub fn bytes_wanted(received: &[u8]) -> Result<usize, FrameError> {
        if received.len() < HEADER_LEN {
            return Ok(HEADER_LEN);
        }
        Ok(HEADER_LEN + Self::decode(received)?.body_len as usize)
    }

    /// Bytes of block data after the body.
    pub fn payload_len(&self) -> u32 {
        self.payload_len
    }

    /// Splits one whole frame into its header and its verified body.
    pub(crate) fn open(frame: &[u8]) -> Result<(Self, &[u8]), FrameError> {
        let header = Self::decode(frame)?;
        let body = &frame[HEADER_LEN..];
        if body.len() < header.body_len as usize {
            Err(FrameError::Truncated)
        } else if body.len() > header.body_len as usize {
            Err(FrameError::Invalid("bytes follow the body"))
        } else if crc(frame) != header.crc {
            Err(FrameError::Damaged)
        } else {
            Ok((header, body))
        }
    }

    /// Appends a frame whose body `write_body` appends.
    pub(crate) fn seal(
        out: &mut Vec<u8>,
        kind: u8,
        payload_len: u32,
        write_body: impl FnOnce(&mut Vec<u8>),
    ) {
        let start = out.len();
        Self { magic: MAGIC, version: VERSION, kind, body_len: 0, payload_len, crc: 0 }.put(out);
        write_body(out);
        let frame = &mut out[start..];
        let body_len = u32::try_from(frame.len() - HEADER_LEN).unwrap_or(u32::MAX);
        frame[4..8].copy_from_slice(&body_len.to_le_bytes());
        let crc = crc(frame);
        frame[12..HEADER_LEN].copy_from_slice(&crc.to_le_bytes());
    }
}

/// CRC-32 of a frame, less the field that holds it.
fn crc(frame: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&frame[..12]);
    hasher.update(&frame[HEADER_LEN..]);
    hasher.finalize()
}
