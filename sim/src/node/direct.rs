//! The node's end of a link on which it copies the bytes itself, as over RDMA, DOCA or shared
//! memory. Copies end in any order, and can land long after the core has given up on them.
//!
//! Simulated hosts speak the streamed protocol, so this end translates: a message's payload stands
//! for the host's registered memory.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};

use kvdock_core::Memory;
use kvdock_core::stream::{DirectEnd, DmaSegment};
use kvdock_proto::{Header, Item, MAX_REGION, Message, Op, Registration, SgEntry, SgList, Status};

use super::narrow;
use super::stream::Socket;
use crate::oracle::{Asked, Claim};
use crate::packet::{Packet, blocks};
use crate::plan::Fault;
use crate::record::Mark;
use crate::world::Context;

/// An entry's offset is its block's number, and then so many bits for the position within that.
/// No block that the node copies here is longer.
const BLOCK_BITS: u32 = 20;

/// A block in the host's memory.
#[derive(Debug)]
struct HostBlock {
    bytes: Vec<u8>,
    /// What the host had in its item's `sg_entry`, and expects back.
    tag: u32,
    /// How much of it the node has yet to fetch, if it is to be stored.
    unfetched: Option<u32>,
}

#[derive(Debug)]
struct Copy {
    dma_segment: DmaSegment,
    claim: Claim,
    due: u64,
    is_completion_lost: bool,
}

#[derive(Debug, Default)]
pub(super) struct Engine {
    /// Frames that the node has yet to read. The last of them is this packet's.
    frames: (VecDeque<u8>, Option<Packet>),
    has_region: bool,
    /// By number. Those of each request are in a row, and the requests in order.
    blocks: BTreeMap<u64, HostBlock>,
    next_block: u64,
    copies: Vec<Copy>,
    has_failed: bool,
}

impl Engine {
    pub fn is_idle(&self) -> bool {
        self.copies.is_empty()
    }

    /// Carries out the copies that are due, whether or not anyone still waits for them.
    pub fn run(&mut self, arena: &mut Vec<u8>, is_closing: bool, context: &mut Context) {
        let (now, are_losses_on) = (context.now, context.plan.rarity(Fault::LostCompletion) > 0);
        let is_due =
            |copy: &mut Copy| copy.due <= now && !(copy.is_completion_lost && are_losses_on);
        for Copy { dma_segment, claim, .. } in self.copies.extract_if(.., is_due) {
            context.oracle.release(claim, std::slice::from_ref(&dma_segment.arena));
            self.has_failed |= context.strikes(Fault::LostRegistration);
            let block = self.blocks.get_mut(&(dma_segment.offset >> BLOCK_BITS));
            let Some(block) = block.filter(|_| !self.has_failed) else { continue };
            let (node, start) = (
                arena.bytes_mut(dma_segment.arena),
                narrow(dma_segment.offset % (1 << BLOCK_BITS)),
            );
            block.bytes.resize(block.bytes.len().max(start + node.len()), 0);
            let host = &mut block.bytes[start..][..node.len()];
            if dma_segment.is_to_host {
                host.copy_from_slice(node);
            } else {
                node.copy_from_slice(host);
                block.unfetched = block.unfetched.map(|left| left - length_of(host));
                if is_closing {
                    context.record.mark(Mark::LandedAfterClose);
                }
            }
        }
    }

    /// Gives a request's blocks their entries. Any other frame stays as it is.
    fn translate(&mut self, packet: &Packet) -> Vec<u8> {
        let (mut frames, mut items) = (Vec::new(), Vec::new());
        let Some(Message::Request(head, _)) = packet.message(&mut items) else {
            return packet.frame().into();
        };
        if !std::mem::replace(&mut self.has_region, true) {
            let region = Registration { slot: 0, length: MAX_REGION, key: Vec::new() };
            Message::Region(region).encode(&mut frames);
        }
        let (mut sg_list, mut placed) = (Vec::new(), Vec::new());
        for (&item, bytes) in blocks(items.iter(), packet.payload()) {
            let unfetched = (head.op == Op::Put).then_some(item.length);
            self.blocks.insert(
                self.next_block,
                HostBlock { bytes: bytes.into(), tag: item.sg_entry, unfetched },
            );
            placed.push(Item { sg_entry: length_of(&sg_list), ..item });
            let offset = self.next_block << BLOCK_BITS;
            sg_list.extend((item.length > 0).then_some(SgEntry {
                slot: 0,
                offset,
                length: item.length,
            }));
            self.next_block += 1;
        }
        if matches!(head.op, Op::Put | Op::Get) {
            Message::SgList(SgList::new(&sg_list, &mut Vec::new())).encode(&mut frames);
            items = placed;
        }
        Message::Request(head, &items).encode(&mut frames);
        frames
    }

