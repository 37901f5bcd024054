//! Real processes and sockets, used the way that operators and engines use them.

mod command;
mod faults;
mod link;
mod shim;
mod startup;
mod support;
