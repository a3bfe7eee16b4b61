//! The GPU back end: all that does not depend on how a card is reached. [`crate::cuda`] and
//! [`crate::vulkan`] each give it a driver, and kernels that take the same arguments on the same grids.
//!
//! [`discover`] and [`Gpu::open`] load a driver, so only a worker may call them. [`footprint`] and
//! [`unsupported`] are plain arithmetic, and the same for every card.

mod arguments;
mod attention;
mod card;
mod combine;
pub(crate) mod driver;
mod encoder;
mod error;
mod experts;
mod frames;
mod graphs;
mod host_experts;
pub(crate) mod kernel;
mod outbox;
mod products;
mod racks;
mod recur;
mod recur_seats;
mod scratch;
mod slots;
mod stage;
mod staging;
mod tables;
mod weights;

use std::cell::RefCell;
use std::rc::{Rc, Weak};

pub(crate) use card::uuid_text;
pub use card::{Api, Card, Kind, Reach, discover};
use driver::{Allocation, Context, Report};
pub use error::Error;
use kernel::Multiplier;
pub(crate) use products::TILE_TOKENS;
pub use scratch::{Footprint, footprint};
use stage::GpuStage;
pub(crate) use weights::Unit;

use crate::cpu::{Cpu, KernelSet};
use crate::{Backend, Fault, Memory, Op, Program, Stage, StageSpec, cuda, vulkan};

/// What the back end is doing, for whoever watches over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// The driver compiles a kernel from now until the next report, which takes CPU time and shows no
    /// other sign of life.
    Compiling,
    /// This many bytes of a stage's weights are on their way.
    Uploaded {
        done: u64,
        total: u64,
    },
    Worked,
}

pub struct Gpu {
    gpu: Rc<OpenCard>,
    /// For the stages that it compiles.
    multiplier: Multiplier,
    host: HostCpu,
    /// While any stage has experts on the host.
    cpu: RefCell<Weak<Cpu>>,
}

/// How the experts that stay on the host are to be run.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct HostCpu {
    pub threads: usize,
    pub cap: Option<KernelSet>,
}

/// What all stages on one card share.
struct OpenCard {
    card: Card,
    context: Rc<Context>,
    report: Report,
}

impl Gpu {
    pub fn open(api: Api, uuid: &str, report: Box<dyn Fn(Activity)>) -> Result<Self, Error> {
        let report = Report::from(report);
        let (card, context, multiplier) = match api {
            Api::Cuda => cuda::open(uuid, Rc::clone(&report)),
            Api::Vulkan => vulkan::open(uuid, Rc::clone(&report)),
        }?;
        let gpu = Rc::new(OpenCard {
            card,
            context,
            report,
        });
        Ok(Self {
            gpu,
            multiplier,
            host: HostCpu {
                threads: 1,
                cap: None,
            },
            cpu: RefCell::default(),
        })
    }

    /// Without this, experts on the host get one thread.
    pub fn with_host(self, host: HostCpu) -> Self {
        Self { host, ..self }
    }

    pub fn host_kernels(&self) -> KernelSet {
        Cpu::best_kernels(self.host.cap)
    }

    /// Starts the host's threads, unless another stage has.
    fn cpu(&self) -> Result<Rc<Cpu>, Fault> {
        if let Some(cpu) = self.cpu.borrow().upgrade() {
            return Ok(cpu);
        }
        let (HostCpu { threads, cap }, gpu) = (self.host, Rc::clone(&self.gpu));
        let cpu = Cpu::new(
            cap,
            threads,
            Box::new(move || (gpu.report)(Activity::Worked)),
        );
        let cpu = Rc::new(cpu.map_err(|error| {
            Fault::Invalid(format!(
                "{threads} threads, which could not be started ({error})"
            ))
        })?);
        self.cpu.replace(Rc::downgrade(&cpu));
        Ok(cpu)
    }

    pub fn uses_tensor_cores(&self) -> bool {
        self.multiplier.is_mma()
    }

    /// Gives up tensor cores, or Vulkan's integer dot products, and says whether it had either.
    /// Stages that exist are not changed.
    pub fn multiply_plainly(&mut self) -> bool {
        let plain = self.multiplier.plain();
        std::mem::replace(&mut self.multiplier, plain) != plain
    }

