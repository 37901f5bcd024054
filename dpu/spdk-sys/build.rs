//! Finds SPDK with pkg-config, links it, and generates its bindings.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(has_load_config, has_no_huge, has_opts_size)");
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "spdk")]
    if let Err(error) = spdk::build() {
        let remedy = "install SPDK 23.01 or later, and add its lib/pkgconfig to PKG_CONFIG_PATH";
        println!("cargo::error=the feature `spdk` cannot be built; {remedy}");
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

#[cfg(feature = "spdk")]
mod spdk {
    use std::collections::BTreeSet;
    use std::error::Error;
    use std::path::PathBuf;

    const PACKAGES: [&str; 4] =
        ["spdk_event_bdev", "spdk_bdev_modules", "spdk_env_dpdk", "spdk_syslibs"];
    /// The feature `rdma` puts archives of these names on the search path, which lack calls of SPDK's.
    const RDMA_LIBRARIES: [&str; 3] = ["ibverbs", "mlx5", "rdmacm"];
    const HEADERS: [&str; 7] = ["bdev", "env", "init", "log", "rpc", "thread", "version"];

    pub fn build() -> Result<(), Box<dyn Error>> {
        println!("cargo::rerun-if-env-changed=PKG_CONFIG_PATH");
        let mut config = pkg_config::Config::new();
        config.statik(true).cargo_metadata(false).env_metadata(false);
        let found: Vec<_> =
            PACKAGES.iter().map(|name| config.probe(name)).collect::<Result<_, _>>()?;
        let directories: BTreeSet<&PathBuf> =
            found.iter().flat_map(|one| &one.link_paths).collect();
        for directory in &directories {
            println!("cargo::rustc-link-search=native={}", directory.display());
        }
        let libraries: BTreeSet<&String> = found.iter().flat_map(|one| &one.libs).collect();
        let is_archive = |name: &&String| {
            directories.iter().any(|directory| directory.join(format!("lib{name}.a")).exists())
        };
        let (archives, shared): (Vec<_>, Vec<_>) = libraries.into_iter().partition(is_archive);
        // Modules register themselves in constructors that nothing refers to.
        for name in archives {
            println!("cargo::rustc-link-lib=static:+whole-archive,-bundle={name}");
        }
        for name in shared {
            match RDMA_LIBRARIES.contains(&&**name) {
                true => println!("cargo::rustc-link-lib=dylib:+verbatim=lib{name}.so"),
                false => println!("cargo::rustc-link-lib={name}"),
            }
        }

        let includes = found.iter().flat_map(|one| &one.include_paths);
        let header = HEADERS.map(|name| format!("#include <spdk/{name}.h>\n")).concat();
        let bindings = bindgen::builder()
            .header_contents("kvdock.h", &header)
            .clang_args(includes.map(|path| format!("-I{}", path.display())))
            .allowlist_function("spdk_(env_(opts_)?init|mem_(un)?register|[sg]et_thread)")
            .allowlist_function("spdk_(thread_|subsystem_|rpc_set_state|put_io_channel).*")
            .allowlist_function(
                "spdk_bdev_(open_ext|close|desc_get_bdev|free_io|readv|writev|flush)",
            )
            .allowlist_function(
                "spdk_bdev_(get_(io_channel|block_size|num_blocks)|io_type_supported)",
            )
            .allowlist_function(
                "spdk_bdev_(first|next|get_module_name|has_write_cache|nvme_io_passthru)",
            )
            // Bindgen lays NVMe's packed unions out wrongly, and only a pointer is needed.
            .blocklist_type("spdk_nvm[ef]_.*")
            .raw_line("pub enum spdk_nvme_cmd {}")
            .allowlist_var("SPDK_(RPC_RUNTIME|VERSION_MAJOR|VERSION_MINOR)")
            .derive_default(true)
            .generate_comments(false)
            .prepend_enum_name(false)
            .generate()?;
        let has = |name: &str| bindings.to_string().replace(' ', "").contains(name);
        for (name, sign) in [
            ("has_load_config", "spdk_subsystem_load_config"),
            ("has_no_huge", "pubno_huge:"),
            ("has_opts_size", "pubopts_size:"),
        ] {
            if has(sign) {
                println!("cargo::rustc-cfg={name}");
            }
        }
        Ok(bindings.write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("bindings.rs"))?)
    }
}
