//! What the two ends tell each other outside the stream. Numbers are little-endian.

use std::ffi::CString;
use std::io;

use crate::invalid;

/// A client's first message. It ties the connection to the control socket that it was given on.
pub(super) type Ticket = [u8; 16];

/// The host's details: its longest message.
pub(super) fn details(message: u32) -> Vec<u8> {
    message.to_le_bytes().into()
}

/// Gives the longest message that both sides can take.
pub(super) fn agree(details: &[u8], own: u32) -> io::Result<u32> {
    let theirs = details.try_into().map_err(|_| invalid("the DOCA details are malformed"))?;
    match own.min(u32::from_le_bytes(theirs)) {
        size if (size as usize) < size_of::<Ticket>() => {
            Err(invalid("Comch messages are too short"))
        }
        size => Ok(size),
    }
}

#[derive(Debug)]
pub(super) struct Answer {
    pub message: u32,
    pub ticket: Ticket,
    pub server: CString,
}

impl Answer {
    pub fn encode(&self) -> Vec<u8> {
        [&self.message.to_le_bytes()[..], &self.ticket, self.server.as_bytes()].concat()
    }

    /// `own` is the host's longest message, and `name` its room for a name and a final zero.
    pub fn decode(answer: &[u8], own: u32, name: u32) -> io::Result<Self> {
        let malformed = || invalid("the node's DOCA answer is malformed");
        let (message, rest) = answer.split_first_chunk::<4>().ok_or_else(malformed)?;
        let (&ticket, server) = rest.split_first_chunk().ok_or_else(malformed)?;
        let fits = (1..name as usize).contains(&server.len());
        let server = CString::new(server).ok().filter(|_| fits).ok_or_else(malformed)?;
        Ok(Self { message: agree(message, own)?, ticket, server })
    }
}

/// A region's key: its address on the host, and DOCA's descriptor of its export.
pub(super) fn key(address: usize, descriptor: &[u8]) -> Vec<u8> {
    [&(address as u64).to_le_bytes(), descriptor].concat()
}

pub(super) fn split_key(key: &[u8]) -> io::Result<(u64, &[u8])> {
    match key.split_first_chunk() {
        Some((&address, descriptor @ [_, ..])) => Ok((u64::from_le_bytes(address), descriptor)),
        _ => Err(invalid("a region's DOCA key is too short")),
    }
}
