//! Judges a fleet by what crosses its borders: the store's states, the nodes' replies and the hosts'
//! calls. It knows nothing of salts or placement.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use kvdock::router::Call;
use kvdock::{Error, Outcome};
use kvdock_core::LinkId;
use kvdock_fleet::{FleetState, HANDOVER_MS, Table};
use kvdock_proto::{BlockKey, Checksum, Item, Move, Op, ReplyHead, Routes, SaltTag, Spans, Status};

use super::context::Tally;
use super::network::End;
use super::plan::{HOSTS, name, number};
use crate::oracle::promise;
use crate::{Map, Set};

/// A tenant and a model.
type Scope = (usize, usize);

/// A block as one node committed it.
#[derive(Clone, Copy, Debug)]
pub struct Commit {
    node: usize,
    checksum: Checksum,
    /// Its place among all commits. A block that has moved keeps it.
    order: u64,
    under: Applied,
    /// The place among all invalidations of the first that has removed it.
    invalidated_by: Option<u64>,
}

impl Commit {
    /// Whether its node has been removed since. No later invalidation covers that node, and once it
    /// has heard of its removal none of its blocks may be a hit.
    fn is_left_behind(&self, tables: &BTreeMap<u64, Table>) -> bool {
        is_missing_from(tables.range(self.under.epoch + 1..), self.node)
    }
}

/// The last state that a node applied.
#[derive(Clone, Copy, Debug, Default)]
struct Applied {
    serial: u64,
    epoch: u64,
    stopped_until: u64,
}

/// A call as it was made.
#[derive(Debug)]
pub struct Asked {
    pub deadline: Duration,
    tenant: usize,
    keys: Vec<BlockKey>,
    /// So many commits came before it.
    order: u64,
    epoch: u64,
}

#[derive(Debug, Default)]
pub struct Oracle {
    serial: u64,
    tables: BTreeMap<u64, Table>,
    /// The serial of each, its tenant, and its model unless it is of all.
    purges: Vec<(u64, usize, Option<usize>)>,
    nodes: Map<usize, Applied>,
    blocks: Map<BlockKey, (Scope, Vec<Commit>)>,
    commits: u64,
    /// How many have been acknowledged.
    invalidations: u64,
    /// By node, shard, link and request: the node's serial, and that count, when it came.
    read_under: Map<(usize, u16, usize, u64), (u64, u64)>,
    host_epochs: [u64; HOSTS],
    /// Each host, with each epoch that it has routed by.
    routed_by: Set<(usize, u64)>,
    /// The nodes' shards that have served a block.
    pub have_served: Set<(usize, u16)>,
    pub items_answered: usize,
}

/// A block's bytes start with their version, and its length follows from its key.
pub fn payload(key: &BlockKey, version: u64) -> Vec<u8> {
    let mut bytes = vec![0; 16 + usize::from(key.0[31]).pow(2) / 32];
    Rng::with_seed(key.placement_keys().under(Spans::Long) ^ version).fill(&mut bytes);
    bytes[..8].copy_from_slice(&version.to_le_bytes());
    bytes
}

impl Oracle {
    pub fn store_takes(&mut self, state: &FleetState, tally: &mut Tally) {
        let (table, last) = (&state.table, self.tables.last_key_value().map(|(_, table)| table));
        let follows = last.is_none_or(|last| last == table || last.epoch < table.epoch);
        promise!("epoch_fence", follows, "{last:?} became {table:?}");
        if last.is_some_and(|last| last != table) {
            tally.epochs += 1;
            if table.members.iter().any(|member| member.is_down) {
                tally.mark("node.marked_down");
            }
        }
        self.tables.insert(table.epoch, table.clone());
        self.serial = state.serial;
    }

    /// The store has just taken the purge.
    pub fn operator_purges(&mut self, tenant: usize, model: Option<usize>) {
        self.purges.push((self.serial, tenant, model));
    }

