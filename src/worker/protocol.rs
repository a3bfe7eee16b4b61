//! What a device actor and its worker say to each other.
//!
//! The worker's standard input is a Unix socket. A frame is a little-endian `u32` length and a
//! postcard message; files ride on the first byte of their frame. Both ends are the same binary, so
//! the protocol has no version. The worker answers every order but `Unload`, in order, and
//! may send `News` at any time.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use pilotlight_kernels::cpu::KernelSet;
use pilotlight_kernels::gpu::{self, Api, Card, HostCpu};
use pilotlight_kernels::{Batch, Fault, StageSpec};
use serde::{Deserialize, Serialize};

use crate::host::Needs;
use crate::policy::StageId;

/// The hidden command that makes the binary a worker.
pub const COMMAND: &str = "worker";
/// The kernel's limit on the files in one message.
pub const MAX_FILES: usize = 253;
/// If a worker has this variable, Mesa keeps a cache of its own in that folder.
pub const MESA_CACHE: &str = "MESA_SHADER_CACHE_DIR";

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Comes first and last, to a worker that only looks for GPUs.
    Discover(Api),
    /// So does this, to one that only times a card against the CPU.
    Race(Card, HostCpu),
    /// Comes first, with a file whose first 8 bytes count the worker's progress.
    /// Without needs, the worker is not confined.
    Start(Setup, Option<Needs>),
    /// Comes with the stage's exchange file, the model's pages, and then its weight files.
    Load(StageId, StageSpec),
    Unload(StageId),
    Run(StageId, Arc<Batch>),
    /// Run a card's known-answer test.
    Check,
    /// Allocate this many bytes, and free them again.
    TryMemory(u64),
    Ping,
}

#[derive(Serialize, Deserialize)]
pub enum Setup {
    Cpu {
        threads: usize,
        cap: Option<KernelSet>,
    },
    Gpu {
        card: Card,
        /// The folder for what its driver compiles, unless the driver keeps its own.
        cache: Option<PathBuf>,
        /// Whether it may use them, if it has them.
        tensor_cores: bool,
        host: HostCpu,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Cards(Result<Vec<Card>, gpu::Error>),
    /// The card's speed, where the CPU's is 1, or why it could not be timed.
    Raced(Result<f64, String>),
    Ready(Readiness),
    Loaded(StageId, Result<(), Fault>),
    /// With the number of values in the outbox.
    Ran(StageId, Result<usize, Fault>),
    /// The known-answer test has passed.
    Checked,
    Granted(bool),
    /// With a card's free memory.
    Pong(Option<u64>),
    /// In place of any answer. Nothing that the worker says after it counts.
    Failed(Failure),
    News(News),
}

/// Why a worker can no longer use its card.
#[derive(Serialize, Deserialize)]
pub enum Failure {
    Driver(gpu::Error),
    /// The driver's error came in the self-test of the tensor cores, after all else had passed.
    TensorCores(gpu::Error),
    /// With the test that showed it.
    Wrong(String),
    NotFinite,
}

#[derive(Serialize, Deserialize)]
pub enum Readiness {
    Cpu(KernelSet),
    Gpu {
        kernels: String,
        /// What it would run experts on the host with.
        host: KernelSet,
        free: u64,
        /// Why these kernels are not its best.
        caveat: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub enum News {
    /// What the system did not let the worker give up.
    Unconfined(String),
    /// The driver has started, which is the one thing that may take long and show nothing.
    DriverStarted,
    /// The self-test for a load has made the worker change to plainer kernels.
    Demoted { kernels: String, caveat: String },
    /// While the driver compiles, its CPU time is the only sign of progress.
    Compiling(bool),
    /// Of the stage that is being loaded.
    Uploaded { done: u64, total: u64 },
}

/// The layout of the file that a stage's input and output cross in, counted in `f32` values. Each
/// worker has its own, so one that lingers cannot write into its successor's.
pub struct Exchange {
    pub inbox: Range<usize>,
    pub outbox: Range<usize>,
}

impl Exchange {
    pub fn of(spec: &StageSpec) -> Self {
        let input = spec.max_tokens * spec.program.crossing_width(spec.cuts.start);
        let output = spec
            .program
            .output_values(spec.cuts.end, spec.max_tokens, spec.max_outputs);
        Self {
            inbox: 0..input,
            outbox: input..input + output,
        }
    }
}

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).expect("messages are plain data");
    let length = u32::try_from(frame.len() - 4).expect("messages are far below 4 GiB");
    frame[..4].copy_from_slice(&length.to_le_bytes());
    frame
}
