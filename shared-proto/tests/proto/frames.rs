use kvdock_proto::*;

use crate::{golden_frame, reseal, vectors};

fn all_frames() -> Vec<Vec<u8>> {
    vectors()["frames"].as_object().unwrap().keys().map(|name| golden_frame(name)).collect()
}

fn error_of(frame: &[u8]) -> String {
    Message::decode(frame, &mut Vec::new()).unwrap_err().to_string()
}

fn edited(name: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut frame = golden_frame(name);
    edit(&mut frame);
    reseal(&mut frame);
    frame
}

#[test]
fn every_truncation_is_named() {
    for frame in all_frames() {
        for length in 0..frame.len() {
            assert_eq!(error_of(&frame[..length]), "the frame is truncated");
        }
    }
}

#[test]
fn every_flipped_bit_is_refused() {
    for mut frame in all_frames() {
        for bit in 0..frame.len() * 8 {
            frame[bit / 8] ^= 1 << (bit % 8);
            assert!(Message::decode(&frame, &mut Vec::new()).is_err(), "bit {bit}");
            frame[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

#[test]
fn each_kind_of_bad_frame_names_its_cause() {
    let item = golden_frame("request")[52..].to_vec();
    for (frame, cause) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "not a kvdock frame"),
        (edited("goodbye", |f| f[2] = 9), "unknown protocol version 9"),
        (edited("goodbye", |f| f[3] = 99), "unknown message code 99"),
        (edited("goodbye", |f| f.push(0)), "longer than its message"),
        (edited("goodbye", |f| f.resize(20_000, 0)), "length is 19984, and the limit is 17408"),
        (edited("request", |f| f[8] = 6), "not the sum of its items"),
        (edited("request", |f| f[50] = 77), "unknown operation code 77"),
        (edited("request", |f| f.extend(item.repeat(256))), "count is 257, and the limit is 256"),
        (edited("region", |f| f[17] = 1), "region slot is 264"),
        (edited("region", |f| f[23] = 1), "region's length is"),
        (edited("places", |f| f.resize(16 + 14 * 1025, 0)), "entry count is 1025"),
        (edited("places", |f| f.push(0)), "longer than its message"),
        (edited("attach", |f| f[16] = 9), "unknown link code 9"),
        (edited("register", |f| f[16] = 64), "namespace slot is 64"),
        (edited("register", |f| f[26] = b'\n'), "`tenant` contains a control character"),
    ] {
        assert!(error_of(&frame).contains(cause), "{:?} lacks {cause:?}", error_of(&frame));
    }
}

#[test]
fn a_full_request_fits_in_a_frame() {
    let mut scratch = Vec::new();
    let frame = golden_frame("reply");
    let Ok(Message::Reply(head, &[item, _])) = Message::decode(&frame, &mut scratch) else {
        panic!("not the golden reply");
    };
    let (items, mut frame) = (vec![item; MAX_ITEMS.into()], Vec::new());
    Message::Reply(head, &items).encode(&mut frame);
    assert_eq!(Header::bytes_wanted(&frame[..3]), Ok(HEADER_LEN));
    assert_eq!(Header::bytes_wanted(&frame[..HEADER_LEN]), Ok(frame.len()));
    assert_eq!(Message::decode(&frame, &mut scratch), Ok(Message::Reply(head, &items)));
}

#[test]
fn a_mutated_frame_is_refused_or_encodes_back_to_itself() {
    let (frames, mut rng, mut accepted) = (all_frames(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..100_000 {
        let mut frame = rng.choice(&frames).unwrap().clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(3..frame.len());
            frame[at] = *rng.clone().choice(&[0, 1, 0xff, rng.u8(..)]).unwrap();
        }
        if rng.u8(..8) == 0 {
            frame.resize(rng.usize(16..frame.len() + 70), 0);
        }
        reseal(&mut frame);
        if let Ok(message) = Message::decode(&frame, &mut Vec::new()) {
            let mut encoded = Vec::new();
            message.encode(&mut encoded);
            // These two pass over what a later release may add.
            assert!(
                encoded == frame || matches!(message, Message::Hello(_) | Message::Offers(_)),
                "{message:?}"
            );
            accepted += 1;
        }
    }
    assert!((10_000..90_000).contains(&accepted), "{accepted}");
}

#[test]
fn a_peers_text_cannot_forge_a_log_line() {
    let refusal = Refusal { code: RefusalCode::ShuttingDown, detail: "a\nb\x1b[2J".into() };
    assert_eq!(refusal.to_string(), "the node is shutting down (a\u{fffd}b\u{fffd}[2J)");
}

#[test]
fn the_frames_of_the_other_links_are_those_of_the_reference() {
    let end = |link, details: &[u8]| Endpoint { link, details: details.into() };
    let sg_list =
        [(8, 1 << 32, 5), (0, 7, 9)].map(|(slot, offset, length)| SgEntry { slot, offset, length });
    let mut scratch = Vec::new();
    assert!(SgList::new(&sg_list, &mut scratch).iter().eq(sg_list));
    for (name, message) in [
        ("link_query", Message::LinkQuery),
        ("offers", Message::Offers(vec![end(Link::Shm, b"@kvdock"), end(Link::Doca, b"")])),
        ("attach", Message::Attach(end(Link::Rdma, b"end"))),
        ("region", Message::Region(Registration { slot: 8, length: 1 << 33, key: b"key".into() })),
        ("places", Message::SgList(SgList::new(&sg_list, &mut scratch))),
    ] {
        let mut frame = Vec::new();
        message.encode(&mut frame);
        assert_eq!(frame, golden_frame(name));
        assert_eq!(Message::decode(&frame, &mut Vec::new()), Ok(message));
    }
    let from_a_later_node = edited("offers", |f| f[16] = 9);
    let known = Message::Offers(vec![end(Link::Doca, b"")]);
    assert_eq!(Message::decode(&from_a_later_node, &mut Vec::new()), Ok(known));
}
