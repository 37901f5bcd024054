//! The C interface: its header, and a C program that plays an engine through it.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::node::{Node, Ran};

fn ffi() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../host/ffi")
}

#[test]
fn the_header_is_what_the_source_generates() {
    let config = cbindgen::Config::from_file(ffi().join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(ffi().join("src/lib.rs"));
    let was_stale = builder.generate().unwrap().write_to_file(ffi().join("include/kvdock.h"));
    assert!(!was_stale, "kvdock.h was out of date, and has been rewritten; review and commit it");
}

#[test]
fn a_c_engine_exports_and_imports() {
    let node = Node::start("--memory 300MiB");
    let (program, exe) = (node.path("engine"), std::env::current_exe().unwrap());
    let libraries = exe.parent().unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-o"]).arg(&program);
    compile.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("engine.c"));
    compile.arg("-I").arg(ffi().join("include")).arg("-L").arg(libraries).arg("-lkvdock_c");
    let compiled = Ran::of(&mut compile);
    assert_eq!(compiled.code, 0, "{}", compiled.stderr);

    let mut engine = Command::new(program);
    engine.arg(&node.address).arg(node.path("token")).arg(node.process.id().to_string());
    let ran = Ran::of(engine.env("LD_LIBRARY_PATH", libraries));
    assert_eq!((ran.code, ran.stdout.as_str()), (0, "done\n"), "{}", ran.stderr);
    // The pin is left, and the retention was released.
    assert!(node.stat("retained_blocks") > 0);
}
