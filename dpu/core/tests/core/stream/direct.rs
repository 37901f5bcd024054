//! The same, where the node copies the payloads.

use std::io::{self, ErrorKind, Read};

use kvdock_core::stream::{DirectEnd, DmaSegment};
use kvdock_proto::{Registration, SgEntry, SgList};

use super::*;

const REGION: u32 = 100_000;

/// A host with two regions, and a link whose copies end only when a test says so.
struct Copier {
    wire: Wire,
    regions: [Vec<u8>; 2],
    registered: Vec<Registration>,
    in_flight: Vec<DmaSegment>,
}

struct End<'a> {
    to_node: &'a mut VecDeque<u8>,
    to_host: &'a mut Vec<u8>,
    rng: &'a mut fastrand::Rng,
    registered: &'a mut Vec<Registration>,
    in_flight: &'a mut Vec<DmaSegment>,
}

impl DirectEnd for End<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Some(self.to_node.read(into)?)
            .filter(|&count| count > 0)
            .ok_or(ErrorKind::WouldBlock.into())
    }

    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        self.to_host.extend(from);
        Ok(from.len())
    }

    fn register(&mut self, region: &Registration) -> io::Result<()> {
        assert!(self.in_flight.is_empty());
        self.registered.push(region.clone());
        Ok(())
    }

    fn copy(&mut self, mut dma_segment: DmaSegment) -> io::Result<usize> {
        dma_segment.arena.end =
            dma_segment.arena.end.min(dma_segment.arena.start + self.rng.u64(1..4000));
        self.in_flight.push(dma_segment.clone());
        Ok(as_usize(dma_segment.arena).len())
    }

    fn settle(&mut self) -> io::Result<bool> {
        Ok(self.in_flight.is_empty())
    }
}

impl Copier {
    fn new(seed: u64, pages: u16) -> Self {
        let wire = Wire::in_mode(LinkMode::NodeInitiated, config(pages), seed);
        let regions = [0, 1].map(|_| vec![0; REGION as usize]);
        let mut host = Self { wire, regions, registered: Vec::new(), in_flight: Vec::new() };
        host.share();
        host
    }

    fn share(&mut self) {
        for slot in 0..2 {
            let registration = Registration { slot, length: REGION.into(), key: vec![1, 2] };
            self.wire.queue(&Message::Region(registration.clone()));
            self.pump();
            assert_eq!(self.registered.pop(), Some(registration));
        }
    }

    fn pump(&mut self) {
        let Wire { server, arena, link, to_node, to_host, rng, .. } = &mut self.wire;
        let (registered, in_flight) = (&mut self.registered, &mut self.in_flight);
        let mut end = End { to_node, to_host, rng, registered, in_flight };
        while server.step_direct(*link, &mut end, arena).is_ok() {}
    }

    /// Scatters the blocks, with gaps, and sends a request for them. Gives each one's places.
    fn request(&mut self, op: Op, blocks: &[Block]) -> Vec<Vec<SgEntry>> {
        let (mut blocks, mut sg_list, mut offset) =
            (blocks.to_vec(), Vec::<Vec<SgEntry>>::new(), 0);
        for block in &mut blocks {
            block.item.sg_entry = sg_list.concat().len().try_into().unwrap();
            let (mut own, mut rest) = (Vec::new(), &block.bytes[..]);
            while !rest.is_empty() {
                let bytes = rest.split_off(..self.wire.rng.usize(1..3000).min(rest.len())).unwrap();
                let sg_entry = SgEntry {
                    slot: self.wire.rng.u16(..2),
                    offset,
                    length: bytes.len().try_into().unwrap(),
                };
                self.at(sg_entry)
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(own, &byte)| *own = if op == Op::Put { byte } else { 0 });
                offset += u64::from(sg_entry.length) + self.wire.rng.u64(..3);
                own.push(sg_entry);
            }
            sg_list.push(own);
        }
        self.wire.queue(&Message::SgList(SgList::new(&sg_list.concat(), &mut Vec::new())));
        self.wire.request(op, &blocks);
        self.pump();
        sg_list
    }

    fn at(&mut self, SgEntry { slot, offset, length }: SgEntry) -> &mut [u8] {
        &mut self.regions[usize::from(slot)][as_usize(offset..offset + u64::from(length))]
    }

    /// Ends the copies in flight, in any order.
    fn copy_all(&mut self) {
        let mut dma_segments = std::mem::take(&mut self.in_flight);
        self.wire.rng.shuffle(&mut dma_segments);
        for DmaSegment { is_to_host, arena, slot, offset } in dma_segments {
            let node = &mut self.wire.arena[as_usize(arena)];
            let host =
                &mut self.regions[usize::from(slot)][as_usize(offset..offset + node.len() as u64)];
            if is_to_host { host.copy_from_slice(node) } else { node.copy_from_slice(host) }
        }
        self.pump();
    }

    fn finish(&mut self) -> Vec<Status> {
        assert!(self.wire.wants().copy && self.wire.to_host.is_empty());
        self.copy_all();
        self.reply()
    }

    fn reply(&mut self) -> Vec<Status> {
        let (to_host, mut items) = (&mut self.wire.to_host, Vec::new());
        let frame: Vec<u8> = to_host.drain(..Header::bytes_wanted(to_host).unwrap()).collect();
        Message::decode(&frame, &mut items).unwrap();
        items.iter().map(|item| item.status).collect()
    }

    fn bytes_in_flight(&self) -> usize {
        self.in_flight.iter().map(|dma_segment| as_usize(dma_segment.arena.clone()).len()).sum()
    }
}

