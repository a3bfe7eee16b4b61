//! The daemon on simulated GPUs, which run the shipped PTX. `--nocapture` shows the figures.

mod architectures;
mod counts;
mod doctor;
mod failover;
mod families;
mod host_experts;
mod keep_alive;
mod kinds;
mod loading;
mod machines;
mod pages;
mod placement;
mod reload;
pub mod rig;
mod scores;
mod self_test;
mod sleep;
mod speculation;
mod supervision;
mod unusable;
mod warm_start;
mod with_vulkan;
mod wrong_numbers;
