//! Messages to frames and back.

use crate::identity::{check_model_name, check_weights};
use crate::wire::Wire;
use crate::{BlockKey, CacheIdentity, Deferral, FrameError, HEADER_LEN, Header, Item, Message};
use crate::{Endpoint, Link, Move, Registration, Retained, Routes, SgList};
use crate::{MAX_BODY, MAX_ITEMS, MAX_REGION, MAX_SG_ENTRIES, NAMESPACE_SLOTS, REGION_SLOTS};

const HELLO: u8 = 1;
const CHALLENGE: u8 = 2;
const PROOF: u8 = 3;
const WELCOME: u8 = 4;
const REFUSAL: u8 = 5;
const GOODBYE: u8 = 6;
const REGISTER: u8 = 7;
const REQUEST: u8 = 8;
const REPLY: u8 = 9;
const STATS_QUERY: u8 = 10;
const STATS: u8 = 11;
const LINK_QUERY: u8 = 12;
const OFFERS: u8 = 13;
const ATTACH: u8 = 14;
const REGION: u8 = 15;
const SG_LIST: u8 = 16;
const ROUTES_QUERY: u8 = 17;
const ROUTES: u8 = 18;
const TEXT: u8 = 19;
const RECEIPT: u8 = 20;
const MODEL_NAME: u8 = 21;
const DEFER: u8 = 22;
const DEFERRED: u8 = 23;
const TABLE_QUERY: u8 = 24;
const TABLE: u8 = 25;
const MOVE: u8 = 26;
const MOVED: u8 = 27;

const REPLY_HEAD_LEN: usize = 33;
const ITEM_LEN: usize = 62;

