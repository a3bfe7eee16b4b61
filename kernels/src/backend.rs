//! What every back end offers, and what it is given.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Experts, Op, PAGE_TOKENS, PageId, Pages, Program, SnapshotId, Tensor, gpu};

/// The most snapshots that a batch may ask to have saved.
pub const MAX_SAVES: usize = 4;

pub trait Backend {
    /// Prepares a part of a program, and allocates all that running it will need.
    fn compile(&self, spec: StageSpec, memory: Memory) -> Result<Box<dyn Stage>, Fault>;
}

pub trait Stage {
    /// Carries a batch through this part of the program, and writes its attention state to its
    /// pages.
    ///
    /// `input` holds the buffers that cross the first cut, one after another, each with a row for
    /// every token. `output` takes those that cross the last cut in the same way, or at the end of
    /// the program a row of logits for every output.
    fn run(&mut self, batch: &Batch, input: &[f32], output: &mut [f32]) -> Result<(), Fault>;
}

/// Called whenever a piece of work has finished, from the thread that called the back end.
pub type Progress = Box<dyn Fn()>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageSpec {
    pub program: Arc<Program>,
    /// The stage runs from cut `start` to cut `end`.
    pub cuts: Range<usize>,
    /// The largest batch.
    pub max_tokens: usize,
    /// The most rows of logits in a batch, and the most runs.
    pub max_outputs: usize,
    /// The most distinct pages in a batch. A GPU keeps this many in its own memory; the CPU, which
    /// computes in the pool itself, has no such limit.
    pub max_pages: usize,
    /// For a program with sliding or recurrent state: the most runs in a batch. A GPU keeps a window
    /// or a recurrent state for each. The CPU has no such limit.
    pub seats: usize,
    /// A GPU leaves the experts of the program's first so many layers in the host's memory, and runs
    /// them with the CPU's kernels.
    pub host_experts: usize,
}

/// The experts of one of a stage's layers.
pub(crate) struct ExpertLayer<'a> {
    /// Among the stage's operations.
    pub index: usize,
    pub op: &'a Experts,
    pub on_host: bool,
}

pub(crate) type WeightFile = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// The memory that a stage computes from and in.
pub struct Memory {
    /// The weight files, by [`Tensor::file`].
    pub files: Vec<WeightFile>,
    pub pages: Pages,
}

/// The tokens of one step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub runs: Vec<Run>,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub tokens: Vec<u32>,
    /// The position of the first of them.
    pub start: usize,
    /// The pages of the whole sequence, these tokens included.
    pub pages: Vec<PageId>,
    /// A number for each of `pages`, which changes when the page is given out anew and when a step
    /// that was to write it is abandoned. While it stands, a GPU trusts its own copy of the page.
    pub versions: Vec<u64>,
    /// A part-filled page to copy into the one that holds position `start`, before anything else.
    pub copy_from: Option<PageId>,
    /// How many of the last tokens need logits.
    pub outputs: usize,
    /// For a program with recurrent layers.
    pub recurrence: Option<Recurrence>,
}

/// Where a run's recurrent state comes from, and where it goes.
///
/// The CPU reads `from` and writes `to`. A GPU keeps the state in its own memory, in `seat`, from one
/// step to the next: it reads `from` only if the run is not `seated`, and writes only the `saves`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recurrence {
    /// Nothing at the start of a sequence, where the state is zero.
    pub from: Option<SnapshotId>,
    pub to: SnapshotId,
    pub seat: usize,
    /// This stage's last step in that seat ended where this run starts.
    pub seated: bool,
    /// In order. One at the end of the run goes to `to`, and no other does.
    pub saves: Vec<Save>,
}

/// A snapshot that every back end writes to the pool.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Save {
    /// The tokens of the sequence that it has seen, which take in at least one of the run's.
    pub length: usize,
    pub to: SnapshotId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Fault {
    #[error("it computed a value that is not a finite number")]
    NotFinite,
    /// The caller broke a contract.
    #[error("it was given {0}")]
    Invalid(String),
    /// The back end is still sound, and may take a smaller stage.
    #[error("it ran out of memory")]
    OutOfMemory,
    /// Only a new process can use the device again.
    #[error("{0}")]
    Device(gpu::Error),
}

impl StageSpec {
    pub(crate) fn ops(&self) -> &[Op] {
        self.program.ops_between(&self.cuts)
    }

