//! Judges a run against the promises. It sees what crosses the node's and the hosts' borders, and
//! shares no logic with either. It never predicts a hit, since any block may be evicted.

mod accounts;
mod blocks;
mod hosts;
mod leftovers;
mod memory;
mod sessions;

use std::hash::BuildHasher;
use std::panic::{AssertUnwindSafe, catch_unwind};

use foldhash::quality::FixedState;
use kvdock_core::Credential;
use kvdock_proto::{
    CacheIdentity, CredentialId, Hello, Item, Limits, Message, Op, RequestHead, Status,
};

use self::blocks::Blocks;
use self::hosts::Hosts;
pub use self::leftovers::Leftovers;
pub use self::memory::Claim;
use self::memory::Memory;
use self::sessions::Sessions;
use crate::packet::Packet;
use crate::plan::{Plan, secret};
use crate::record::Record;

/// A broken promise ends the run, as a panic in the code under test does.
#[derive(Debug)]
pub struct Violation {
    pub promise: &'static str,
    pub detail: String,
}

/// Runs `act`, and gives the promise that it broke, if any.
pub fn judge<T>(act: impl FnOnce() -> T) -> Result<T, Violation> {
    catch_unwind(AssertUnwindSafe(act)).map_err(|panic| {
        panic.downcast().map(|violation| *violation).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<&str>().map(|&text| text.into());
            let detail = text.or_else(|| panic.downcast_ref::<String>().cloned());
            Violation { promise: "no_panic", detail: detail.unwrap_or_default() }
        })
    })
}

impl std::fmt::Display for Violation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} is broken: {}", self.promise, self.detail)
    }
}

/// `promise!(name, condition, detail…)`
macro_rules! promise {
    ($name:literal, $holds:expr, $($detail:tt)*) => {
        if !$holds {
            let violation = $crate::oracle::Violation { promise: $name, detail: format!($($detail)*) };
            std::panic::resume_unwind(Box::new(violation));
        }
    };
}
pub(crate) use promise;

/// A tenant and the start of an identity's digest.
pub type Scope = (usize, [u8; 8]);

/// A connection, as the node has come to know it.
#[derive(Clone, Debug)]
pub struct Peer {
    pub tenant: usize,
    hello: Hello,
    credential: Credential,
    /// The node's clock when it was admitted.
    admitted: u64,
    session: u64,
    limits: Limits,
    /// Each bound slot's scope, or why it is out of reach.
    slots: Vec<(u16, Result<Scope, Status>)>,
}

/// A request that the node has taken in.
#[derive(Debug)]
pub struct Asked {
    head: RequestHead,
    items: Vec<Item>,
    /// Its place in the order of all requests, and that of the first with its id.
    order: u64,
    first_order: u64,
    scope: Option<Scope>,
    /// Whether its credential lacks the right or the model.
    is_denied: bool,
    is_in_window: bool,
    /// The node's when it came.
    epoch: u64,
    had_credential: bool,
    /// Its shard, and how many there were.
    shard: (u16, u16),
    /// Blocks from this second or earlier had expired when it came.
    expired: u64,
}

impl Asked {
    /// The same request, once for each of its items and with that alone.
    pub fn by_item(&self) -> impl Iterator<Item = Self> {
        self.items.iter().map(|&item| Self { items: vec![item], ..*self })
    }
}

#[derive(Debug)]
pub struct Oracle {
    plan: Plan,
    epoch: u64,
    retired: Vec<CredentialId>,
    requests: u64,
    /// Items taken in since the node started, by shard and tenant.
    received: Vec<Vec<u64>>,
    blocks: Blocks,
    sessions: Sessions,
    memory: Memory,
    pub hosts: Hosts,
    pub leftovers: Leftovers,
    pub wall_time: u64,
    /// Whether a payload on flash may have changed. Only its reader can tell.
    pub flash_is_damaged: bool,
}

impl Oracle {
    pub fn new(plan: &Plan) -> Self {
        Self {
            plan: plan.clone(),
            epoch: 0,
            retired: Vec::new(),
            requests: 0,
            received: Vec::new(),
            blocks: Blocks::default(),
            sessions: Sessions::new(plan.shard.resume_ms),
            memory: Memory::default(),
            hosts: Hosts::default(),
            leftovers: Leftovers::default(),
            wall_time: 0,
            flash_is_damaged: false,
        }
    }

    pub fn node_starts(&mut self, shards: u16, epoch: u64) {
        self.received = vec![vec![0; self.plan.shard.tenants.len()]; shards.into()];
        self.memory = Memory::default();
        if self.plan.shard.flash.is_none() && self.plan.cold.is_none() {
            self.blocks = Blocks::default();
        }
        self.sessions.all_end();
        self.epoch_advances(epoch);
    }

