//! Devices and data directories that are left out, copied, restored and moved.

use std::fs;

use crate::support::node::Node;
use crate::support::{assert_contains, assert_loads, assert_stores, chain, hits, ids};
use crate::support::{golden, model_of, stored_in, wait_until};

const FLASH: &str = "--flash f --flash-size 16MiB --admin 0";

#[track_caller]
fn assert_has_dropped(node: &Node, cause: &str) {
    node.process.logged("are dropped, because");
    wait_until("it is in the audit log", || node.losses().iter().any(|line| line.contains(cause)));
    assert_contains(
        &node.page("/metrics").1,
        &format!("kvdock_emptied_total{{cause=\"{cause}\"}} 1"),
    );
}

fn flash_of(node: &Node) -> String {
    format!("--flash={} --admin 0", node.path("f").display())
}

#[test]
fn a_device_that_was_away_loses_only_what_was_invalidated() {
    let both = "--flash a --flash b --flash-size 32MiB";
    let mut node = Node::start(both);
    let blocks = chain(&node.cache(), 1, 200, 100_000);
    assert_stores(&node.cache(), &blocks);
    node.stop();
    node.restart("--flash a --flash gone");
    node.process.logged("starting without flash device \"gone\"");
    let on_a = hits(&node.cache(), &blocks);
    assert!((40..160).contains(&on_a), "{on_a}");
    assert_eq!(node.cache().invalidate(&ids(&blocks)[180..]).error(), None);
    node.restart("");
    assert_eq!(node.cache().invalidate(&ids(&blocks)[160..180]).error(), None);
    for _ in 0..2 {
        node.restart(both);
        assert_loads(&node.cache(), &blocks[..160].to_vec());
        assert_eq!((hits(&node.cache(), &blocks), node.losses()), (160, Vec::new()));
    }
}

#[test]
fn a_backup_of_a_device_is_caught_up() {
    let mut node = Node::start(FLASH);
    let blocks = stored_in(&node.client(), "model", 10);
    node.stop();
    let backup = fs::read(node.path("f")).unwrap();
    node.restart(FLASH);
    node.cache().invalidate(&ids(&blocks)[4..]);
    node.stop();
    fs::write(node.path("f"), backup).unwrap();
    node.restart(FLASH);
    assert_eq!(hits(&node.cache(), &blocks), 4);
}

#[test]
fn a_backup_of_a_data_directory_revives_no_purged_model() {
    for restored in [&["fleet"][..], &["fleet", "tiers", "invalidations", "state"]] {
        let mut node = Node::start(FLASH);
        node.ask("tenant add other -o other");
        let blocks = stored_in(&node.client(), "model", 10);
        node.stop();
        let backup: Vec<_> =
            restored.iter().map(|name| fs::read(node.path(name)).unwrap()).collect();
        node.restart(FLASH);
        node.ask("tenant purge default --model model");
        node.stop();
        restored
            .iter()
            .zip(backup)
            .for_each(|(name, old)| fs::write(node.path(name), old).unwrap());
        node.restart(FLASH);
        assert_eq!(hits(&node.cache(), &blocks), 0);
        assert_has_dropped(&node, "forked");
    }
}

#[test]
fn a_device_that_shows_a_data_directory_to_be_old_discredits_the_others() {
    let (both, files) =
        ("--flash a --flash b --flash-size 16MiB", ["tiers", "invalidations", "state"]);
    let mut node = Node::start(both);
    let blocks = chain(&node.cache(), 1, 100, 100_000);
    assert_stores(&node.cache(), &blocks);
    node.stop();
    let backup = files.map(|name| (node.path(name), fs::read(node.path(name)).unwrap()));
    node.restart("--flash a");
    node.cache().invalidate(&ids(&blocks));
    node.stop();
    backup.iter().for_each(|(path, old)| fs::write(path, old).unwrap());
    node.restart(both);
    assert_eq!(hits(&node.cache(), &blocks), 0);
}

#[test]
fn purges_move_with_the_flash_even_if_the_first_start_fails() {
    let mut node = Node::start(FLASH);
    let before = stored_in(&node.client(), "before", 10);
    node.ask("tenant purge default");
    let [purged, kept] = ["purged", "kept"].map(|model| stored_in(&node.client(), model, 10));
    node.ask("tenant purge default --model purged");
    node.stop();
    let mut heir = Node::start("");
    heir.stop();
    fs::remove_dir_all(heir.dir.path()).unwrap();
    fs::create_dir_all(heir.path("models")).unwrap();
    heir.assert_refuses(&flash_of(&node), "models");
    fs::remove_dir(heir.path("models")).unwrap();
    heir.restart(&flash_of(&node));
    let held = [("before", before), ("purged", purged), ("kept", kept)]
        .map(|(model, blocks)| hits(&model_of(&heir.client(), model), &blocks));
    assert_eq!(held, [0, 0, 10]);
}

#[test]
fn a_device_that_another_node_has_used_is_not_trusted() {
    let [mut first, mut second] = [(); 2].map(|()| Node::start(FLASH));
    let blocks = stored_in(&first.client(), "model", 10);
    second.cache().invalidate(&ids(&blocks));
    [&mut first, &mut second].into_iter().for_each(Node::stop);
    second.restart(&flash_of(&first));
    assert_eq!(hits(&second.cache(), &blocks), 0);
    assert_has_dropped(&second, "foreign");
}

#[test]
fn no_number_of_purges_costs_another_model_its_blocks() {
    let mut node = Node::start(FLASH);
    let (client, blocks) = (node.client(), stored_in(&node.client(), "model", 10));
    for model in (0..200).map(|number| format!("adapter-{number}")) {
        stored_in(&client, &model, 1);
        node.ask(&format!("tenant purge default --model {model}"));
    }
    node.stop();
    node.restart(FLASH);
    let first = model_of(&node.client(), "adapter-0");
    assert_eq!((hits(&node.cache(), &blocks), hits(&first, &blocks)), (10, 0));
}

/// It was left out while `withdrawn` was invalidated, `ann` erased and the model `purged` purged.
#[test]
fn a_data_directory_and_flash_of_format_3_open_whole() {
    let dir = tempfile::tempdir().unwrap();
    for file in fs::read_dir(golden("v3/node")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
    }
    let node = Node::start_in(dir, "--flash=flash");
    let found =
        ["kept --cache-salt bob", "withdrawn", "kept --namespace purged", "kept --cache-salt ann"]
            .map(|name| node.kvdock(&format!("get {name} --output out")).code);
    assert_eq!((found, &*fs::read_to_string(node.path("out")).unwrap()), ([0, 1, 1, 1], "first\n"));
    node.ask("tenant purge default --model purged");
    // A block whose time were lost would count as stored in 1970.
    node.ask("tenant set default --max-age 50y");
    node.ask("lookup kept --cache-salt bob");
}