    pub(crate) fn experts(&self) -> impl Iterator<Item = ExpertLayer<'_>> {
        let cuts = &self.program.cuts[self.cuts.start..=self.cuts.end];
        cuts.windows(2).flat_map(move |ends| {
            let indices = ends[0].ops..ends[1].ops;
            let found = indices.filter_map(move |index| match &self.program.ops[index] {
                Op::Experts(op) => Some((index - cuts[0].ops, op)),
                _ => None,
            });
            // Layers that share state have no cut between them.
            (found.zip(ends[0].layers..)).map(|((index, op), layer)| ExpertLayer {
                index,
                op,
                on_host: layer < self.host_experts,
            })
        })
    }

    pub(crate) fn check_lengths(
        &self,
        batch: &Batch,
        input: &[f32],
        output: &[f32],
    ) -> Result<(), Fault> {
        let Self { program, cuts, .. } = self;
        if input.len() == batch.tokens() * program.crossing_width(cuts.start)
            && output.len() == program.output_values(cuts.end, batch.tokens(), batch.outputs())
        {
            return Ok(());
        }
        Err(Fault::Invalid(
            "an input or output of the wrong length".into(),
        ))
    }
}

impl Run {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }
}

impl Batch {
    pub fn tokens(&self) -> usize {
        self.runs.iter().map(|run| run.tokens.len()).sum()
    }

    pub fn outputs(&self) -> usize {
        self.runs.iter().map(|run| run.outputs).sum()
    }

    /// Checks what kernels rely on: every index is in range, and no two tokens write one place.
    pub(crate) fn check(&self, spec: &StageSpec, pages: &Pages) -> Result<(), Fault> {
        let invalid = |what: &str| Err(Fault::Invalid(what.to_owned()));
        if self.tokens() > spec.max_tokens {
            return invalid("more tokens than it was compiled for");
        }
        if self.outputs().max(self.runs.len()) > spec.max_outputs {
            return invalid("more outputs or runs than it was compiled for");
        }
        let mut written = Vec::new();
        for run in &self.runs {
            let end = run.start + run.tokens.len();
            if run.tokens.is_empty()
                || run.outputs > run.tokens.len()
                || run.pages.len() != end.div_ceil(PAGE_TOKENS)
                || run.versions.len() != run.pages.len()
            {
                return invalid("a run whose lengths disagree");
            }
            if run
                .tokens
                .iter()
                .any(|token| *token as usize >= spec.program.vocabulary)
            {
                return invalid("a token outside the vocabulary");
            }
            if run.recurrence.is_some() == spec.program.cells.is_empty() {
                return invalid("a run whose recurrent state does not suit the model");
            }
            written.extend_from_slice(&run.pages[run.start / PAGE_TOKENS..]);
        }
        written.sort_unstable();
        if written.windows(2).any(|pair| pair[0] == pair[1]) {
            return invalid("one page to write twice");
        }
        let named = self
            .runs
            .iter()
            .flat_map(|run| run.pages.iter().chain(&run.copy_from));
        let page_count = named.map(|page| page.0 as usize + 1).max().unwrap_or(0);
        if !pages.holds(page_count, self.check_snapshots()?) {
            return invalid("a page or a snapshot outside the pool");
        }
        Ok(())
    }

    /// Gives the snapshots that the pool must have room for.
    fn check_snapshots(&self) -> Result<usize, Fault> {
        let (mut read, mut written, mut saves) = (Vec::new(), Vec::new(), 0);
        let mut sound = true;
        for run in &self.runs {
            let Some(recurrence) = &run.recurrence else {
                continue;
            };
            let (mut last, end) = (run.start, run.positions().end);
            sound &= recurrence.from.is_some() == (run.start > 0);
            for save in &recurrence.saves {
                sound &= (last + 1..=end).contains(&save.length);
                sound &= (save.length == end) == (save.to == recurrence.to);
                written.extend((save.length < end).then_some(save.to));
                last = save.length;
            }
            saves += recurrence.saves.len();
            read.extend(recurrence.from);
            written.push(recurrence.to);
        }
        read.sort_unstable();
        read.dedup();
        let mut all = [read, written].concat();
        all.sort_unstable();
        if !sound || saves > MAX_SAVES || all.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(Fault::Invalid(
                "snapshots that contradict each other".into(),
            ));
        }
        Ok(all.last().map_or(0, |last| last.0 as usize + 1))
    }
}

impl Memory {
    pub(crate) fn bytes(&self, tensor: &Tensor) -> &[u8] {
        &(*self.files[tensor.file]).as_ref()[tensor.range()]
    }

    pub(crate) fn check(&self, spec: &StageSpec) -> Result<(), Fault> {
        let holds = |tensor: Tensor| {
            self.files
                .get(tensor.file)
                .is_some_and(|file| tensor.range().end <= (**file).as_ref().len())
        };
        if spec.ops().iter().flat_map(Op::tensors).all(holds) {
            return Ok(());
        }
        Err(Fault::Invalid(
            "a weight file that has shrunk since it was opened".into(),
        ))
    }
}