    pub fn epoch_advances(&mut self, epoch: u64) {
        self.epoch = epoch;
    }

    pub fn credential_retires(&mut self, credential: CredentialId) {
        self.retired.push(credential);
    }

    pub fn operator_purges(&mut self, tenant: usize, model: Option<&CacheIdentity>) {
        self.blocks.purges.push((self.requests, tenant, model.map(|model| scope(tenant, model))));
        let config = &self.plan.shard.tenants[tenant];
        self.sessions.end_where(|hello| config.credential(hello.credential).is_some());
    }

    /// Gives the last second of the blocks that have expired for good.
    pub fn operator_sets_max_age(&mut self, tenant: usize, seconds: Option<u32>) -> Option<u32> {
        let own = &mut self.plan.shard.tenants[tenant];
        let old = std::mem::replace(&mut own.max_age, seconds);
        let last = old.and_then(|age| u32::try_from(self.wall_time - u64::from(age)).ok());
        own.expired_through = own.expired_through.max(last);
        own.expired_through
    }

    pub fn node_reads_clock(&mut self, reading: u64) {
        self.sessions.read_clock(reading);
    }

    pub fn node_admits(&mut self, hello: &Hello) -> Peer {
        let is_current = !self.retired.contains(&hello.credential);
        promise!("credentials_retire", is_current, "a retired credential got a session");
        let mut tenants = self.plan.shard.tenants.iter().enumerate();
        let found = tenants
            .find_map(|(at, tenant)| Some((at, tenant.credential(hello.credential)?.clone())));
        promise!("tenant_scope", found.is_some(), "an unknown credential got a session");
        let (tenant, credential) = found.unwrap_or((0, hello.credential.into()));
        let admitted = self.sessions.now();
        Peer {
            tenant,
            hello: *hello,
            credential,
            admitted,
            session: 0,
            limits: Limits::WIDEST,
            slots: Vec::new(),
        }
    }

    /// The node is about to act on a frame. Gives the request in it, if it is one.
    pub fn node_receives(&mut self, peer: &mut Peer, packet: &Packet) -> Option<Asked> {
        let mut items = Vec::new();
        let head = match packet.message(&mut items)? {
            Message::Request(head, _) => head,
            Message::Register(slot, identity) => {
                let is_own = identity.tenant == self.plan.shard.tenants[peer.tenant].name;
                peer.slots.retain(|&(other, _)| other != slot);
                let reach = match &peer.credential.models {
                    _ if !is_own => Err(Status::WrongTenant),
                    Some(models) if !models.contains(&identity.weights) => Err(Status::Denied),
                    _ => Ok(scope(peer.tenant, &identity)),
                };
                peer.slots.push((slot, reach));
                return None;
            }
            Message::Goodbye => {
                self.sessions.end(peer.session);
                return None;
            }
            _ => return None,
        };
        let is_within = items.len() <= peer.limits.max_items.into()
            && packet.payload().len() <= peer.limits.max_payload as usize;
        if is_within {
            let counted = if head.reorders() { 0 } else { items.len() as u64 };
            self.received[usize::from(peer.hello.shard)][peer.tenant] += counted;
        }
        self.requests += 1;
        let reach = peer.slots.iter().find(|(slot, _)| *slot == head.namespace).map(|slot| slot.1);
        let has_right = match head.op {
            Op::Reserve | Op::Put | Op::Retain | Op::Release => peer.credential.rights.write,
            Op::Invalidate | Op::Erase => peer.credential.rights.invalidate,
            _ => peer.credential.rights.read,
        };
        let config = &self.plan.shard.tenants[peer.tenant];
        let of_erase = scope(peer.tenant, &CacheIdentity::of_erase(&config.name));
        let is_misused = |scope| (head.op == Op::Erase) != (scope == of_erase);
        let is_denied = !has_right
            || reach.is_some_and(|own| own.map_or_else(|why| why == Status::Denied, is_misused));
        let scope = reach.and_then(Result::ok).filter(|_| !is_denied);
        let expired = config.max_age.map_or(0, |age| self.wall_time - u64::from(age));
        let expired = expired.max(config.expired_through.unwrap_or(0).into());
        let shard = (peer.hello.shard, self.received.len().try_into().unwrap_or(0));
        let (first_order, is_in_window) = self.sessions.request_arrives(peer, &head, self.requests);
        let (order, epoch, had_credential) = (self.requests, self.epoch, self.has_credential(peer));
        let asked = Asked {
            head,
            items,
            order,
            first_order,
            scope,
            is_denied,
            is_in_window,
            epoch,
            had_credential,
            shard,
            expired,
        };
        Some(asked)
    }