    pub fn node_starts(&mut self, node: usize, state: &FleetState, tally: &mut Tally) {
        let applied = self.nodes.entry(node).or_default();
        applied.stopped_until = 0;
        if self.purges.iter().any(|purge| (applied.serial + 1..=state.serial).contains(&purge.0)) {
            tally.mark("node.purged_while_away");
        }
    }

    pub fn node_applies(&mut self, node: usize, state: &FleetState, now: u64) {
        let applied = self.nodes.entry(node).or_default();
        if state.table.epoch > applied.epoch {
            applied.stopped_until = 0;
        }
        if state.pending.is_some() && applied.stopped_until <= now {
            applied.stopped_until = now + HANDOVER_MS;
        }
        (applied.serial, applied.epoch) = (state.serial, state.table.epoch);
    }

    pub fn node_reads(&mut self, (node, shard): (usize, u16), link: LinkId, id: u64) {
        let under = (self.nodes[&node].serial, self.invalidations);
        self.read_under.insert((node, shard, link.0, id), under);
    }

    pub fn node_replies(
        &mut self,
        ((node, shard), link): ((usize, u16), LinkId),
        end: &End,
        head: &ReplyHead,
        items: &[Item],
        now: u64,
    ) {
        let under = self.nodes[&node];
        let is_refused = items.iter().all(|item| item.status == Status::WrongEpoch);
        let was_routed = self.routed_by.contains(&(end.host, head.epoch));
        // Anything but a commit may outlast its epoch.
        let commits = head.op == Op::Put && items.iter().any(|item| item.status == Status::Ok);
        let is_current = head.epoch == under.epoch || (head.epoch < under.epoch && !commits);
        let is_fenced = is_refused || (is_current && was_routed);
        promise!("epoch_fence", is_fenced, "node {node} at {under:?} made {head:?}");
        // A removal may come while an older request waits for flash, or for its turn to be sent.
        let (serial, invalidations) = self.read_under[&(node, shard, link.0, head.id)];
        let asked = (node, Applied { serial, epoch: head.epoch, ..under }, invalidations);
        self.items_answered += items.len();
        for item in items {
            match (head.op, item.status) {
                (Op::Put, Status::Ok) => self.commit(node, item, now),
                (Op::Get, Status::Ok) => {
                    self.check_hit(asked, &item.key, Some(item.checksum));
                    self.have_served.insert((node, shard));
                }
                (Op::Lookup, Status::Ok) => _ = self.check_hit(asked, &item.key, None),
                _ => {}
            }
        }
    }

    /// A node may send only what it could serve.
    pub fn block_leaves(&self, node: usize, head: &Move) -> Commit {
        self.check_moved(node, head)
    }

    /// Whatever has removed the original since it was committed has removed the copy too.
    pub fn block_arrives(&mut self, node: usize, head: &Move, origin: Commit, tally: &mut Tally) {
        let under = Applied { serial: origin.under.serial, ..self.nodes[&node] };
        let Some((_, commits)) = self.blocks.get_mut(&head.key) else { return };
        let copy = Commit { node, under, ..origin };
        let copies = commits.iter().filter(|own| own.order == origin.order);
        let first = copies.filter_map(|own| own.invalidated_by).min();
        let invalidated_by = first.filter(|_| !copy.is_left_behind(&self.tables));
        commits.push(Commit { invalidated_by, ..copy });
        self.check_moved(node, head);
        tally.mark("move.done");
    }

    fn check_moved(&self, node: usize, head: &Move) -> Commit {
        let present = (node, self.nodes[&node], self.invalidations);
        self.check_hit(present, &head.key, Some(head.checksum))
    }

    fn commit(&mut self, node: usize, item: &Item, now: u64) {
        let under = self.nodes[&node];
        let Some((_, commits)) = self.blocks.get_mut(&item.key) else { return };
        // A resumed session is told of an earlier commit again.
        let is_repeat = commits.iter().any(|old| (old.node, old.checksum) == (node, item.checksum));
        let is_serving = under.stopped_until <= now || is_repeat;
        promise!("epoch_fence", is_serving, "node {node} committed a write during a handover");
        self.commits += 1;
        let (checksum, order) = (item.checksum, self.commits);
        commits.push(Commit { node, checksum, order, under, invalidated_by: None });
    }

