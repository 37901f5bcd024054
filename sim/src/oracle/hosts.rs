//! What a host may tell its caller.

use kvdock::router::{Ask, Call};
use kvdock::{Error, Outcome};
use kvdock_proto::{BlockKey, Item, Op, Status};

use super::{Scope, fingerprint, promise};
use crate::Set;
use crate::record::{Mark, Record};

/// Each item that a host sends has a tag of its own in `sg_entry`, and the node's answer carries it back.
#[derive(Debug, Default)]
pub struct Hosts {
    written: Set<(Scope, BlockKey, u64)>,
    answers: Set<(u32, Status, u64)>,
    tags: u32,
}

impl Hosts {
    pub fn new_tag(&mut self) -> u32 {
        self.tags += 1;
        self.tags
    }

    pub fn writer_means(&mut self, scope: Scope, key: BlockKey, bytes: &[u8]) {
        self.written.insert((scope, key, fingerprint(bytes)));
    }

    pub fn node_answers(&mut self, item: &Item) {
        self.answers.insert((item.sg_entry, item.status, item.generation));
    }

    pub fn call_ends(
        &self,
        scope: Scope,
        asked: &[Item],
        call: &Call<Vec<u8>>,
        record: &mut Record,
    ) {
        match call.error {
            Some(Error::Protocol(_)) => record.mark(Mark::RejectedReply),
            Some(Error::TimedOut) => record.mark(Mark::TimedOut),
            _ => {}
        }
        let Ask::Blocks { op, .. } = call.ask else { return };
        for (block, (asked, item)) in asked.iter().zip(&call.items).enumerate() {
            let status = match call.outcomes[block].unwrap_or(Outcome::Failed) {
                Outcome::Done | Outcome::Corrupt => Status::Ok,
                Outcome::Absent => Status::Absent,
                Outcome::Exists => Status::Exists,
                // The host knows this limit itself.
                Outcome::Refused(Status::TooLarge) => continue,
                Outcome::Refused(status) => status,
                _ => {
                    promise!("faults_add_up", call.error.is_some(), "a block failed for no reason");
                    continue;
                }
            };
            let is_own = item.sg_entry == asked.sg_entry;
            let was_sent =
                is_own && self.answers.contains(&(item.sg_entry, status, item.generation));
            promise!("reply_correlation", was_sent, "{asked:?} was settled as {item:?}");
            match (op, call.outcomes[block]) {
                (Op::Get, Some(Outcome::Done)) => {
                    let bytes = call.pieces[call.pieces_of(block)].concat();
                    let is_right = self.written.contains(&(scope, item.key, fingerprint(&bytes)));
                    promise!("whole_or_miss", is_right, "{item:?} is a hit that nobody wrote");
                    record.mark(Mark::Hit);
                }
                (_, Some(Outcome::Corrupt)) => record.mark(Mark::BadChecksum),
                _ => {}
            }
        }
    }
}
