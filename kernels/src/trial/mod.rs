//! Trials: small programs with seeded weights, which show whether a back end computes what another
//! does. They go through [`Backend`] like any model, and take under 300 KB of its memory, or
//! 500 KB with heads of more than 256, or 1 MB with recurrence.

mod experts;
mod race;
mod recurrence;
mod rows;
mod samples;
mod seeded;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use half::f16;
use memmap2::MmapMut;

pub use race::seconds_for_answer;

use crate::{
    Backend, Batch, Fault, Format, Memory, Op, PAGE_TOKENS, PageId, Pages, Program, Projection,
    Run, Stage, StageSpec,
};

/// Kernels that are tried together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Products(Format),
    /// Routing, and the way of a format's products to an expert's matrix.
    Experts(Format),
    /// More experts than a warp has lanes, with gains, GELU and a sum that is added.
    ManyExperts,
    /// The way to the host and back.
    HostExperts,
    /// For heads that are stored in this size.
    Attention(usize),
    /// The same with a sliding window.
    Window(usize),
    /// Biases, norms and gains of heads, and ropes by halves.
    HeadSteps,
    Combine,
    /// For heads of this size.
    Recurrence(usize),
    /// Dropping tokens, and a product that is wide enough to be sliced.
    Logits,
    /// With a scale or a cap.
    CappedLogits,
}

/// Few tokens and many are computed by different kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batches {
    Small,
    Large,
}

impl Family {
    /// Those that every card is tried with, whatever it is to run.
    pub const BASE: [Self; 3] = [
        Self::Products(Format::Q8_0),
        Self::Attention(64),
        Self::Logits,
    ];

    /// Those that a stage needs, with repeats.
    pub fn of(spec: &StageSpec) -> Vec<Self> {
        let mut families = Vec::new();
        for op in spec.ops() {
            let matrices = op.product_input().into_iter().flat_map(|it| it.matrices);
            families.extend(matrices.map(|matrix| Self::Products(matrix.format)));
            families.extend(Self::beside_products(op, &spec.program));
        }
        for layer in spec.experts() {
            let formats = layer.op.stacks().map(|stack| stack.first.format);
            match layer.on_host {
                true => families.push(Self::HostExperts),
                false => families.extend(
                    formats
                        .map(Self::Products)
                        .into_iter()
                        .chain(formats.map(Self::Experts))
                        .chain([Self::ManyExperts]),
                ),
            }
        }
        families
    }

    fn beside_products(op: &Op, program: &Program) -> Option<Self> {
        let treated = |it: &Projection| {
            let halves = it.rope.is_some_and(|rope| program.ropes[rope.0].halves);
            halves || it.bias.or(it.gain).is_some() || it.epsilon.is_some()
        };
        match op {
            Op::Append(append) => append.projections().any(treated).then_some(Self::HeadSteps),
            Op::Attend { slot, .. } => Some(match program.slots[slot.0] {
                heads if heads.slides() => Self::Window(heads.padded_size()),
                heads => Self::Attention(heads.padded_size()),
            }),
            Op::Recur(op) => Some(Self::Recurrence(program.cells[op.cell.0].size)),
            Op::Combine(_) => Some(Self::Combine),
            _ => op.adjusts_logits().then_some(Self::CappedLogits),
        }
    }

    /// Whether a card that has tensor cores uses them for this.
    pub fn suits_tensor_cores(self, batches: Batches) -> bool {
        let floats = matches!(self, Self::Products(format) | Self::Experts(format) if !format.is_quantized());
        batches == Batches::Large
            && !floats
            && !matches!(
                self,
                Self::Combine | Self::HostExperts | Self::Recurrence(_)
            )
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Products(format) => write!(f, "{format:?} products"),
            Self::Experts(format) => write!(f, "{format:?} experts"),
            Self::ManyExperts => write!(f, "routing among many experts"),
            Self::HostExperts => write!(f, "experts on the host"),
            Self::Attention(size) => write!(f, "attention with heads of {size}"),
            Self::Window(size) => write!(f, "sliding attention with heads of {size}"),
            Self::HeadSteps => write!(f, "the norms of heads"),
            Self::Combine => write!(f, "norms and gates between products"),
            Self::Recurrence(size) => write!(f, "recurrence with heads of {size}"),
            Self::Logits => write!(f, "logits"),
            Self::CappedLogits => write!(f, "capped logits"),
        }
    }
}