    /// Gives the latest commit that justifies the hit.
    fn check_hit(
        &self,
        (node, now, invalidations): (usize, Applied, u64),
        key: &BlockKey,
        checksum: Option<Checksum>,
    ) -> Commit {
        let ((tenant, model), commits) = &self.blocks[key];
        let flaw = |&Commit { under, invalidated_by, .. }: &Commit| {
            let is_invalidated = invalidated_by.is_some_and(|own| own <= invalidations);
            let is_purged = self.purges.iter().any(|&(serial, whose, which)| {
                (under.serial + 1..=now.serial).contains(&serial)
                    && (whose, which.unwrap_or(*model)) == (*tenant, *model)
            });
            let was_removed = is_missing_from(self.tables.range(under.epoch..=now.epoch), node);
            [(is_invalidated, "invalidated"), (is_purged, "purged"), (was_removed, "removed")]
                .into_iter()
                .find_map(|(holds, flaw)| holds.then_some(flaw))
        };
        let is_it = |commit: &&Commit| {
            commit.node == node && checksum.is_none_or(|checksum| checksum == commit.checksum)
        };
        let own = || commits.iter().filter(is_it);
        let sound = own().filter(|commit| flaw(commit).is_none()).max_by_key(|commit| commit.order);
        let latest = own().next_back().map_or(Some("never stored"), flaw);
        promise!("whole_or_miss", sound.is_some(), "node {node} has {key}, which is {latest:?}");
        *sound.expect("it was just checked")
    }

    pub fn host_starts(&mut self, host: usize) {
        self.host_epochs[host] = 0;
    }

    pub fn host_routes_by(&mut self, host: usize, routes: &Routes, tally: &mut Tally) {
        let before = std::mem::replace(&mut self.host_epochs[host], routes.epoch);
        self.routed_by.insert((host, routes.epoch));
        if routes.epoch == 0 && before > 0 {
            tally.mark("host.started_over");
        } else if routes.epoch != before {
            let published = self.tables.get(&routes.epoch).map(Table::routes);
            let follows = routes.epoch > before
                && published == Some(Routes { past: Vec::new(), ..routes.clone() });
            promise!("epoch_fence", follows, "host {host} went from epoch {before} to {routes:?}");
        }
    }

    pub fn host_asks(&mut self, scope: Scope, call: &Call<Vec<u8>>, routes: &Routes) -> Asked {
        let keys: Vec<_> = call.items.iter().map(|item| item.key).collect();
        for key in &keys {
            self.blocks.entry(*key).or_insert((scope, Vec::new()));
        }
        Asked {
            deadline: call.deadline,
            tenant: scope.0,
            keys,
            order: self.commits,
            epoch: routes.epoch,
        }
    }

