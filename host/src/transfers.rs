//! The calls that lend the caller's buffers. Each either waits until the call is complete, or gives
//! the buffers to a [`Pending`], which does not touch, return or drop them before then.

#![allow(unsafe_code)]

use kvdock_proto::{BlockId, Op};

use crate::lent::Lent;
use crate::router::{Call, Checks};
use crate::{Client, Destination, Namespace, Pending, Report, Source};

impl Namespace {
    /// Stores blocks. One that is cached already stays as it is.
    pub fn store<B: Source>(&self, blocks: &[(BlockId, B)]) -> Report {
        self.lanes.run(self.put(blocks))
    }

    /// Loads blocks straight into their buffers, and verifies them there.
    #[must_use = "a buffer holds its block only if the report says so"]
    pub fn load<B: Destination>(&self, blocks: &mut [(BlockId, B)]) -> Report {
        self.lanes.run(self.get(blocks))
    }

    /// [`Self::store`] without blocking. The blocks come back with the report.
    pub fn start_store<B: Source + Send + 'static>(
        &self,
        blocks: Vec<(BlockId, B)>,
    ) -> Pending<Vec<(BlockId, B)>> {
        self.start(self.put(&blocks), blocks)
    }

    /// [`Self::load`] without blocking. The blocks come back with the report.
    #[must_use = "the buffers come back through the handle"]
    pub fn start_load<B: Destination + Send + 'static>(
        &self,
        mut blocks: Vec<(BlockId, B)>,
    ) -> Pending<Vec<(BlockId, B)>> {
        self.start(self.get(&mut blocks), blocks)
    }

    /// [`Self::start_store`] for blocks whose plain CRC-32s a device has computed, so that the CPU
    /// need not read them. A wrong one makes its block a miss. It is not stable.
    ///
    /// # Panics
    /// Unless there is one for each block.
    #[doc(hidden)]
    pub fn start_store_with_crcs<B: Source + Send + 'static>(
        &self,
        blocks: Vec<(BlockId, B)>,
        crcs: Vec<u32>,
    ) -> Pending<Vec<(BlockId, B)>> {
        assert_eq!(blocks.len(), crcs.len());
        let mut call = self.put(&blocks);
        call.checks = Checks::Given(crcs);
        self.start(call, blocks)
    }

    /// [`Self::start_load`] for blocks that a device will checksum. Its report has no hit until it
    /// has been through [`Self::verify`]. With `may_use_twins`, a block in one piece may land in
    /// its [buffer's twin](crate::SharedBuffer::set_twin). It is not stable.
    #[doc(hidden)]
    #[must_use = "the buffers come back through the handle"]
    pub fn start_load_unverified<B: Destination + Send + 'static>(
        &self,
        mut blocks: Vec<(BlockId, B)>,
        may_use_twins: bool,
    ) -> Pending<Vec<(BlockId, B)>> {
        let on_device = may_use_twins.then(|| vec![false; blocks.len()]);
        let mut call = self.get(&mut blocks);
        call.checks = Checks::Later { on_device };
        self.start(call, blocks)
    }

    fn put<B: Source>(&self, blocks: &[(BlockId, B)]) -> Call<Lent> {
        let mut call = self.call(Op::Put, blocks.len());
        for (id, source) in blocks {
            call.push_block(id);
            // SAFETY: see the top of this file. Moving a vector leaves its elements in place.
            source.pieces(|piece| call.push_piece(unsafe { Lent::source(piece) }));
        }
        call
    }

    fn get<B: Destination>(&self, blocks: &mut [(BlockId, B)]) -> Call<Lent> {
        let mut call = self.call(Op::Get, blocks.len());
        for (id, destination) in blocks {
            call.push_block(id);
            // SAFETY: as in `put`.
            destination.pieces_mut(|piece| call.push_piece(unsafe { Lent::destination(piece) }));
        }
        if self.is_replica { call.flagged() } else { call }
    }
}

impl Client {
    /// Runs any call that the router can, within this client's timeout, so that a real link can be
    /// checked against the simulator. Not part of the stable interface.
    #[doc(hidden)]
    pub fn run_call(&self, call: &mut Call<Vec<u8>>) {
        call.deadline = self.lanes.deadline(self.options.timeout);
        // SAFETY: `run` waits until the call is complete.
        let lent = call.with_pieces(|piece| unsafe { Lent::destination(piece) });
        let Report { outcomes, items, error, stats, .. } = self.lanes.run(lent);
        call.outcomes = outcomes.into_iter().map(Some).collect();
        call.items.iter_mut().zip(items).for_each(|(asked, answered)| *asked = answered);
        (call.error, call.stats) = (error, stats);
    }
}
