//! The CPU back end.

mod kernel_set;

pub use kernel_set::KernelSet;
