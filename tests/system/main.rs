//! Real processes and sockets, used the way that operators and engines use them.

mod c_abi;
mod cold;
mod command;
mod drivers;
mod faults;
mod flash;
mod link;
mod shim;
mod simulator;
mod startup;
mod support;