    /// `routes` is the host's table by now.
    pub fn call_ends(
        &mut self,
        asked: &Asked,
        call: &Call<Vec<u8>>,
        routes: &Routes,
        is_calm: bool,
        tally: &mut Tally,
    ) {
        let Call { error, outcomes, items, .. } = call;
        let is_same = items.iter().map(|item| &item.key).eq(&asked.keys);
        promise!("reply_correlation", is_same, "{asked:?} came back with {items:?}");
        let is_answered = |outcome: &Option<_>| outcome.is_some_and(|o| o != Outcome::Failed);
        let adds_up = error.is_some() || outcomes.iter().all(is_answered);
        promise!("faults_add_up", adds_up, "no error explains {outcomes:?}");
        if is_calm {
            // Hosts that meet on a block, or a full shard, are no fault of a change.
            let is_usual = |outcome: &Outcome| match outcome {
                Outcome::Refused(status) => {
                    matches!(status, Status::Busy | Status::Cancelled | Status::Full)
                }
                _ => true,
            };
            let is_smooth = error.is_none() && outcomes.iter().flatten().all(is_usual);
            promise!("liveness", is_smooth, "a planned change caused {error:?}, {outcomes:?}");
            if asked.epoch != routes.epoch {
                tally.mark("host.calm_change");
            }
        }
        match (call.ask.op(), error) {
            (_, Some(Error::Unacknowledged { cause, .. })) if **cause == Error::Behind => {
                tally.mark("host.behind");
            }
            (_, Some(Error::Unacknowledged { .. })) => tally.mark("host.unacknowledged"),
            (Some(Op::Invalidate | Op::Erase), None) => {
                self.invalidate(asked, call, routes, is_calm, tally)
            }
            _ => {}
        }
        for block in (0..items.len()).filter(|&block| outcomes[block] == Some(Outcome::Done)) {
            if matches!(call.ask.op(), Some(Op::Put | Op::Get)) {
                self.check_bytes(call, block, tally);
            }
        }
    }

    fn check_bytes(&self, call: &Call<Vec<u8>>, block: usize, tally: &mut Tally) {
        let Item { key, checksum, .. } = call.items[block];
        let bytes = call.pieces[call.pieces_of(block)].concat();
        let version = bytes.first_chunk().map_or(0, |&start| u64::from_le_bytes(start));
        let was_stored = self.blocks[&key].1.iter().any(|commit| commit.checksum == checksum);
        promise!("whole_or_miss", was_stored && bytes == payload(&key, version), "{key} is wrong");
        if call.ask.op() == Some(Op::Get) {
            tally.mark("host.hit");
        }
    }

    /// A host that lags knows of fewer nodes than there are, and speaks only for those.
    fn invalidate(
        &mut self,
        asked: &Asked,
        call: &Call<Vec<u8>>,
        routes: &Routes,
        is_calm: bool,
        tally: &mut Tally,
    ) {
        let is_in = |table: &Table, node| table.member(&name(node)).is_some();
        let is_covered = |node: usize| {
            let is_known = routes.nodes.iter().any(|route| number(&route.address) == node);
            is_known && (is_calm || is_in(&self.tables[&asked.epoch], node))
        };
        let mut removed = Vec::from_iter(asked.keys.iter().copied().zip(&call.outcomes));
        if call.ask.op() == Some(Op::Erase) {
            let (tag, outcome) = (SaltTag::of_key(&asked.keys[0]), &call.outcomes[0]);
            let own = self.blocks.iter().filter(|(_, ((tenant, _), _))| *tenant == asked.tenant);
            let tagged = own.filter(|(key, _)| SaltTag::of_key(key) == tag);
            removed = tagged.map(|(key, _)| (*key, outcome)).collect();
        }
        self.invalidations += 1;
        for (key, outcome) in removed {
            let Some((_, commits)) = self.blocks.get_mut(&key) else { continue };
            if matches!(outcome, Some(Outcome::Done | Outcome::Absent)) {
                tally.mark("host.invalidated");
                let earlier = commits.iter().filter(|c| c.order <= asked.order);
                let earlier = earlier.filter(|c| c.invalidated_by.is_none());
                let gone: Set<_> =
                    earlier.filter(|c| is_covered(c.node)).map(|c| c.order).collect();
                for copy in commits.iter_mut().filter(|c| gone.contains(&c.order)) {
                    if is_covered(copy.node) || !copy.is_left_behind(&self.tables) {
                        copy.invalidated_by.get_or_insert(self.invalidations);
                    }
                }
            }
        }
    }
}

/// Whether some table leaves the node out. Epoch 0 has no members yet.
fn is_missing_from<'a>(
    mut tables: impl Iterator<Item = (&'a u64, &'a Table)>,
    node: usize,
) -> bool {
    tables.any(|(_, table)| table.epoch > 0 && table.member(&name(node)).is_none())
}
