//! Acts on what a connection has read: frames, and the payloads of puts.

use std::cmp::Reverse;

use kvdock_proto::{FrameError, Header, Item, Message, Op, Refusal, RefusalCode, RequestHead};

use super::connection::{Connection, DEPTH, Pause, Request, Stage};
use super::{OVERLAPPING_REQUESTS, StreamServer};
use crate::{LinkId, Rejected, Shard, TransferEnd};

/// A connection takes in no third request while so much is in flight.
const READ_AHEAD_BYTES: u64 = 32 << 20;

impl StreamServer {
    /// False if there was nothing to act on.
    pub(super) fn advance_input(&mut self, link: LinkId) -> Result<bool, Refusal> {
        let connection = &mut self.connections[link.0];
        if connection.inbound.has_bytes_left() {
            if connection.has_input_ended
                && (connection.is_answered() || connection.inbound.payload.is_some())
            {
                self.handle_hang_up(link);
            }
            return Ok(false);
        }
        if let Some(payload) = connection.inbound.payload.take() {
            connection.start_reading();
            self.shard.handle_transfer_end(payload.in_flight, TransferEnd::Complete);
            self.note_actions(Some(link));
            return Ok(true);
        }
        let mut items = std::mem::take(&mut self.items);
        let acted = self.act_on_frame(link, &mut items);
        self.items = items;
        let connection = &mut self.connections[link.0];
        match acted {
            // The requests before a bad frame are answered first.
            Err(_) if !connection.is_answered() => connection.pause = Some(Pause::Behind),
            Ok(Some(pause)) => connection.pause = Some(pause),
            _ => return acted.map(|_| true),
        }
        Ok(false)
    }

    /// Gives the reason if the frame must wait.
    fn act_on_frame(
        &mut self,
        link: LinkId,
        items: &mut Vec<Item>,
    ) -> Result<Option<Pause>, Refusal> {
        let (connection, now) = (&mut self.connections[link.0], self.shard.now());
        let wanted = Header::bytes_wanted(&connection.inbound.frame)?;
        if connection.inbound.frame.len() < wanted {
            connection.inbound.frame.resize(wanted, 0);
            return Ok(None);
        }
        let (session, is_answered) = (connection.session, connection.is_answered());
        match (Message::decode(&connection.inbound.frame, items)?, &mut connection.direct) {
            (Message::Request(head, _), _) => return self.take_request(link, head, items),
            (Message::Receipt { .. }, None) => {}
            (Message::SgList(_), Some(direct)) if !direct.sg_list.has_room() => {
                return Ok(Some(Pause::Behind));
            }
            (Message::SgList(sg_list), Some(direct)) => direct.sg_list.offer(sg_list),
            (Message::Register(slot, identity), _) => {
                self.shard.handle_register(session, slot, &identity);
            }
            (Message::ModelName(slot, name), _) => {
                self.shard.handle_model_name(session, slot, &name)
            }
            _ if !is_answered => return Ok(Some(Pause::Behind)),
            (Message::Region(registration), Some(direct)) => direct.bind(registration),
            (Message::StatsQuery { id }, _) if self.shard.knows_epoch(session) => {
                let reply = self.shard.stats_reply(session, id).ok_or(RefusalCode::Superseded)?;
                connection.start_writing(&reply, now);
            }
            // A stats query has no epoch, so this is how its host learns of a new table.
            (
                query @ (Message::TableQuery { id }
                | Message::RoutesQuery { id }
                | Message::StatsQuery { id }),
                _,
            ) => {
                let is_whole = matches!(query, Message::TableQuery { .. });
                let reply = self.shard.routes_reply(session, id, is_whole);
                let reply = reply.ok_or(FrameError::Invalid("the node has no route table"))?;
                connection.start_writing(&reply, now);
            }
            (Message::Goodbye, _) => {
                self.shard.handle_goodbye(session);
                connection.is_closing = true;
            }
            _ => return Err(FrameError::Invalid("a host does not send this message now").into()),
        }
        connection.start_reading();
        Ok(None)
    }