impl<'a> Message<'a> {
    /// Appends this message's frame. The caller sends any payload after it.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let payload_len = u32::try_from(self.payload_len()).unwrap_or(u32::MAX);
        Header::seal(out, self.kind(), payload_len, |out| self.put_body(out));
    }

    /// Reads one whole frame, without its payload. Items are decoded into `items`, so a reused
    /// vector makes requests and replies free of allocation.
    pub fn decode(frame: &'a [u8], items: &'a mut Vec<Item>) -> Result<Self, FrameError> {
        let (header, mut body) = Header::open(frame)?;
        let message = Self::take_body(header.kind, &mut body, items)?;
        // A later version's hello may be longer, and must still get as far as negotiation.
        if !body.is_empty() && header.kind != HELLO {
            return Err(FrameError::Invalid("the body is longer than its message"));
        }
        if u64::from(header.payload_len()) != message.payload_len() {
            return Err(FrameError::Invalid("the payload's length is not the sum of its items"));
        }
        Ok(message)
    }

    /// Appends the frames that carry all of `text`.
    pub fn encode_text(text: &[u8], out: &mut Vec<u8>) {
        // It may be a block, of which growth would leave copies.
        out.reserve(text.len() + (text.len().div_ceil(MAX_BODY) + 1) * HEADER_LEN);
        text.chunks(MAX_BODY).chain([&[][..]]).for_each(|piece| Message::Text(piece).encode(out));
    }

    /// Bytes in the frame of a reply with `items` items, so that a host can take it in one read.
    pub fn reply_len(items: usize) -> usize {
        HEADER_LEN + REPLY_HEAD_LEN + items * ITEM_LEN
    }

    fn kind(&self) -> u8 {
        match self {
            Self::Hello(_) => HELLO,
            Self::Challenge(_) => CHALLENGE,
            Self::Proof(_) => PROOF,
            Self::Welcome(..) => WELCOME,
            Self::Refusal(_) => REFUSAL,
            Self::Goodbye => GOODBYE,
            Self::Register(..) => REGISTER,
            Self::Request(..) => REQUEST,
            Self::Reply(..) => REPLY,
            Self::StatsQuery { .. } => STATS_QUERY,
            Self::Stats { .. } => STATS,
            Self::LinkQuery => LINK_QUERY,
            Self::Offers(_) => OFFERS,
            Self::Attach(_) => ATTACH,
            Self::Region(_) => REGION,
            Self::SgList(_) => SG_LIST,
            Self::RoutesQuery { .. } => ROUTES_QUERY,
            Self::Routes { .. } => ROUTES,
            Self::Text(_) => TEXT,
            Self::Receipt { .. } => RECEIPT,
            Self::ModelName(..) => MODEL_NAME,
            Self::Defer(_) => DEFER,
            Self::Deferred { .. } => DEFERRED,
            Self::TableQuery { .. } => TABLE_QUERY,
            Self::Table { .. } => TABLE,
            Self::Move(_) => MOVE,
            Self::Moved(_) => MOVED,
        }
    }

    fn put_body(&self, out: &mut Vec<u8>) {
        match self {
            Self::Hello(hello) => hello.put(out),
            Self::Challenge(challenge) => challenge.put(out),
            Self::Proof(proof) => proof.put(out),
            Self::Welcome(welcome, proof) => {
                welcome.put(out);
                proof.put(out);
            }
            Self::Refusal(refusal) => refusal.put(out),
            Self::Goodbye | Self::LinkQuery => {}
            Self::Register(slot, identity) => {
                slot.put(out);
                identity.put(out);
            }
            Self::Request(head, items) => {
                head.put(out);
                items.iter().for_each(|item| item.put(out));
            }
            Self::Reply(head, items) => {
                head.put(out);
                items.iter().for_each(|item| item.put(out));
            }
            Self::StatsQuery { id } | Self::RoutesQuery { id } | Self::TableQuery { id } => {
                id.put(out)
            }
            Self::Receipt { ack_watermark } => ack_watermark.put(out),
            Self::ModelName(slot, name) => {
                slot.put(out);
                name.put(out);
            }
            Self::Defer(deferral) => {
                deferral.identity.put(out);
                deferral.node.put(out);
                deferral.epoch.put(out);
                deferral.keys.iter().for_each(|key| key.put(out));
            }
            Self::Deferred { is_kept, has_stopped } => {
                is_kept.put(out);
                has_stopped.put(out);
            }
            Self::Routes { session, id, routes } => {
                session.put(out);
                id.put(out);
                routes.put_nodes(out);
            }
            Self::Table { session, id, routes } => {
                session.put(out);
                id.put(out);
                routes.put(out);
            }
            Self::Move(head) => head.put(out),
            Self::Moved(status) => status.put(out),
            Self::Text(text) => out.extend_from_slice(text),
            Self::Stats { session, id, counters } => {
                session.put(out);
                id.put(out);
                for (name, value) in counters {
                    name.put(out);
                    value.put(out);
                }
            }
            Self::Offers(offers) => offers.iter().for_each(|offer| offer.put(out)),
            Self::Attach(endpoint) => endpoint.put(out),
            Self::Region(registration) => registration.put(out),
            Self::SgList(sg_list) => out.extend_from_slice(sg_list.0.as_flattened()),
        }
    }

    fn take_body(
        kind: u8,
        body: &mut &'a [u8],
        items: &'a mut Vec<Item>,
    ) -> Result<Self, FrameError> {
        Ok(match kind {
            HELLO => Self::Hello(Wire::take(body)?),
            CHALLENGE => Self::Challenge(Wire::take(body)?),
            PROOF => Self::Proof(Wire::take(body)?),
            WELCOME => Self::Welcome(Wire::take(body)?, Wire::take(body)?),
            REFUSAL => Self::Refusal(Wire::take(body)?),
            GOODBYE => Self::Goodbye,
            REGISTER => {
                let (slot, identity) = (u16::take(body)?, CacheIdentity::take(body)?);
                let last_slot = NAMESPACE_SLOTS - 1;
                FrameError::check_limit("the namespace slot", slot.into(), last_slot.into())?;
                identity.validate()?;
                Self::Register(slot, Box::new(identity))
            }
            REQUEST => Self::Request(Wire::take(body)?, take_items(body, items)?),
            REPLY => Self::Reply(Wire::take(body)?, take_items(body, items)?),
            STATS_QUERY => Self::StatsQuery { id: Wire::take(body)? },
            STATS => {
                let (session, id) = (Wire::take(body)?, Wire::take(body)?);
                let mut counters = Vec::new();
                while !body.is_empty() {
                    counters.push((Wire::take(body)?, Wire::take(body)?));
                }
                Self::Stats { session, id, counters }
            }
            LINK_QUERY => Self::LinkQuery,
            OFFERS => Self::Offers(take_offers(body)?),
            ATTACH => Self::Attach(Wire::take(body)?),
            REGION => {
                let region = Registration::take(body)?;
                let last_slot = REGION_SLOTS - 1;
                FrameError::check_limit("the region slot", region.slot.into(), last_slot.into())?;
                FrameError::check_limit("the region's length", region.length, MAX_REGION)?;
                Self::Region(region)
            }
            SG_LIST => {
                let sg_list;
                (sg_list, *body) = body.as_chunks();
                FrameError::check_limit(
                    "the scatter-gather entry count",
                    sg_list.len() as u64,
                    MAX_SG_ENTRIES as u64,
                )?;
                Self::SgList(SgList(sg_list))
            }
            ROUTES_QUERY => Self::RoutesQuery { id: Wire::take(body)? },
            ROUTES => Self::Routes {
                session: Wire::take(body)?,
                id: Wire::take(body)?,
                routes: Routes::default().take_nodes(body)?,
            },
            TABLE_QUERY => Self::TableQuery { id: Wire::take(body)? },
            TABLE => Self::Table {
                session: Wire::take(body)?,
                id: Wire::take(body)?,
                routes: Wire::take(body)?,
            },
            MOVE => {
                let head: Move = Wire::take(body)?;
                check_weights(&head.weights)?;
                Self::Move(Box::new(head))
            }
            MOVED => Self::Moved(Wire::take(body)?),
            TEXT => Self::Text(std::mem::take(body)),
            RECEIPT => Self::Receipt { ack_watermark: Wire::take(body)? },
            MODEL_NAME => {
                let (slot, name) = (Wire::take(body)?, String::take(body)?);
                check_model_name(&name)?;
                Self::ModelName(slot, name)
            }
            DEFER => {
                let (identity, node) = (CacheIdentity::take(body)?, Wire::take(body)?);
                identity.validate()?;
                let epoch = Wire::take(body)?;
                let keys;
                (keys, *body) = body.as_chunks();
                let keys = keys.iter().copied().map(BlockKey).collect();
                Self::Defer(Box::new(Deferral { identity, node, epoch, keys }))
            }
            DEFERRED => {
                Self::Deferred { is_kept: Wire::take(body)?, has_stopped: Wire::take(body)? }
            }
            code => return Err(FrameError::UnknownCode { what: "message", code }),
        })
    }
}