    pub fn card(&self) -> &Card {
        &self.gpu.card
    }

    /// What the card runs and what it multiplies with, such as `sm_70-dp4a` or `vulkan-dot`.
    pub fn kernels(&self) -> String {
        let multiplier = self.multiplier.name();
        match self.gpu.card.reach {
            Reach::Cuda { capability } => {
                format!("sm_{}{}-{multiplier}", capability.0, capability.1)
            }
            Reach::Vulkan(_) => format!("vulkan-{multiplier}"),
        }
    }

    /// The kernels that the driver has compiled, for [`Self::restore_compiled`] in a later process.
    /// There are none if nothing has been added since the last call, or if the driver keeps its own.
    pub fn take_compiled(&self) -> Option<Vec<u8>> {
        self.gpu.context.take_compiled()
    }

    /// The driver ignores what another card or version of it gave.
    ///
    /// # Safety
    /// `compiled` must be what [`Self::take_compiled`] once gave, undamaged: drivers trust it.
    pub unsafe fn restore_compiled(&self, compiled: &[u8]) {
        // SAFETY: the caller vouches for it.
        unsafe { self.gpu.context.restore_compiled(compiled) }
    }

    /// Whether the card would grant this much more. It is given back at once.
    pub fn grants(&self, bytes: u64) -> Result<bool, Error> {
        let (context, bytes) = (&self.gpu.context, bytes as usize);
        context.bind()?;
        let most = context.piece_bytes();
        let pieces = (0..bytes).step_by(most);
        let pieces = pieces.map(|done| Allocation::new(context, most.min(bytes - done)));
        match pieces.collect::<Result<Vec<_>, _>>() {
            Err(error) if error.is_out_of_memory() => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Waits for the card first, so that an answer is a sign of life too.
    pub fn free_memory(&self) -> Result<u64, Error> {
        self.gpu.context.bind()?;
        self.gpu.context.wait()?;
        self.gpu.context.free_memory()
    }
}

impl Backend for Gpu {
    fn compile(&self, spec: StageSpec, memory: Memory) -> Result<Box<dyn Stage>, Fault> {
        memory.check(&spec)?;
        if let Some(what) = unsupported(&spec.program) {
            return Err(Fault::Invalid(format!("a model where {what}")));
        }
        let on_host = spec.experts().any(|layer| layer.on_host);
        let cpu = on_host.then(|| self.cpu()).transpose()?;
        match GpuStage::new(Rc::clone(&self.gpu), self.multiplier, cpu, spec, memory) {
            Ok(stage) => Ok(Box::new(stage)),
            Err(error) if error.is_out_of_memory() => Err(Fault::OutOfMemory),
            Err(error) => Err(Fault::Device(error)),
        }
    }
}

/// Why the kernels cannot run a program, if they cannot.
pub fn unsupported(program: &Program) -> Option<String> {
    /// Keeps a grid's height within 65,535 bands, and a buffer's indices within 32 bits.
    const MAX_WIDTH: usize = 1 << 19;

    let mut sizes = program.slots.iter().map(|heads| heads.size);
    if let Some(size) = sizes.find(|size| *size > attention::MAX_HEAD || size % 2 != 0) {
        return Some(format!(
            "attention heads have {size} values, and the GPU kernels take an even number up to {}",
            attention::MAX_HEAD
        ));
    }
    let mut widths = program.buffers.iter().chain([&program.vocabulary]);
    if let Some(width) = widths.find(|width| **width > MAX_WIDTH) {
        return Some(format!(
            "a matrix has {width} rows, and the GPU kernels take up to {MAX_WIDTH}"
        ));
    }
    if let Some(why) =
        recur::unsupported(program).or_else(|| experts::unsupported(program, MAX_WIDTH))
    {
        return Some(why);
    }
    let late_lookup = program
        .ops
        .iter()
        .skip_while(|op| matches!(op, Op::Embed { .. }))
        .any(|op| matches!(op, Op::Embed { .. }));
    late_lookup
        .then(|| "tokens are looked up after the start, which the GPU kernels cannot do".into())
}