    fn has_credential(&self, peer: &Peer) -> bool {
        !self.retired.contains(&peer.hello.credential)
    }

    /// All of a request's payload is in the node's memory, and its link has not been closed.
    pub fn payload_lands(&mut self, peer: &Peer, asked: &Asked, payload: &[u8]) {
        if asked.head.op == Op::Put {
            let is_of_this_epoch = asked.head.epoch == self.epoch;
            let standing = (is_of_this_epoch, self.has_credential(peer));
            self.blocks.put_lands(asked, payload, standing, self.wall_time);
        }
    }

    pub fn node_sends(
        &mut self,
        peer: &mut Peer,
        asked: Option<Asked>,
        packet: &Packet,
        record: &mut Record,
    ) {
        let mut items = Vec::new();
        match (packet.message(&mut items), asked) {
            (Some(Message::Welcome(welcome, _)), _) => {
                check_secrecy(packet);
                let may_resume = self.has_credential(peer);
                self.sessions.node_welcomes(peer, &welcome, may_resume, record);
            }
            (Some(Message::Reply(head, items)), Some(asked)) => {
                let ids = (head.session, head.id, head.op, items.len());
                let expected = (peer.session, asked.head.id, asked.head.op, asked.items.len());
                promise!("reply_correlation", ids == expected, "{head:?} answers {asked:?}");
                self.check_limits_and_rights(peer, &asked, items, packet);
                let is_repeat = self.sessions.node_replies(peer, &asked, items, record);
                self.blocks.trusts_payloads = !self.flash_is_damaged;
                self.blocks.node_replies(&asked, items, packet.payload(), is_repeat);
                for item in items {
                    self.hosts.node_answers(item);
                    record.status(head.op, item.status);
                }
            }
            (Some(Message::Stats { .. } | Message::Routes { .. } | Message::Table { .. }), _) => {}
            (other, _) => promise!("reply_correlation", false, "the node sent {other:?} unasked"),
        }
    }

    fn check_limits_and_rights(&self, peer: &Peer, asked: &Asked, items: &[Item], packet: &Packet) {
        let (length, limit) = (packet.payload().len(), peer.limits.max_payload as usize);
        promise!("reply_budget", length <= limit, "a reply carries {length} bytes of {limit}");
        promise!(
            "bounded",
            items.len() <= peer.limits.max_items.into(),
            "{} items were taken",
            items.len()
        );
        let all_are =
            |statuses: &[Status]| items.iter().all(|item| statuses.contains(&item.status));
        promise!("credentials_retire", asked.had_credential, "a retired credential was served");
        if asked.head.epoch != asked.epoch {
            promise!("epoch_fence", all_are(&[Status::WrongEpoch]), "{asked:?} got {items:?}");
        } else if asked.is_denied || items.iter().any(|item| item.status == Status::Denied) {
            let is_right = asked.is_denied && all_are(&[Status::Denied]);
            promise!(
                "tenant_scope",
                is_right,
                "{asked:?} with {:?} got {items:?}",
                peer.credential
            );
        } else if asked.scope.is_none() {
            let is_refused = all_are(&[Status::UnknownNamespace, Status::WrongTenant]);
            promise!("tenant_scope", is_refused, "{asked:?} is in no namespace of its tenant");
        }
    }

    /// An honest host has written a message.
    pub fn host_sends(&mut self, packet: &Packet, last_request: &mut Option<u64>) {
        match packet.message(&mut Vec::new()) {
            Some(Message::Request(head, _)) => {
                let is_new = last_request.replace(head.id).is_none_or(|last| last < head.id);
                promise!("monotonic_ids", is_new, "a host reused request id {}", head.id);
                let unanswered = head.id.checked_sub(head.ack_watermark);
                let fits =
                    unanswered.is_some_and(|count| count < self.plan.shard.limits.window.into());
                promise!("bounded", fits, "a host went outside its window: {head:?}");
            }
            _ => check_secrecy(packet),
        }
    }
}

pub fn scope(tenant: usize, identity: &CacheIdentity) -> Scope {
    (
        tenant,
        std::array::from_fn({
            let digest = identity.digest();
            move |at| digest[at]
        }),
    )
}

fn fingerprint(bytes: &[u8]) -> u64 {
    FixedState::default().hash_one(bytes)
}

fn check_secrecy(packet: &Packet) {
    for secret in (0..crate::plan::CREDENTIALS).map(secret) {
        let shows = packet.frame().windows(8).any(|window| *window == secret[..8]);
        promise!("credentials_retire", !shows, "a secret is on the wire");
    }
}
