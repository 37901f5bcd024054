//! The journal's bytes, version 1.

use kvdock_core::Invalidation;
use kvdock_history::journal::{HEADER_LEN, JournalError, RECORD_LEN, decode, header, records};
use kvdock_proto::BlockKey;

fn entry(number: u8) -> Invalidation {
    let block = (number > 0).then_some(([number; 32], BlockKey([!number; 32])));
    Invalidation { tenant: "acme".into(), block, before: 0x0100 + u64::from(number) }
}

/// From position 5 on, in three writes of two entries.
fn journal() -> (Vec<u8>, Vec<Invalidation>) {
    let entries: Vec<_> = (0..6).map(entry).collect();
    let writes = entries.chunks(2).zip([5, 7, 9]).flat_map(|(write, at)| records(at, write));
    (header(5).into_iter().chain(writes).collect(), entries)
}

#[test]
fn the_bytes_match_the_published_layout() {
    let word = u64::to_le_bytes;
    let sealed = |position, body: &[u8]| {
        [body, &crc32fast::hash(&[&word(position), body].concat()).to_le_bytes()].concat()
    };
    let record = [&b"acme"[..], &[0; 60], &[1; 32], &[0xfe; 32], &word(0x0101), &word(5), &[1]];
    let header = sealed(0, b"KVDOCKJL\x01\0\0\0\x05\0\0\0\0\0\0\0");
    let (bytes, entries) = journal();
    assert_eq!(bytes[..HEADER_LEN], header);
    assert_eq!(bytes[HEADER_LEN + RECORD_LEN..][..RECORD_LEN], sealed(6, &record.concat()));
    assert_eq!(decode(&bytes), Ok((5, entries)));
    let newer = sealed(0, b"KVDOCKJL\x02\0\0\0\0\0\0\0\0\0\0\0");
    assert_eq!(decode(&newer), Err(JournalError::Version(2)));
}

#[test]
fn damage_is_refused_unless_a_power_cut_in_the_last_write_explains_it() {
    let (bytes, entries) = journal();
    for at in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1 << (at % 8);
        let whole = at.checked_sub(HEADER_LEN).map(|offset| offset / RECORD_LEN);
        let kept = |count: usize| (5, entries[..count].to_vec());
        assert_eq!(decode(&damaged).ok(), whole.filter(|&count| count >= 4).map(kept), "{at}");
        assert_eq!(decode(&bytes[..at]).ok(), whole.map(kept), "{at}");
    }
}
