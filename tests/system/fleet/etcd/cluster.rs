//! A fleet on an etcd of three members.

use rustix::process::Signal;

use crate::support::etcd::Etcd;
use crate::support::fleet::{epoch, under_load, wait_for_states};
use crate::support::node::Node;
use crate::support::{
    assert_loads, assert_stores, hits, model_of, scattered, stored_in, wait_until,
};

fn leader(members: &[Etcd], among: &[usize]) -> usize {
    let mut found = None;
    wait_until("there is a leader", || {
        found = among.iter().copied().find(|&at| members[at].is_leader());
        found.is_some()
    });
    found.unwrap()
}

/// A change that meets an election fails, and is safe to repeat.
fn change(node: &Node, command: &str) {
    wait_until(command, || node.kvdock(command).code == 0);
}

#[test]
#[ignore = "needs etcd"]
fn the_loss_of_any_member_or_of_the_quorum_costs_no_hit_and_no_purge() {
    let mut members = Etcd::start_cluster();
    // Each node starts with a member of its own.
    let start = |name: &str, first: usize, members: &[Etcd]| {
        let urls = [0, 1, 2].map(|n| &*members[(first + n) % 3].address).join(",");
        Node::start(&format!("--etcd {urls} --name {name} --join --admin 0"))
    };
    let nodes = [("a", 0), ("b", 1), ("c", 2)].map(|(name, first)| start(name, first, &members));
    let (all, cache) = ("a:serving b:serving c:serving", nodes[0].cache());
    wait_for_states(&nodes[0], all);
    let (blocks, purged) = (scattered(&cache, 0, 90), stored_in(&nodes[0].client(), "old", 30));
    assert_stores(&cache, &blocks);
    let are_up = |value| nodes.iter().all(|node| node.metric("etcd_up") == Some(value));

    let (dead, before) = (leader(&members, &[0, 1, 2]), epoch(&nodes[0]));
    let others: Vec<_> = (0..3).filter(|&at| at != dead).collect();
    under_load(&cache, || {
        members[dead].process.kill();
        nodes[dead].process.logged("in touch with etcd again");
        change(&nodes[dead], "tenant purge default --model old");
    });
    assert_eq!(epoch(&nodes[0]), before, "a node was marked down");
    let mut late = start("d", dead, &members);
    change(&late, "cluster drain d --wait");
    change(&late, "cluster remove d");
    late.stop();

    // A frozen leader closes no connection, and with it the quorum is gone.
    let frozen = leader(&members, &others);
    under_load(&cache, || {
        members[frozen].process.signal(Signal::STOP);
        wait_until("every node knows", || are_up(0));
    });
    assert_loads(&cache, &blocks);
    assert_eq!(nodes[0].kvdock("cluster drain c").code, 2);

    members[dead].restart();
    wait_until("two members are enough", || are_up(1));
    change(&nodes[1], "tenant set default --connections 900");
    members[frozen].process.signal(Signal::CONT);
    for node in &nodes {
        wait_for_states(node, all);
        wait_until("it has the change", || {
            node.ask("tenant list")["tenants"][0]["connections"] == 900
        });
    }
    wait_until("every block is a hit", || hits(&cache, &blocks) == 90);
    assert_eq!(hits(&model_of(&nodes[2].client(), "old"), &purged), 0);
}