    /// Adds what a get has loaded to its reply, and frees the request's blocks.
    fn translate_reply(&mut self, frame: Vec<u8>) -> Packet {
        let (packet, mut items) = (Packet::of_frame(frame), Vec::new());
        let Some(Message::Reply(head, _)) = packet.message(&mut items) else { return packet };
        items.iter_mut().zip(self.blocks.values()).for_each(|(item, own)| item.sg_entry = own.tag);
        let mut packet = Packet::of(&Message::Reply(head, &items));
        for (item, (_, block)) in items.iter().zip(std::iter::from_fn(|| self.blocks.pop_first())) {
            if (head.op, item.status) == (Op::Get, Status::Ok) {
                packet.bytes.extend(block.bytes);
            }
        }
        packet
    }
}

/// An engine, for one step of its link.
pub(super) struct End<'a> {
    pub engine: &'a mut Engine,
    pub link: &'a mut Socket,
    pub shard: u16,
    pub context: &'a mut Context,
}

impl DirectEnd for End<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let wire = &mut self.link.wire;
        if self.engine.frames.0.is_empty() {
            wire.peek_whole(self.context).ok_or(ErrorKind::WouldBlock)?;
            let packet = wire.up.advance(0).ok_or(ErrorKind::WouldBlock)?;
            self.engine.frames = (self.engine.translate(&packet).into(), Some(packet));
        }
        let (bytes, packet) = &mut self.engine.frames;
        let count = bytes.read(into)?;
        self.link.unheard = packet.take_if(|_| bytes.is_empty());
        Ok(count)
    }

    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        if !self.link.wire.has_room() || self.link.wire.has_host_left() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let (written, count) = (&mut self.link.written, from.len().min(self.context.chunk()));
        written.extend_from_slice(&from[..count]);
        if Header::bytes_wanted(written) == Ok(written.len()) {
            let packet = self.engine.translate_reply(std::mem::take(written));
            self.link.send(packet, self.context);
        }
        Ok(count)
    }

    fn register(&mut self, _: &Registration) -> io::Result<()> {
        assert!(self.engine.is_idle(), "a region was bound while copies were in flight");
        Ok(())
    }

    fn copy(&mut self, mut dma_segment: DmaSegment) -> io::Result<usize> {
        let (copies, context) = (&mut self.engine.copies, &mut *self.context);
        // A real engine has a queue of some depth, and a largest task.
        if copies.len() >= 8 {
            return Err(ErrorKind::WouldBlock.into());
        }
        dma_segment.arena.end =
            dma_segment.arena.end.min(dma_segment.arena.start + context.rng.u64(500..20_000));
        let jumps = |Copy { dma_segment: last, .. }: &Copy| {
            last.offset + (last.arena.end - last.arena.start) == dma_segment.offset
                && last.arena.end != dma_segment.arena.start
        };
        if copies.last().is_some_and(jumps) {
            context.record.mark(Mark::Fragmented);
        }
        let claim = context.oracle.claim(
            self.shard,
            vec![dma_segment.arena.clone()],
            !dma_segment.is_to_host,
        );
        let delay = if context.strikes(Fault::LateTransfer) { 4000 } else { 3 };
        let (due, count) = (
            context.now + context.rng.u64(..delay),
            dma_segment.arena.end - dma_segment.arena.start,
        );
        copies.push(Copy {
            dma_segment,
            claim,
            due,
            is_completion_lost: context.strikes(Fault::LostCompletion),
        });
        Ok(narrow(count))
    }

    fn settle(&mut self) -> io::Result<bool> {
        if self.engine.has_failed {
            return Err(io::Error::other("the host's memory has gone"));
        }
        if !self.engine.is_idle() {
            return Ok(false);
        }
        let asked = self.link.asked.iter().flat_map(Asked::by_item);
        for (asked, block) in asked.zip(self.engine.blocks.values_mut()) {
            if block.unfetched.take_if(|left| *left == 0).is_some() {
                self.context.oracle.payload_lands(&self.link.peer, &asked, &block.bytes);
            }
        }
        Ok(true)
    }
}

fn length_of<T>(slice: &[T]) -> u32 {
    slice.len().try_into().expect("a message is small")
}
