//! The whole-block C interface. `include/kvdock.h` is generated from it.
//!
//! It uses only the shim's public interface.

#![allow(unsafe_code, non_camel_case_types)]
// The header is the reference, and it says once what every function needs of its pointers.
#![allow(clippy::missing_safety_doc)]

mod boundary;
mod cache;
mod hints;
mod memory;
mod objects;
mod transfer;