    fn take_request(
        &mut self,
        link: LinkId,
        head: RequestHead,
        items: &[Item],
    ) -> Result<Option<Pause>, Refusal> {
        let connection = &mut self.connections[link.0];
        // Nobody waits for a reorder, so it is not timed as a lookup.
        let stamp = self.stamp.filter(|_| !head.reorders());
        let (op, arrived) = *connection.paused_request.get_or_insert((head.op, stamp));
        if !self.may_take(&self.connections[link.0], &head, items) {
            return Ok(Some(Pause::Behind));
        }
        let connection = &mut self.connections[link.0];
        let (session, moves_bytes) = (connection.session, matches!(op, Op::Put | Op::Get));
        if let Some(direct) = connection.direct.as_ref().filter(|_| moves_bytes) {
            direct.check_sg_list(items)?;
        }
        let until = match connection.pause {
            Some(Pause::HeldBack(until)) if until < self.shard.now() => {
                return Err(RefusalCode::TimedOut.into());
            }
            Some(Pause::HeldBack(until)) => until,
            _ => self.shard.deadline_after(head.budget_ms),
        };
        let in_flight = match self.shard.handle_request(session, head, items) {
            Ok(in_flight) => in_flight,
            Err(Rejected::Throttled(wait_ms)) => {
                if !matches!(connection.pause, Some(Pause::HeldBack(_))) {
                    self.shard.count_throttled(session);
                }
                self.throttle(link, wait_ms);
                return Ok(Some(Pause::HeldBack(until)));
            }
            Err(Rejected::Backpressure) => {
                if !self.held_back.contains(&link) {
                    self.held_back.push(link);
                }
                return Ok(Some(Pause::HeldBack(until)));
            }
            Err(Rejected::OverLimit(error)) => return Err(error.into()),
            Err(Rejected::Detached) => return Err(RefusalCode::Superseded.into()),
        };
        let direct = connection.direct.as_mut().filter(|_| moves_bytes);
        let sg_list = direct.map(|direct| direct.sg_list.take()).unwrap_or_default();
        let bytes = bytes_moved(op, items);
        self.overlapping += usize::from(!connection.requests.is_empty());
        connection.requests.push_back(Request {
            in_flight,
            op,
            bytes,
            arrived,
            sg_list,
            stage: Stage::Waiting,
        });
        (connection.pause, connection.paused_request) = (None, None);
        self.note_actions(Some(link));
        let connection = &mut self.connections[link.0];
        if connection.inbound.payload.is_none() {
            connection.start_reading();
        }
        Ok(None)
    }

    /// Requests overlap only where the host cannot tell: reads with reads, and where the node
    /// copies, puts with puts of other blocks.
    fn may_take(&self, connection: &Connection, head: &RequestHead, items: &[Item]) -> bool {
        if connection.is_answered() {
            return true;
        }
        let (requests, is_read) = (&connection.requests, |op| matches!(op, Op::Get | Op::Lookup));
        let goes_with = |request: &Request| match head.op {
            Op::Put => request.op == Op::Put && connection.direct.is_some(),
            op => is_read(op) && is_read(request.op),
        };
        let in_flight: u64 = requests.iter().map(|request| request.bytes).sum();
        let has_room = (requests.len() < DEPTH && self.overlapping < OVERLAPPING_REQUESTS)
            && in_flight + bytes_moved(head.op, items) <= self.most_pinned
            && (in_flight < READ_AHEAD_BYTES || requests.len() < 2);
        (!self.is_draining && has_room && requests.iter().all(goes_with))
            && !(head.op == Op::Put && self.shard.is_writing_any(connection.session, head, items))
    }

    fn throttle(&mut self, link: LinkId, wait_ms: u64) {
        if self.throttled.iter().all(|other| other.0.2 != link.0) {
            self.throttlings += 1;
            // Never for long, since the limit may be raised meanwhile.
            let at = self.shard.now() + wait_ms.min(Shard::TICK_MS);
            self.throttled.push(Reverse((at, self.throttlings, link.0)));
        }
    }
}

fn bytes_moved(op: Op, items: &[Item]) -> u64 {
    let moved = items.iter().filter(|_| matches!(op, Op::Put | Op::Get));
    moved.map(|item| u64::from(item.length)).sum()
}
