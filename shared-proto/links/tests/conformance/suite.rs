use std::time::{Duration, Instant};

use kvdock_links::Direction::{FromHost, ToHost};

use crate::rig::{ARENA, Rig, bytes, random};

pub fn frames_arrive_in_order_both_ways(mut rig: Rig) {
    let mut pair = rig.link();
    for (seed, (length, sip)) in (1..).zip([(1, 1), (17_424, 16), (700_000, 5000), (4081, 9000)]) {
        let sent = random(seed, length);
        for way in [FromHost, ToHost] {
            assert!(rig.carry(&mut pair, way, bytes(&sent), sip) == bytes(&sent));
        }
    }
    rig.stop(pair);
}

pub fn copies_of_every_size_land_where_they_should(mut rig: Rig) {
    let (mut pair, region) = (rig.link(), random(1, 10 << 20));
    pair.share(&region, |_| {}).unwrap();
    let (mut arena, mut host) = (bytes(&rig.arena).to_vec(), bytes(&region).to_vec());
    for (at, length, offset) in [(0, 1, 0), (513, 4097, 7), (1 << 20, (9 << 20) + 1, 4095)] {
        rig.copy(&mut pair, rig.task(FromHost, at, length, offset)).unwrap();
        arena[at..][..length].copy_from_slice(&host[offset..][..length]);
        rig.copy(&mut pair, rig.task(ToHost, at + 3, length, offset + 1)).unwrap();
        host[offset + 1..][..length].copy_from_slice(&arena[at + 3..][..length]);
    }
    // More than any queue holds, up to the region's last byte.
    for piece in 0..3000 {
        let offset = host.len() - 50 * (piece + 1);
        rig.start(&mut pair, rig.task(ToHost, piece * 64, 50, offset)).unwrap();
        host[offset..][..50].copy_from_slice(&arena[piece * 64..][..50]);
    }
    rig.settle(&mut pair).unwrap();
    assert!(bytes(&rig.arena) == arena && bytes(&region) == host);
    rig.stop(pair);
}

pub fn a_slot_can_be_bound_again(mut rig: Rig) {
    let mut pair = rig.link();
    for seed in 1..4 {
        let region = random(seed, 5000);
        pair.share(&region, |_| {}).unwrap();
        rig.copy(&mut pair, rig.task(FromHost, 0, 5000, 0)).unwrap();
        assert!(bytes(&rig.arena)[..5000] == *bytes(&region));
    }
    rig.stop(pair);
}

pub fn a_place_outside_its_region_fails_only_its_link(rig: Rig) {
    assert_harms_only_itself(rig, |registration| registration.length = 1 << 20);
}

pub fn a_bad_key_fails_only_its_link(rig: Rig) {
    assert_harms_only_itself(rig, |registration| {
        registration.key.iter_mut().for_each(|byte| *byte ^= 0x55);
        registration.length = 1 << 20;
    });
}

fn assert_harms_only_itself(mut rig: Rig, lie: fn(&mut kvdock_proto::Registration)) {
    let (mut honest, mut liar, region) = (rig.link(), rig.link(), random(1, 65_536));
    honest.share(&region, |_| {}).unwrap();
    let outside = rig.task(ToHost, 0, 4096, 200_000);
    assert!(liar.share(&region, lie).and_then(|()| rig.copy(&mut liar, outside)).is_err());
    rig.stop(liar);
    rig.copy(&mut honest, rig.task(FromHost, 0, 65_536, 0)).unwrap();
    assert!(bytes(&rig.arena)[..65_536] == *bytes(&region));
    assert_eq!(rig.carry(&mut honest, FromHost, b"still here", 100), b"still here");
    rig.stop(honest);
}

pub fn nothing_lands_past_a_fence(mut rig: Rig) {
    let (mut pair, region) = (rig.link(), random(1, 1 << 20));
    pair.share(&region, |_| {}).unwrap();
    rig.start(&mut pair, rig.task(ToHost, 0, 1 << 19, 0)).unwrap();
    pair.submit();
    let fence = pair.host.take().unwrap().revoke();
    let is_quiet = || fence.as_ref().is_none_or(|is_quiet| is_quiet());
    // A node may go on for as long as the fence says so.
    let mut kept = is_quiet().then(|| bytes(&region).to_vec());
    let _ = rig.copy(&mut pair, rig.task(ToHost, 1 << 20, 1 << 20, 0));
    rig.stop(pair);
    let stopped = Instant::now();
    while !is_quiet() {
        assert!(stopped.elapsed() < Duration::from_secs(30), "the fence does not lift");
    }
    assert!(kept.get_or_insert_with(|| bytes(&region).to_vec()) == bytes(&region));
}

pub fn nothing_touches_the_arena_past_a_stop(mut rig: Rig) {
    let (mut pair, mut other, region) = (rig.link(), rig.link(), random(1, 4 << 20));
    pair.share(&region, |_| {}).unwrap();
    other.share(&region, |_| {}).unwrap();
    rig.start(&mut pair, rig.task(FromHost, 0, 4 << 20, 0)).unwrap();
    pair.submit();
    rig.stop(pair);
    bytes(&rig.arena).fill(0);
    // Time for a straggler to land.
    rig.copy(&mut other, rig.task(FromHost, ARENA - (4 << 20), 4 << 20, 0)).unwrap();
    assert!(bytes(&rig.arena)[..4 << 20].iter().all(|&byte| byte == 0));
    rig.stop(other);
}
