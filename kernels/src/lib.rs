//! Pilotlight's compute kernels.

pub mod cpu;
mod format;

pub use format::Format;
