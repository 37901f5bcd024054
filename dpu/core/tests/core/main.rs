mod memory;
mod model;
mod operations;
mod promises;
mod rig;
mod stream;
