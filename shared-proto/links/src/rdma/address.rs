//! What each side tells the other. `docs/protocol.md` has the layouts.

use std::io;

use crate::invalid;

/// A port, and except in an offer a queue pair on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Address {
    /// Which of the node's ports the link uses.
    pub device_port: u8,
    pub is_ethernet: bool,
    /// As libibverbs codes it.
    pub mtu: u8,
    pub traffic_class: u8,
    pub reads: u8,
    pub gid: [u8; 16],
    pub lid: u16,
    pub largest_message: u32,
    pub queue_pair: u32,
    pub first_packet: u32,
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let small =
            [self.device_port, self.is_ethernet.into(), self.mtu, self.traffic_class, self.reads];
        let large =
            [self.largest_message, self.queue_pair, self.first_packet].map(u32::to_le_bytes);
        [&small[..], &self.gid, &self.lid.to_le_bytes(), large.as_flattened()].concat()
    }

    pub fn decode(mut bytes: &[u8]) -> io::Result<Self> {
        let [device_port, is_ethernet, mtu, traffic_class, reads] = take(&mut bytes)?;
        let (gid, lid) = (take(&mut bytes)?, u16::from_le_bytes(take(&mut bytes)?));
        let mut word = || take(&mut bytes).map(u32::from_le_bytes);
        let (largest_message, queue_pair, first_packet) = (word()?, word()?, word()?);
        if !(1..=5).contains(&mtu) || reads == 0 || largest_message < 4096 {
            return Err(invalid("the other side's RDMA limits are out of range"));
        }
        let is_ethernet = is_ethernet != 0;
        Ok(Self {
            device_port,
            is_ethernet,
            mtu,
            traffic_class,
            reads,
            gid,
            lid,
            largest_message,
            queue_pair,
            first_packet,
        })
    }

    /// How many leading bits the two GIDs share, which is most for a port on the same subnet.
    pub fn nearness(&self, other: &Self) -> u32 {
        (u128::from_be_bytes(self.gid) ^ u128::from_be_bytes(other.gid)).leading_zeros()
    }
}

/// Memory that is registered in parts of one length, each with its own key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Keys {
    pub start: u64,
    pub part: u64,
    pub keys: Vec<u32>,
}

impl Keys {
    pub fn encode(&self) -> Vec<u8> {
        let keys = self.keys.iter().flat_map(|key| key.to_le_bytes());
        [self.start, self.part].into_iter().flat_map(u64::to_le_bytes).chain(keys).collect()
    }

    pub fn decode(mut bytes: &[u8]) -> io::Result<Self> {
        let mut word = || take(&mut bytes).map(u64::from_le_bytes);
        let (start, part) = (word()?, word()?);
        let keys = bytes.as_chunks().0.iter().map(|&key| u32::from_le_bytes(key)).collect();
        Ok(Self { start, part, keys })
    }

    /// The address of the byte at `offset`, its key, and how many bytes from there share that key.
    pub fn locate(&self, offset: u64) -> Option<(u64, u32, u64)> {
        let key = self.keys.get(usize::try_from(offset.checked_div(self.part)?).ok()?)?;
        Some((self.start.checked_add(offset)?, *key, self.part - offset % self.part))
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> io::Result<[u8; N]> {
    let (field, rest) =
        bytes.split_first_chunk().ok_or_else(|| invalid("RDMA details are cut short"))?;
    *bytes = rest;
    Ok(*field)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layouts_are_those_of_version_1() {
        let bytes: Vec<u8> = (1..=35).collect();
        let address = Address::decode(&bytes).unwrap();
        assert_eq!(
            (address.device_port, address.mtu, address.traffic_class, address.reads),
            (1, 3, 4, 5)
        );
        assert_eq!(
            (address.gid[0], address.lid, address.largest_message),
            (6, 0x1716, 0x1b1a_1918)
        );
        assert_eq!((address.queue_pair, address.first_packet), (0x1f1e_1d1c, 0x2322_2120));
        assert_eq!(address.encode(), [&[1, 1], &bytes[2..]].concat());
        assert!(Address::decode(&bytes[..34]).is_err());

        let bytes = [[7, 0, 0, 0, 0, 0, 0, 0], [10, 0, 0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 2, 0, 0, 0]];
        let keys = Keys::decode(bytes.as_flattened()).unwrap();
        assert_eq!(
            [9, 10, 20].map(|at| keys.locate(at)),
            [Some((16, 1, 1)), Some((17, 2, 10)), None]
        );
        assert_eq!(keys.encode(), bytes.as_flattened());
        assert_eq!(Keys { part: 0, ..keys }.locate(0), None);
    }
}
