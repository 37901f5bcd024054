//! The messages between a shard and the archive, and the shard's end of them.
//!
//! Each direction keeps its order. That is what keeps a block from overtaking its invalidation.

use std::collections::VecDeque;

use kvdock_core::{Address, Invalidation, Memory, Notice, Shard, TenantId};

use crate::Block;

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
    Forgotten(u64),
    Want(Address),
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
    /// Moves messages both ways. `send` gives a message back if there is no room for it.
    pub fn pump(
        &mut self,
        shard: &mut Shard,
        memory: &mut impl Memory,
        mut receive: impl FnMut() -> Option<ToShard>,
        mut send: impl FnMut(ToArchive) -> Option<ToArchive>,
    ) {
        loop {
            self.unsent = self.unsent.take().and_then(&mut send);
            if self.unsent.is_some() {
                return;
            }
            let notice = shard.poll_notice();
            let name = |id: TenantId| shard.tenants()[id].name.clone();
            self.unsent = notice.map(|notice| match notice {
                Notice::Added(id) => ToArchive::Tenant(id, name(id)),
                Notice::Forget(Address { tenant, identity, key }, before) => {
                    let (tenant, block) = (name(tenant), Some((identity, key)));
                    ToArchive::Invalidated(Invalidation { tenant, block, before })
                }
                Notice::Purged(id, before) => {
                    ToArchive::Invalidated(Invalidation { tenant: name(id), block: None, before })
                }
                other => ToArchive::Notice(other),
            });
            if !shard.has_notices()
                && self.unsent.is_none()
                && let Some(address) = self.wants.pop_front()
            {
                let block = shard.export(&address, memory).map(|(sum, bytes)| (sum, bytes.into()));
                self.unsent = Some(ToArchive::Copy(address, block));
            }
            if self.unsent.is_none() {
                self.unsent = self.restore(shard, memory);
            }
            if self.unsent.is_none() {
                let Some(message) = receive() else { return };
                self.handle(message, shard);
            }
        }
    }

    fn restore(&mut self, shard: &mut Shard, memory: &mut impl Memory) -> Option<ToArchive> {
        let (address, (checksum, bytes), forgotten) = self.restores.front()?;
        shard.restore(address, (*checksum, bytes), *forgotten, memory).then_some(())?;
        self.restores.pop_front().map(|(address, ..)| ToArchive::Delivered(address))
    }

    fn handle(&mut self, message: ToShard, shard: &mut Shard) {
        match message {
            ToShard::Forgotten(count) => shard.handle_forgotten(count),
            ToShard::Want(address) => self.wants.push_back(address),
            ToShard::Restore(address, block, forgotten) => {
                self.restores.push_back((address, block, forgotten));
            }
        }
    }
}
