//! The messages between a shard and the archive, and the shard's end of them.
//!
//! Each direction keeps its order. That is what keeps a block from overtaking its invalidation.

use std::collections::VecDeque;

use kvdock_core::{Address, Export, Invalidation, Memory, Notice, Shard, TenantId};

use crate::{Block, Bytes};

/// One turn of a shard handles so many messages, and stops copying blocks after so many bytes.
const MESSAGES_PER_TURN: usize = 2048;
const BYTES_PER_TURN: usize = 4 << 20;

#[derive(Debug)]
pub enum ToArchive {
    /// It is for the journal too.
    Invalidated(Invalidation),
    Notice(Notice),
    /// A tenant that the shard has had no notice of before, and its name.
    Tenant(TenantId, String),
    /// Answers [`ToShard::Want`].
    Copy(Address, Option<Block>),
    /// Answers [`ToShard::Restore`].
    Delivered(Address),
}

#[derive(Debug)]
pub enum ToShard {
    /// So many of the shard's invalidations are durable.
    Invalidated(u64),
    /// Answers the [`Notice::Barrier`] of this number.
    Scrubbed(u64),
    Want(Address),
    /// Whether the cold tier now has this block.
    Archived(Address, bool),
    /// A block, and how many of the shard's invalidations the archive had acted on.
    Restore(Address, Block, u64),
}

#[derive(Debug, Default)]
pub struct ShardEnd {
    unsent: Option<ToArchive>,
    /// Blocks to copy, once no notice waits.
    wants: VecDeque<Address>,
    /// Blocks that the shard has no room for yet.
    restores: VecDeque<(Address, Block, u64)>,
}

impl ShardEnd {
    /// Moves messages both ways. `send` gives a message back if there is no room for it. True if it
    /// has left some for the next turn.
    pub fn pump(
        &mut self,
        shard: &mut Shard,
        memory: &mut impl Memory,
        mut receive: impl FnMut() -> Option<ToShard>,
        mut send: impl FnMut(ToArchive) -> Option<ToArchive>,
    ) -> bool {
        let mut copied = 0;
        for _ in 0..MESSAGES_PER_TURN {
            self.unsent = self.unsent.take().and_then(&mut send);
            if self.unsent.is_some() || copied >= BYTES_PER_TURN {
                return self.unsent.is_none();
            }
            self.unsent = next_notice(shard)
                .or_else(|| self.export(shard, memory, &mut copied))
                .or_else(|| self.restore(shard, memory, &mut copied));
            if self.unsent.is_none() {
                let Some(message) = receive() else { return false };
                self.handle(message, shard);
            }
        }
        true
    }

    fn export(
        &mut self,
        shard: &mut Shard,
        memory: &impl Memory,
        copied: &mut usize,
    ) -> Option<ToArchive> {
        let address = self.wants.front().filter(|_| !shard.has_notices())?;
        let block = match shard.export(address, memory) {
            Export::Copied(checksum, provenance, bytes) => {
                Some(Block { checksum, provenance, bytes: Bytes::from_owner(bytes) })
            }
            Export::Later => return None,
            Export::Absent => None,
        };
        *copied += block.as_ref().map_or(0, |own| own.bytes.len());
        self.wants.pop_front().map(|address| ToArchive::Copy(address, block))
    }

    fn restore(
        &mut self,
        shard: &mut Shard,
        memory: &mut impl Memory,
        copied: &mut usize,
    ) -> Option<ToArchive> {
        let (address, Block { checksum, provenance, bytes }, invalidations) =
            self.restores.front()?;
        shard
            .restore(address, (*checksum, *provenance, bytes), *invalidations, memory)
            .then_some(())?;
        *copied += bytes.len();
        self.restores.pop_front().map(|(address, ..)| ToArchive::Delivered(address))
    }

    fn handle(&mut self, message: ToShard, shard: &mut Shard) {
        match message {
            ToShard::Invalidated(count) => shard.handle_invalidated(count),
            ToShard::Scrubbed(number) => shard.handle_scrubbed(number),
            ToShard::Want(address) => self.wants.push_back(address),
            ToShard::Archived(address, is_archived) => shard.handle_archived(&address, is_archived),
            ToShard::Restore(address, block, invalidations) => {
                self.restores.push_back((address, block, invalidations));
            }
        }
    }
}

fn next_notice(shard: &mut Shard) -> Option<ToArchive> {
    let notice = shard.poll_notice()?;
    let name = |id: TenantId| shard.tenants()[id].name.clone();
    Some(match notice {
        Notice::Added(id) => ToArchive::Tenant(id, name(id)),
        Notice::Invalidate(Address { tenant, identity, key }, before) => {
            let (tenant, block) = (name(tenant), Some((identity, key)));
            ToArchive::Invalidated(Invalidation { tenant, block, before })
        }
        Notice::Erase { tenant, selector, before, .. } => ToArchive::Invalidated(Invalidation {
            tenant: name(tenant),
            block: selector.name(),
            before,
        }),
        other => ToArchive::Notice(other),
    })
}
