//! Pilotlight's compute kernels: the [`Program`] that an architecture builds, the [`Backend`] that
//! compiles a part of one into a [`Stage`], and the back ends themselves.
//!
//! This crate knows no model, file or actor. It is a part of Pilotlight, not a library for others:
//! it is separate so that it is optimised in debug builds, and holds nearly all `unsafe`.

mod backend;
pub mod cpu;
pub mod cuda;
mod format;
pub mod gpu;
mod op;
mod pages;
mod program;
pub mod trial;
mod turns;
pub mod vulkan;

pub use backend::{
    Backend, Batch, Fault, MAX_SAVES, Memory, Progress, Recurrence, Run, Save, Stage, StageSpec,
};
pub use format::Format;
pub use op::{
    Activation, Append, Combine, Experts, Factor, Norm, Op, Projection, Recur, Stack, View,
};
pub use pages::{PAGE_TOKENS, PageId, PageLayout, Pages, SnapshotId, StateSizes};
pub use program::{
    Buffer, Cell, CellShape, Cut, Growth, Heads, Program, Rope, RopeId, Slot, Tensor,
    WIDTH_MULTIPLE,
};
