//! Real processes and sockets, used the way that operators and engines use them.

mod c_abi;
mod cold;
mod command;
#[cfg(feature = "doca-double")]
mod doca;
mod doctor;
mod drivers;
mod faults;
mod flash;
mod fleet;
mod history;
mod link;
#[cfg(feature = "spdk")]
mod nvme;
mod observe;
mod privacy;
#[cfg(feature = "rdma")]
mod rdma;
mod router;
mod shim;
mod shm;
mod simulator;
mod startup;
mod support;
mod tcp;
mod tenants;
mod tls;
