//! Real processes and sockets, used the way that operators and engines use them.

mod c_abi;
mod command;
mod faults;
mod link;
mod shim;
mod simulator;
mod startup;
mod support;
