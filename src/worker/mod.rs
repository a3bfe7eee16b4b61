//! The worker: a disposable process that maps weights and runs kernels for one device.

mod compiled;
mod device;
pub mod protocol;
mod race;
mod self_test;
mod serve;

pub use serve::run;
