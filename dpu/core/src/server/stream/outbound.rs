//! Carries out the shard's actions for each request in flight, and sends the replies in order.

use kvdock_proto::{Header, RefusalCode};

use super::StreamServer;
use super::connection::{Payload, Request, Stage};
use super::direct::Copying;
use crate::{Action, Cursor, InFlightId, LinkId, Memory, TransferEnd};

impl StreamServer {
    /// Moves each request on to the stage that the shard asks for. Every connection but the one that
    /// is `at_hand` is woken for that.
    pub(super) fn note_actions(&mut self, at_hand: Option<LinkId>) {
        while let Some((link, action)) = self.shard.poll_action() {
            let in_flight = match action {
                Action::Close(cause) => {
                    self.interrupt(link, cause.into());
                    continue;
                }
                Action::Wait(_) => continue,
                Action::Receive(id)
                | Action::Send(id)
                | Action::Recheck(id)
                | Action::Reply(id) => id,
            };
            let (connection, now) = (&mut self.connections[link.0], self.shard.now());
            let was_copying = connection.is_copying();
            // A request's id can be another's once its reply has been made.
            let mut requests = connection.requests.iter_mut().rev();
            let Some(request) = requests.find(|request| request.in_flight == in_flight) else {
                continue;
            };
            request.stage = match (action, &mut connection.direct) {
                (Action::Recheck(_), _) => Stage::ToRecheck,
                (Action::Reply(_), _) => Stage::ToReply,
                (_, Some(direct)) => {
                    direct.last_progress = if was_copying { direct.last_progress } else { now };
                    Stage::Copying(Copying::default())
                }
                (Action::Send(_), None) => Stage::ToSend,
                (_, None) => {
                    let inbound = &mut connection.inbound;
                    (inbound.payload, inbound.last_progress) =
                        (payload_of(&inbound.frame, in_flight), now);
                    Stage::Receiving
                }
            };
            if at_hand != Some(link) {
                self.woken.push_back(link);
            }
        }
    }

    /// Ends the reply that has gone out, or starts the next. False if there is neither.
    pub(super) fn advance_output(&mut self, link: LinkId, arena: &impl Memory) -> bool {
        let (connection, now) = (&mut self.connections[link.0], self.shard.now());
        if connection.is_writing() {
            let is_done = !connection.outbound.has_bytes_left();
            if is_done {
                self.end_output(link);
            }
            return is_done;
        }
        let Some(Request { in_flight, stage, .. }) = connection.requests.front_mut() else {
            return false;
        };
        let in_flight = *in_flight;
        match stage {
            Stage::ToRecheck => {
                self.shard.handle_recheck(in_flight, arena);
                self.note_actions(Some(link));
            }
            Stage::ToReply => {
                *stage = Stage::Replying;
                connection.start_writing(&self.shard.reply(in_flight), now);
                self.shard.handle_replied(in_flight);
            }
            Stage::ToSend => {
                *stage = Stage::Sending;
                connection.start_writing(&self.shard.reply(in_flight), now);
                connection.outbound.payload = payload_of(&connection.outbound.frame, in_flight);
            }
            _ => return false,
        }
        true
    }

    fn end_output(&mut self, link: LinkId) {
        let connection = &mut self.connections[link.0];
        connection.outbound.frame.clear();
        connection.outbound.done = 0;
        if let Some(payload) = connection.outbound.payload.take() {
            self.shard.handle_transfer_end(payload.in_flight, TransferEnd::Complete);
        }
        // The welcome and the answer to a query belong to no request.
        let is_out = |request: &Request| matches!(request.stage, Stage::Sending | Stage::Replying);
        if connection.requests.front().is_some_and(is_out) {
            self.finish_request(link);
        }
        if self.is_draining && self.connections[link.0].is_answered() {
            self.refuse(link, RefusalCode::ShuttingDown.into());
        }
    }
}

/// The payload that a frame announces.
fn payload_of(frame: &[u8], in_flight: InFlightId) -> Option<Payload> {
    let left = Header::decode(frame).ok()?.payload_len() as usize;
    Some(Payload { in_flight, cursor: Cursor::default(), left })
}
