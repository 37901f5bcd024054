//! Rights, limits and purges, changed while the shard serves.

use kvdock_core::{Denial, Rejected, Rights, TenantConfig, TransferEnd};
use kvdock_proto::{CacheIdentity, Op, RefusalCode, Status};

use crate::disks::{Disks, small, with_flash};
use crate::rig::{Host, PAGE, Rig, TENANTS, block, config, credential};

fn change(rig: &mut Rig, edit: impl FnOnce(&mut TenantConfig)) {
    let mut tenant = rig.shard.tenants()[0].clone();
    edit(&mut tenant);
    rig.shard.set_tenant(tenant);
}

fn identity(model: &str) -> CacheIdentity {
    CacheIdentity::opaque(TENANTS[0], model)
}

fn connect_for(rig: &mut Rig, model: &str) -> Host {
    let host = rig.connect(0);
    rig.shard.handle_register(host.handle, 0, &identity(model));
    host
}

fn offer_put(rig: &mut Rig, host: &mut Host, name: u64) -> Result<(), Rejected> {
    rig.shard.handle_request(host.handle, host.head(Op::Put), &[block(name).item]).map(drop)
}

#[test]
fn each_operation_needs_its_right_and_a_denial_is_told_once() {
    for bits in 0..7 {
        let [read, write, invalidate] = [1, 2, 4].map(|bit| bits & bit != 0);
        let (mut rig, mut old) = Rig::with_host(config(16));
        rig.fill(&mut old, 0..1);
        change(&mut rig, |t| t.credentials[0].rights = Rights { read, write, invalidate });
        assert_eq!(rig.closed(&old), Some(RefusalCode::CredentialRetired));
        let mut host = rig.connect(0);
        let reads = [Op::Lookup, Op::Get, Op::Recheck].map(|op| (op, read, 0));
        let writes = [Op::Put, Op::Reserve].map(|op| (op, write, 1));
        for (op, may, name) in [&reads[..], &writes, &[(Op::Invalidate, invalidate, 0)]].concat() {
            for _ in 0..2 {
                let status = rig.status(&mut host, op, &block(name));
                assert_eq!(status != Status::Denied, may, "{op:?} with rights {bits}");
            }
            let denial = (!may).then_some(Denial { tenant: 0, credential: credential(0), op });
            assert_eq!([rig.shard.poll_denial(), rig.shard.poll_denial()], [denial, None]);
        }
        assert_eq!(rig.stat(0, "blocks"), u64::from(write) + u64::from(!invalidate));
        rig.assert_at_rest(0);
    }
}

#[test]
fn a_credential_with_a_list_of_models_can_use_no_other() {
    let mut rig = Rig::new(config(16));
    change(&mut rig, |t| t.credentials[0].models = Some(vec![identity("listed").weights]));
    for (model, status) in [("listed", Status::Ok), ("other", Status::Denied)] {
        let mut host = connect_for(&mut rig, model);
        assert_eq!(rig.status(&mut host, Op::Put, &block(1)), status);
    }
}

#[test]
fn a_tenant_is_held_to_its_rate_and_no_other_is() {
    for seed in 0..8 {
        let rate = fastrand::Rng::with_seed(seed).u64(200_000..2_000_000);
        let (mut rig, mut host) = Rig::with_host(config(16));
        let (mut other, mut served) = (rig.connect(1), 0);
        change(&mut rig, |tenant| tenant.bytes_per_s = Some(rate));
        while rig.clock < 1000 {
            match rig.shard.handle_request(host.handle, host.head(Op::Lookup), &[block(0).item]) {
                Err(Rejected::Throttled(ms @ 1..)) => rig.clock += ms,
                taken => {
                    let started = (taken.unwrap(), rig.next_action().unwrap()).1;
                    rig.finish(crate::rig::Started { action: started, blocks: Vec::new() });
                    served += 1;
                    assert!(served < 1000, "nothing holds it back");
                }
            }
            rig.shard.handle_time(rig.clock);
            assert_eq!(rig.status(&mut other, Op::Lookup, &block(0)), Status::Absent);
        }
        // A request of one item counts as 16.5 KiB, and the burst is 20 ms.
        let due = rate * 102 / 100 / 16_896;
        assert!((due - 1..=due + 1).contains(&served), "{served} requests at {rate} bytes/s");
    }
}

