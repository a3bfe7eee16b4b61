//! Pilotlight's compute kernels.

mod format;

pub use format::Format;
