//! Bindings to the installed DOCA SDK, or with the feature `double` to a test double of the calls
//! that kvdock makes. `double/rules.c` lists the faults that the double can inject.

#![cfg(feature = "doca")]
#![allow(unsafe_code)]

pub use bindings::*;

#[allow(warnings, clippy::all, clippy::pedantic, clippy::restriction)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}