#[test]
fn a_new_rate_forgives_the_debt_of_the_old() {
    let (mut rig, mut host) = Rig::with_host(config(16));
    change(&mut rig, |tenant| tenant.bytes_per_s = Some(1));
    rig.fill(&mut host, 0..1);
    assert!(matches!(offer_put(&mut rig, &mut host, 1), Err(Rejected::Throttled(_))));
    change(&mut rig, |tenant| tenant.bytes_per_s = Some(2));
    rig.fill(&mut host, 1..2);
}

#[test]
fn bytes_in_flight_count_until_their_transfer_ends_however_it_does() {
    let (mut rig, mut host) = Rig::with_host(config(16));
    let mut lost = rig.connect(0);
    change(&mut rig, |tenant| tenant.bytes_in_flight = Some(2 * u64::from(PAGE)));
    let quarantined = rig.begin(&mut lost, Op::Put, &[block(1)]);
    let moving = rig.begin(&mut host, Op::Put, &[block(2)]);
    rig.shard.handle_link_down(lost.handle, None);
    let mut third = rig.connect(0);
    assert_eq!(offer_put(&mut rig, &mut third, 3), Err(Rejected::Throttled(1)));
    assert_eq!(rig.status(&mut third, Op::Lookup, &block(3)), Status::Absent);
    rig.end(quarantined, TransferEnd::Failed);
    rig.fill(&mut third, 3..4);
    rig.finish(moving);
    // One request can always run alone.
    let large = rig.begin(&mut host, Op::Put, &[block(4), block(5), block(6)]);
    rig.finish(large);
    rig.assert_at_rest(0);
}

#[test]
fn a_tenant_at_its_connection_limit_can_only_resume() {
    let (mut rig, host) = Rig::with_host(config(16));
    change(&mut rig, |tenant| tenant.connections = Some(1));
    assert_eq!(rig.try_connect(0, None).unwrap_err().code, RefusalCode::OverLimit);
    assert_eq!(rig.stat(0, "closed.over_limit"), 1);
    rig.connect(1);
    let resumed = rig.resume(&host);
    rig.shard.handle_link_down(resumed.handle, None);
    rig.connect(0);
}

#[test]
fn sessions_that_wait_for_a_resume_count_against_the_limit() {
    let mut rig = Rig::new(config(16));
    change(&mut rig, |tenant| tenant.connections = Some(1));
    for name in 0..2 {
        let mut host = rig.connect(0);
        rig.fill(&mut host, name..name + 1);
        rig.shard.handle_link_down(host.handle, None);
    }
    assert_eq!(rig.try_connect(0, None).unwrap_err().code, RefusalCode::OverLimit);
    rig.connect(1);
}

#[test]
fn a_lower_cap_evicts_at_once_and_spares_a_block_that_is_being_read() {
    let (mut rig, mut host) = Rig::with_host(config(16));
    rig.fill(&mut host, 0..8);
    rig.pin(&mut host, &block(0));
    change(&mut rig, |tenant| tenant.cap = 3 * u64::from(PAGE));
    assert_eq!(rig.stat(0, "blocks"), 3);
    rig.fill(&mut host, 8..12);
    assert_eq!((rig.stat(0, "blocks"), rig.load(&mut host, &block(0))), (3, Ok(block(0).bytes)));
    change(&mut rig, |tenant| tenant.cap = u64::MAX);
    rig.fill(&mut host, 12..20);
    assert_eq!(rig.stat(0, "blocks"), 11);
}

