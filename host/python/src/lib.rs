//! `kvdock._native`: the shim, as far as Python needs it. The `kvdock` package wraps it.
//!
//! It also carries the three commands, which is its only use of the node's code.

mod client;
mod memory;
mod process;
mod shared;
mod transfer;
mod values;

use std::ffi::OsString;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::client::{Client, Namespace};
    #[pymodule_export]
    use super::shared::{Registration, SharedBuffer};
    #[pymodule_export]
    use super::transfer::{Queue, Transfer};
    #[pymodule_export]
    use super::values::{BlockId, Error, Report};
    #[pymodule_export]
    use super::{run_command, run_node, run_simulator};
}

#[pyfunction]
fn run_command(py: Python<'_>, command_line: Vec<OsString>) -> u8 {
    py.detach(|| kvdock_cli::run(command_line))
}

#[pyfunction]
fn run_node(py: Python<'_>, command_line: Vec<OsString>) -> u8 {
    py.detach(|| kvdock_dpu::run(command_line))
}

#[pyfunction]
fn run_simulator(py: Python<'_>, command_line: Vec<OsString>) -> u8 {
    py.detach(|| kvdock_sim::run(command_line))
}