// Laid out by hand, with one bounds check, since a lookup is little else than these.
impl Wire for Item {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        let mut bytes = [0; ITEM_LEN];
        bytes[..32].copy_from_slice(&self.key.0);
        bytes[32..40].copy_from_slice(&self.generation.to_le_bytes());
        bytes[40..44].copy_from_slice(&self.length.to_le_bytes());
        bytes[44..48].copy_from_slice(&self.depth.to_le_bytes());
        bytes[48..52].copy_from_slice(&self.sg_entry.to_le_bytes());
        bytes[52..60].copy_from_slice(&self.checksum.value.to_le_bytes());
        [bytes[60], bytes[61]] = [self.checksum.algorithm, self.status.code()];
        out.extend_from_slice(&bytes);
    }

    #[inline]
    fn take(input: &mut &[u8]) -> Result<Self, FrameError> {
        let (bytes, rest) = input.split_first_chunk::<ITEM_LEN>().ok_or(FrameError::Truncated)?;
        *input = rest;
        let fields = &mut &bytes[..];
        Ok(Self {
            key: Wire::take(fields)?,
            generation: Wire::take(fields)?,
            length: Wire::take(fields)?,
            depth: Wire::take(fields)?,
            sg_entry: Wire::take(fields)?,
            checksum: Wire::take(fields)?,
            status: Wire::take(fields)?,
        })
    }
}

// They end their message.
impl Wire for Vec<Retained> {
    fn put(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|retention| retention.put(out));
    }

    fn take(input: &mut &[u8]) -> Result<Self, FrameError> {
        let mut retentions = Vec::new();
        while !input.is_empty() && retentions.len() < Retained::MOST {
            retentions.push(Retained::take(input)?);
        }
        Ok(retentions)
    }
}

fn take_items<'a>(body: &mut &[u8], items: &'a mut Vec<Item>) -> Result<&'a [Item], FrameError> {
    let count = body.len().div_ceil(ITEM_LEN);
    FrameError::check_limit("the item count", count as u64, MAX_ITEMS.into())?;
    items.clear();
    while !body.is_empty() {
        items.push(Item::take(body)?);
    }
    Ok(items)
}

/// Passes over the links that only a later release knows.
fn take_offers(body: &mut &[u8]) -> Result<Vec<Endpoint>, FrameError> {
    let mut offers = Vec::new();
    while !body.is_empty() {
        let (link, details) = (Link::take(body), Wire::take(body)?);
        offers.extend(link.map(|link| Endpoint { link, details }));
    }
    Ok(offers)
}
