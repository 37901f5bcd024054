//! A position in the bytes that follow a frame.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};

use super::call::{Call, CallId, Piece};

/// Below the kernel's limit of 1,024 for one call.
const MAX_SLICES: usize = 256;

/// The pieces of one call that have still to move.
#[derive(Debug)]
pub(super) struct Payload {
    pub call: CallId,
    /// Each piece's position in the call, rising, and its item's position in the frame.
    pieces: VecDeque<(usize, usize)>,
    /// How much of the first has moved.
    offset: usize,
}

impl Payload {
    /// `blocks` gives each item's position in the frame, and its block's in the call.
    pub fn new<P: Piece>(
        id: CallId,
        call: &Call<P>,
        blocks: impl Iterator<Item = (usize, usize)>,
    ) -> Self {
        let pieces_of = |(item, block)| call.pieces_of(block).map(move |piece| (piece, item));
        Self { call: id, pieces: blocks.flat_map(pieces_of).collect(), offset: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn sources<'a, P: Piece>(&self, call: &'a Call<P>) -> impl Iterator<Item = IoSlice<'a>> {
        let mut skip = self.offset;
        self.pieces.iter().take(MAX_SLICES).map(move |&(piece, _)| {
            IoSlice::new(&call.pieces[piece].as_ref()[std::mem::take(&mut skip)..])
        })
    }

    /// The memory for at most the next `room` bytes.
    pub fn destinations<'a, P: Piece>(
        &self,
        call: &'a mut Call<P>,
        mut room: usize,
    ) -> Vec<IoSliceMut<'a>> {
        let (mut unseen, mut next, mut skip) = (call.pieces.iter_mut(), 0, self.offset);
        let memory = self.pieces.iter().take(MAX_SLICES).map_while(|&(piece, _)| {
            let bytes = unseen.nth(piece - std::mem::replace(&mut next, piece + 1))?.as_mut();
            let bytes = &mut bytes[std::mem::take(&mut skip)..];
            let length = bytes.len().min(room);
            room -= length;
            (length > 0).then(|| IoSliceMut::new(&mut bytes[..length]))
        });
        memory.collect()
    }

    /// Moves on by `bytes`, and shows `visit` each run of them with its item.
    pub fn advance<P: Piece>(
        &mut self,
        call: &Call<P>,
        mut bytes: usize,
        mut visit: impl FnMut(usize, &[u8]),
    ) {
        while let Some(&(piece, item)) = self.pieces.front().filter(|_| bytes > 0) {
            let rest = &call.pieces[piece].as_ref()[self.offset..];
            let moved = rest.len().min(bytes);
            visit(item, &rest[..moved]);
            bytes -= moved;
            self.offset += moved;
            if moved == rest.len() {
                self.pieces.pop_front();
                self.offset = 0;
            }
        }
    }
}
