//! Links the DOCA SDK, or its test double, and generates the bindings.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "doca")]
    if let Err(error) = doca::build() {
        println!("cargo::error=the feature `doca` cannot be built; {}", doca::REMEDY);
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

#[cfg(feature = "doca")]
mod doca {
    use std::error::Error;
    use std::path::PathBuf;

    pub const REMEDY: &str = if cfg!(feature = "double") {
        "its test double needs a C compiler and libclang"
    } else {
        "install libclang and the DOCA SDK 3.0 or later (doca-common, doca-comch and doca-dma), and add the \
         SDK's pkgconfig directory to PKG_CONFIG_PATH"
    };

    const LATE_CALLS: [&str; 3] = [
        "doca_comch_server_event_connection_status_changed_register",
        "doca_pe_set_event_mode",
        "doca_task_submit_ex",
    ];

    pub fn build() -> Result<(), Box<dyn Error>> {
        // Static inline functions have no symbol and get no binding. The driver calls what they do.
        let bindings = link()?
            .allowlist_function("doca_(buf|comch|ctx|dev|devinfo|dma|error|mmap|pe|task)_.*")
            .allowlist_type("doca_(access_flag|devinfo_rep_filter|task_submit_flag)")
            .allowlist_var("DOCA_DEVINFO_(REP_)?PCI_ADDR_SIZE")
            .generate_comments(false)
            .prepend_enum_name(false)
            .generate()?;
        if let Some(name) = LATE_CALLS.iter().find(|name| !bindings.to_string().contains(*name)) {
            return Err(format!("this DOCA is too old, and lacks {name}").into());
        }
        Ok(bindings.write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("bindings.rs"))?)
    }

    #[cfg(not(feature = "double"))]
    fn link() -> Result<bindgen::Builder, Box<dyn Error>> {
        let mut builder = bindgen::builder().clang_arg("-DDOCA_ALLOW_EXPERIMENTAL_API");
        for package in ["doca-comch", "doca-dma", "doca-common"] {
            let includes = pkg_config::probe_library(package)?.include_paths;
            builder = builder.clang_args(includes.iter().map(|at| format!("-I{}", at.display())));
        }
        let names = ["buf", "buf_inventory", "comch", "ctx", "dev", "dma", "error", "mmap", "pe"];
        let header = names.map(|name| format!("#include <doca_{name}.h>\n")).concat();
        Ok(builder.header_contents("kvdock.h", &header))
    }

    #[cfg(feature = "double")]
    fn link() -> Result<bindgen::Builder, Box<dyn Error>> {
        println!("cargo::rerun-if-changed=double");
        let names = ["comch", "device", "dma", "engine", "memory", "rules", "sockets"];
        cc::Build::new()
            .files(names.map(|name| format!("double/{name}.c")))
            .std("gnu11")
            .flag("-fno-strict-aliasing")
            .define("_GNU_SOURCE", None)
            .try_compile("kvdock-doca-double")?;
        Ok(bindgen::builder().header("double/api.h"))
    }
}