/// How a back end failed a trial.
#[derive(Debug, thiserror::Error)]
pub enum Miss {
    #[error("was off by {:.1}% in a batch of {tokens}, where rounding explains {:.1}%", error * 100.0, tolerance * 100.0)]
    Wrong {
        tokens: usize,
        error: f32,
        tolerance: f32,
    },
    #[error("gave a value that is not a finite number in a batch of {tokens}")]
    NotFinite { tokens: usize },
    #[error("could not run: {0}")]
    Fault(#[from] Fault),
}

/// A program, and the steps to take through it.
struct Sample {
    spec: StageSpec,
    weights: Arc<Vec<u8>>,
    steps: Vec<Step>,
    /// The largest error, as a share of the root mean square of a step's right values.
    tolerance: f32,
}

struct Step {
    batch: Batch,
    input: Vec<f32>,
}

/// A sample on the back end under trial, with the answers that it must give.
pub struct Trial {
    sample: Sample,
    stage: Box<dyn Stage>,
    answers: Vec<Vec<f32>>,
}

impl Trial {
    pub fn new(
        family: Family,
        batches: Batches,
        backend: &dyn Backend,
        reference: &dyn Backend,
    ) -> Result<Self, Fault> {
        Self::of(samples::of(family, batches), backend, reference)
    }

    /// The least work that has products and attention, for many tokens and for one. It is meant to
    /// be kept, and run again and again.
    pub fn probe(backend: &dyn Backend, reference: &dyn Backend) -> Result<Self, Fault> {
        Self::of(samples::probe(), backend, reference)
    }

    fn of(sample: Sample, backend: &dyn Backend, reference: &dyn Backend) -> Result<Self, Fault> {
        let (stage, mut known) = (sample.compile(backend)?, sample.compile(reference)?);
        let answers = sample
            .steps
            .iter()
            .map(|step| sample.run(&mut *known, step));
        let answers = answers.collect::<Result<_, _>>()?;
        Ok(Self {
            sample,
            stage,
            answers,
        })
    }

    /// A pass gives the share of the tolerance that the worst value took.
    pub fn run(&mut self) -> Result<f32, Miss> {
        let (tolerance, mut worst) = (self.sample.tolerance, 0.0_f32);
        for (step, answer) in self.sample.steps.iter().zip(&self.answers) {
            let tokens = step.batch.tokens();
            let error = match self.sample.run(&mut *self.stage, step) {
                Ok(values) => largest_error(&values, answer),
                Err(Fault::NotFinite) => return Err(Miss::NotFinite { tokens }),
                Err(fault) => return Err(fault.into()),
            };
            if error > tolerance {
                return Err(Miss::Wrong {
                    tokens,
                    error,
                    tolerance,
                });
            }
            worst = worst.max(error);
        }
        Ok(worst / tolerance)
    }

    /// The stage that is tried.
    pub fn spec(&self) -> &StageSpec {
        &self.sample.spec
    }
}

impl Sample {
    /// Its pages start full of seeded state, so that a step has a past wherever it starts.
    fn compile(&self, backend: &dyn Backend) -> Result<Box<dyn Stage>, Fault> {
        let layout = self.spec.program.page_layout();
        let snapshots = recurrence::SNAPSHOTS * layout.sizes().snapshot;
        let bytes = self.spec.max_pages * layout.page_bytes() + snapshots;
        let mut pool =
            MmapMut::map_anon(bytes.max(size_of::<f16>())).map_err(|_| Fault::OutOfMemory)?;
        let mut random = fastrand::Rng::with_seed(1);
        bytemuck::cast_slice_mut(&mut pool).fill_with(|| f16::from_f32(random.f32() * 4.0 - 2.0));
        let memory = Memory {
            files: vec![Arc::clone(&self.weights) as _],
            pages: Pages::new(pool.into(), layout),
        };
        backend.compile(self.spec.clone(), memory)
    }

    fn run(&self, stage: &mut dyn Stage, Step { batch, input }: &Step) -> Result<Vec<f32>, Fault> {
        let StageSpec { program, cuts, .. } = &self.spec;
        let mut output =
            vec![0.0; program.output_values(cuts.end, batch.tokens(), batch.outputs())];
        stage.run(batch, input, &mut output).map(|()| output)
    }
}

/// One sequence's tokens at these positions, in the first pages of the pool.
fn run_at(positions: Range<usize>, version: u64) -> Run {
    let pages = positions.end.div_ceil(PAGE_TOKENS);
    Run {
        tokens: vec![0; positions.len()],
        start: positions.start,
        pages: (0..pages as u32).map(PageId).collect(),
        versions: vec![version; pages],
        copy_from: None,
        outputs: 0,
        recurrence: None,
    }
}

/// As a share of the root mean square of `right`. A stage gives only finite values.
fn largest_error(values: &[f32], right: &[f32]) -> f32 {
    let squares: f32 = right.iter().map(|value| value * value).sum();
    let errors = values.iter().zip(right).map(|(a, b)| (a - b).abs());
    errors.fold(0.0, f32::max) / (squares / right.len() as f32).sqrt()
}