#[test]
fn a_new_guarantee_holds_against_a_flood_until_it_is_lowered() {
    let (mut rig, mut host) = Rig::with_host(config(16));
    let mut flooder = rig.connect(1);
    rig.fill(&mut host, 0..12);
    for pages in [10, 4, 0] {
        // An active tenant would keep half, as its fair share.
        rig.pass(601_000);
        change(&mut rig, |tenant| tenant.guaranteed = pages * u64::from(PAGE));
        rig.fill(&mut flooder, 100 * pages..100 * pages + 100);
        assert_eq!(rig.stat(0, "blocks"), pages);
    }
}

#[test]
fn a_purge_takes_its_model_or_its_tenant_and_no_more() {
    for is_all in [false, true] {
        let mut rig = Rig::new(config(16));
        let mut hosts =
            [connect_for(&mut rig, "one"), connect_for(&mut rig, "two"), rig.connect(1)];
        hosts.iter_mut().for_each(|host| rig.fill(host, 0..2));
        let unfinished = rig.begin(&mut hosts[0], Op::Put, &[block(2)]);
        change(&mut rig, |tenant| match is_all {
            true => tenant.salt = 5,
            false => tenant.model_salts = [(identity("one").weights, 5)].into(),
        });
        assert_eq!(hosts.map(|host| rig.closed(&host)), [None; 3]);
        rig.finish(unfinished);
        assert!(rig.load(&mut hosts[0], &block(2)).is_err());
        rig.work();
        assert_eq!(rig.stat(0, "used_bytes"), if is_all { 0 } else { 2 * u64::from(PAGE) });
        let hits = hosts.map(|mut host| rig.load(&mut host, &block(0)).is_ok());
        assert_eq!(hits, [false, !is_all, true]);
        rig.assert_at_rest(0);
    }
}

#[test]
fn a_purged_block_never_comes_back_from_flash() {
    for seed in 0..24 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut disks = Disks::new(with_flash(16, &[300]));
        disks.fill(0..60);
        disks.pass(1300);
        disks.fill(60..rng.u64(61..80));
        // After a start, DRAM knows nothing of the identities on flash.
        if rng.bool() {
            disks.stop_and_start();
        }
        let tenant = &mut disks.config.tenants[0];
        match seed % 2 {
            0 => tenant.salt = rng.u64(1..),
            _ => tenant.model_salts = [(identity("model").weights, rng.u64(1..))].into(),
        }
        if seed % 3 == 0 {
            disks.restart();
        } else {
            disks.rig.shard.set_tenant(tenant.clone());
            disks.host = disks.rig.connect(0);
            assert_eq!(disks.present(0..1), [], "seed {seed}");
            assert_eq!(disks.rig.shard.recovered().0, 0, "seed {seed}: the room is not given back");
        }
        assert_eq!(disks.present(0..80), [], "seed {seed}");
        if rng.bool() {
            disks.cut_power();
        }
        disks.fill(0..5);
        disks.stop_and_start();
        assert_eq!(disks.present(0..80), [0, 1, 2, 3, 4], "seed {seed}");
        assert!(disks.loads(&small(0)));
    }
}

#[test]
fn a_tenant_that_is_added_later_uses_every_tier() {
    let mut config = with_flash(16, &[300]);
    let late = config.tenants.remove(1);
    let mut disks = Disks::new(config);
    assert_eq!(disks.rig.try_connect(1, None).unwrap_err().code, RefusalCode::BadToken);
    disks.rig.shard.set_tenant(late.clone());
    disks.host = disks.rig.connect(1);
    disks.fill(0..60);
    disks.config.tenants.push(late);
    disks.stop_and_start();
    assert_eq!(disks.present(0..60), []);
    disks.host = disks.rig.connect(1);
    assert!((0..60).all(|name| disks.loads(&small(name))));
}