#[test]
fn blocks_land_in_their_places_however_they_are_cut() {
    for seed in 0..100 {
        let mut host = Copier::new(seed, 16);
        // Evictions leave the arena in pieces, so that extents and places end at different bytes.
        for name in (10..70).step_by(3) {
            let [one, empty, other] = [(0, 1..9000), (1, 0..1), (2, 1..9000)]
                .map(|(n, lengths)| block_version(name + n, host.wire.rng.u32(lengths), 0));
            host.request(Op::Put, std::slice::from_ref(&one));
            host.finish();
            host.request(Op::Put, &[block_version(name, 77, 1), empty.clone(), other.clone()]);
            assert_eq!(host.finish(), [Status::Exists, Status::Ok, Status::Ok]);
            let wanted = [other, block(0), empty, one];
            let sg_list = host.request(Op::Get, &wanted);
            assert_eq!(host.finish(), [Status::Ok, Status::Absent, Status::Ok, Status::Ok]);
            let found: Vec<Vec<u8>> = sg_list
                .iter()
                .map(|own| own.iter().flat_map(|&at| host.at(at).to_vec()).collect())
                .collect();
            assert!(found[0] == wanted[0].bytes && found[3] == wanted[3].bytes, "seed {seed}");
            assert!(found[1].iter().all(|&byte| byte == 0));
            host.wire.server.close(host.wire.link);
            host.wire.next_id = 0;
            host.wire.connect();
            host.share();
        }
    }
}

#[test]
fn a_copy_of_unknown_state_is_quarantined_until_the_connection_is_closed() {
    let ends: [(fn(&mut Wire), _); 4] = [
        (|wire| wire.server.handle_hang_up(wire.link), None),
        (
            |wire| wire.server.handle_link_failure(wire.link, "cut".into()),
            Some(RefusalCode::LinkFailed),
        ),
        (
            |wire| (1..9).for_each(|tick| wire.server.handle_time(tick * 100)),
            Some(RefusalCode::Stalled),
        ),
        (|wire| wire.server.abort(), Some(RefusalCode::ShuttingDown)),
    ];
    for (end, cause) in ends {
        let mut host = Copier::new(0, 16);
        host.request(Op::Put, &[block(1), block(2)]);
        end(&mut host.wire);
        assert_eq!(host.wire.stat("quarantined_bytes"), 2 * u64::from(PAGE));
        assert_eq!(host.wire.close(), cause);
        assert_eq!((host.wire.stat("used_bytes"), host.wire.stat("put.aborted")), (0, 2));
    }
}

#[test]
fn copies_of_like_requests_overlap_and_a_get_waits_for_the_puts_before_it() {
    let mut host = Copier::new(0, 256);
    (1..=3).for_each(|name| _ = host.request(Op::Put, &[block(name)]));
    (1..=3).for_each(|name| _ = host.request(Op::Get, &[block(name)]));
    let is_to_host = |host: &Copier| host.in_flight.iter().map(|own| own.is_to_host).max();
    assert_eq!((host.bytes_in_flight(), is_to_host(&host)), (3 * 4096, Some(false)));
    host.copy_all();
    assert_eq!((host.bytes_in_flight(), is_to_host(&host)), (3 * 4096, Some(true)));
    host.copy_all();
    assert_eq!([(); 6].map(|()| host.reply()).concat(), [Status::Ok; 6]);
}

#[test]
fn a_region_is_bound_only_once_no_copy_is_in_flight() {
    let mut host = Copier::new(0, 256);
    host.request(Op::Put, &[block(1)]);
    host.wire.queue(&Message::Region(Registration { slot: 0, length: 1, key: Vec::new() }));
    host.pump();
    assert!(host.registered.is_empty());
    assert_eq!((host.finish(), host.registered.len()), (vec![Status::Ok], 1));
}

#[test]
fn a_handover_commits_no_put_that_is_being_copied() {
    let mut host = Copier::new(0, 256);
    (1..=2).for_each(|name| _ = host.request(Op::Put, &[block(name)]));
    host.wire.server.with_shard(|shard| shard.begin_handover(1000));
    assert_eq!([host.finish(), host.reply()].concat(), [Status::Aborted; 2]);
    assert_eq!(host.wire.stat("blocks"), 0);
}

#[test]
fn a_put_waits_for_an_earlier_one_of_the_same_block() {
    let mut host = Copier::new(0, 256);
    (0..2).for_each(|_| _ = host.request(Op::Put, &[block(1)]));
    assert_eq!([host.finish(), host.reply()].concat(), [Status::Ok, Status::Exists]);
}
