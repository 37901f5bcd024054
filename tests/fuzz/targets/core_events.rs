//! Any order of events that a driver could give a shard.

#![no_main]

use arbitrary::Arbitrary;
use kvdock_core::{Action, Cursor, LinkId, LinkMode, Shard, TransferEnd};
use kvdock_fuzz::{Request, TENANTS, assert_nothing_leaks, config, token};
use kvdock_proto::{CacheIdentity, Hello, Limits, Resume, Routes, VERSION};

#[derive(Arbitrary, Debug)]
enum Event {
    LinkUp { tenant: bool, is_streamed: bool, resume: Option<u8> },
    LinkDown(u8),
    Goodbye(u8),
    Register { link: u8, slot: bool, tenant: bool, name: bool },
    Request(u8, Request),
    TransferEnd(u8, bool),
    Time(u64),
    Epoch(u8),
    Retire(bool),
}

libfuzzer_sys::fuzz_target!(|events: Vec<Event>| {
    let mut shard = Shard::new(config());
    let arena = vec![0; config().driver_bytes() as usize];
    // Handles are kept after their links have gone, as a driver's may be.
    let (mut handles, mut transfers) = (Vec::new(), Vec::new());
    for event in events {
        let handle = |link: u8| handles.get(usize::from(link)).copied();
        match event {
            Event::LinkUp { tenant, is_streamed, resume } => {
                let hello = Hello {
                    min_version: VERSION,
                    max_version: VERSION,
                    shard: 0,
                    credential: token(tenant.into()).id(),
                    nonce: [0; 32],
                    limits: Limits { window: 4, ..Limits::WIDEST },
                    resume: resume
                        .map(|session| Resume { incarnation: 1, session: session.into() }),
                };
                let mode = if is_streamed { LinkMode::Streamed } else { LinkMode::NodeInitiated };
                let opened = shard.handle_link_up(LinkId(handles.len()), mode, &hello);
                handles.extend(opened.map(|(handle, _)| handle));
            }
            Event::LinkDown(link) => {
                handle(link).into_iter().for_each(|h| shard.handle_link_down(h, None))
            }
            Event::Goodbye(link) => handle(link).into_iter().for_each(|h| shard.handle_goodbye(h)),
            Event::Register { link, slot, tenant, name } => {
                let identity =
                    CacheIdentity::opaque(TENANTS[usize::from(tenant)], &name.to_string());
                handle(link)
                    .into_iter()
                    .for_each(|h| shard.handle_register(h, slot.into(), &identity));
            }
            Event::Request(link, request) => {
                let _ =
                    handle(link).map(|h| shard.handle_request(h, request.head(), &request.items()));
            }
            Event::TransferEnd(which, is_complete) if usize::from(which) < transfers.len() => {
                let (in_flight, _, _) = transfers.swap_remove(which.into());
                let end = if is_complete { TransferEnd::Complete } else { TransferEnd::Failed };
                shard.handle_transfer_end(in_flight, end);
            }
            Event::TransferEnd(..) => {}
            Event::Time(reading) => shard.handle_time(reading),
            Event::Epoch(epoch) => {
                let routes = Routes { epoch: epoch.into(), ..Routes::default() };
                shard.adopt(routes.into(), Some(Default::default()));
            }
            Event::Retire(tenant) => shard.retire_credential(token(tenant.into()).id()),
        }
        while let Some((_, action)) = shard.poll_action() {
            match action {
                Action::Receive(in_flight) | Action::Send(in_flight) => {
                    let (mut cursor, is_write) =
                        (Cursor::default(), matches!(action, Action::Receive(_)));
                    let ranges =
                        std::iter::from_fn(|| shard.next_range(in_flight, &mut cursor, u32::MAX));
                    let ranges: Vec<_> = ranges
                        .filter_map(|s| Some(s.arena?..s.arena? + u64::from(s.length)))
                        .collect();
                    // Bytes that one transfer writes belong to no other.
                    for (_, others, _) in
                        transfers.iter().filter(|(_, _, writes)| is_write || *writes)
                    {
                        let others: &Vec<std::ops::Range<u64>> = others;
                        assert!(
                            !ranges
                                .iter()
                                .any(|a| others.iter().any(|b| a.start < b.end && b.start < a.end))
                        );
                    }
                    transfers.push((in_flight, ranges, is_write));
                }
                Action::Recheck(in_flight) => shard.handle_recheck(in_flight, &arena),
                Action::Reply(in_flight) => shard.handle_replied(in_flight),
                Action::Wait(_) | Action::Close(_) => {}
            }
        }
    }
    for (in_flight, ..) in transfers {
        shard.handle_transfer_end(in_flight, TransferEnd::Failed);
    }
    assert_nothing_leaks(&mut shard);
});
