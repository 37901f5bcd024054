//! A host with a valid token that ignores the shim's rules, to reach what an honest one never asks.

use std::io::{IoSlice, IoSliceMut};

use kvdock::router::Stream;
use kvdock_proto::handshake::HostHandshake;
use kvdock_proto::{CacheIdentity, Checksummer, Hello, Item, Limits, Message, Op, RequestHead};
use kvdock_proto::{Resume, Welcome};

use crate::oracle::scope;
use crate::packet::Packet;
use crate::plan::{CREDENTIALS, token};
use crate::wire::HostEnd;
use crate::workload::{Workload, keyspaces};
use crate::world::{Context, World, dial};

#[derive(Debug, Default)]
pub struct Rogue {
    end: Option<HostEnd>,
    handshake: Option<HostHandshake>,
    tenant: usize,
    terms: Option<Welcome>,
    /// Bytes that it has still to write, and bytes that are not a whole message yet.
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    identities: Vec<CacheIdentity>,
    next_id: u64,
    last_request: Option<Packet>,
}

impl Rogue {
    pub fn turn(&mut self, world: &mut World, workload: &Workload) {
        let context = &mut world.context;
        if self.end.is_none() || context.one_in(100) {
            if context.one_in(10) {
                self.connect(world);
            }
            return;
        }
        if self.handshake.is_none() && self.outgoing.is_empty() && context.one_in(3) {
            self.request(context, workload);
        }
        if self.exchange_bytes().is_none() {
            self.end = None;
        }
    }

    /// It asks for its old session with whichever credential and shard it has now.
    fn connect(&mut self, world: &mut World) {
        let context = &mut world.context;
        let tenants = context.plan.shard.tenants.len();
        if context.one_in(3) {
            (self.tenant, self.last_request) = (context.below(tenants), None);
        }
        let credential =
            if context.one_in(4) { context.rng.u8(..CREDENTIALS) } else { CREDENTIALS - 1 };
        let shard = if context.one_in(4) { context.rng.u16(..4) } else { 0 };
        let resume = self
            .terms
            .map(|terms| Resume { incarnation: terms.incarnation, session: terms.session });
        (self.outgoing, self.incoming) = (Vec::new(), Vec::new());
        let own = token(self.tenant, credential);
        self.handshake = Some(HostHandshake::start(
            own,
            shard,
            Limits::WIDEST,
            resume,
            [3; 32],
            &mut self.outgoing,
        ));
        if context.one_in(20)
            && let Ok(Message::Hello(hello)) = Message::decode(&self.outgoing, &mut Vec::new())
        {
            self.outgoing =
                Packet::of(&Message::Hello(Hello { min_version: 9, max_version: 9, ..hello }))
                    .bytes;
        }
        // Slot 0 is its tenant's, slot 1 is the next tenant's, and slot 2 stays unbound.
        let identity = |tenant| keyspaces(token(tenant, 0).tenant(), "model")[0].identity().clone();
        self.identities = vec![identity(self.tenant), identity((self.tenant + 1) % tenants.max(2))];
        self.end = dial(&mut world.node, context, false);
    }

    /// `None` once the connection is over.
    fn exchange_bytes(&mut self) -> Option<()> {
        let end = self.end.as_mut()?;
        let written = end.write(&[IoSlice::new(&self.outgoing)]).unwrap_or(0);
        self.outgoing.drain(..written);
        let mut buffer = [0; 4096];
        while end.is_readable() {
            let count =
                end.read(&mut [IoSliceMut::new(&mut buffer)]).ok().filter(|&count| count > 0)?;
            self.incoming.extend_from_slice(&buffer[..count]);
        }
        while let Some(packet) = Packet::cut(&mut self.incoming) {
            if let Some(handshake) = &mut self.handshake
                && let Some(terms) =
                    handshake.handle_frame(packet.frame(), &mut self.outgoing).ok()?
            {
                (self.terms, self.handshake) = (Some(terms), None);
                for (slot, identity) in (0..).zip(&self.identities) {
                    Message::Register(slot, Box::new(identity.clone())).encode(&mut self.outgoing);
                }
            }
        }
        Some(())
    }

    fn request(&mut self, context: &mut Context, workload: &Workload) {
        let Some(terms) = self.terms else { return };
        if let Some(last) = self.last_request.as_ref().filter(|_| context.one_in(4)) {
            return self.outgoing.extend(&last.bytes);
        }
        if context.one_in(100) {
            return Message::Goodbye.encode(&mut self.outgoing);
        }
        let mut order = workload.draw(&mut context.rng, &mut Vec::new());
        if !context.one_in(50) {
            order.blocks.truncate(terms.limits.max_items.into());
        }
        let (mut items, mut payload) = (Vec::new(), Vec::new());
        for (item, pieces) in &order.blocks {
            let (bytes, mut checksummer) =
                (pieces.concat(), Checksummer::new(&item.key, item.length));
            checksummer.update(&bytes);
            let checksum = if context.one_in(30) { item.checksum } else { checksummer.finish() };
            items.push(Item { checksum, ..*item });
            if order.op == Op::Put {
                context.oracle.hosts.writer_means(
                    scope(self.tenant, &self.identities[0]),
                    item.key,
                    &bytes,
                );
                payload.extend(bytes);
            }
        }
        self.next_id += 1;
        let mut near = |value: u64| {
            if context.one_in(6) { (value + context.rng.u64(..6)).saturating_sub(4) } else { value }
        };
        let (id, ack_watermark, epoch) =
            (near(self.next_id), near(self.next_id.saturating_sub(1)), near(terms.epoch));
        let namespace = if context.one_in(8) { context.rng.u16(1..=2) } else { 0 };
        let (op, reserve_ms, flag, budget_ms) =
            (order.op, order.reserve_ms, false, context.rng.u32(..1000));
        let head =
            RequestHead { id, ack_watermark, epoch, budget_ms, reserve_ms, namespace, op, flag };
        let mut packet = Packet::of(&Message::Request(head, &items));
        packet.bytes.extend(payload);
        self.outgoing.extend(&packet.bytes);
        self.last_request = Some(packet);
    }
}
