//! Turns a stage's operations into launches, for one shape of step.

use bytemuck::Pod;

use super::arguments::{Activation, KeepArguments, Outcome};
use super::driver::{Address, Grid};
use super::host_experts::HostExperts;
use super::kernel::{Kernel, Multiplier};
use super::products::{Product, Ready, VECTOR_TOKENS};
use super::racks::Racks;
use super::recur_seats::RecurSeats;
use super::scratch::{Area, Scratch};
use super::slots::Slots;
use super::tables::{SHORT_RUN, Shape, Tables};
use super::weights::Weights;
use super::{Error, OpenCard, attention, experts};
use crate::{Buffer, Op, StageSpec};

/// The size of a block in the kernels that do one thing to each value.
pub const THREADS: usize = 256;

/// A stage's memory on the card.
pub struct Resident {
    pub weights: Weights,
    pub scratch: Scratch,
    pub seats: RecurSeats,
    pub slots: Slots,
    /// For each shelf.
    pub racks: Vec<Racks>,
}

pub struct Encoder<'a> {
    pub gpu: &'a OpenCard,
    pub multiplier: Multiplier,
    pub spec: &'a StageSpec,
    pub resident: &'a Resident,
    pub host_experts: Option<&'a HostExperts>,
    pub tables: &'a Tables,
    pub shape: Shape,
    /// The tokens that are still being computed.
    pub tokens: usize,
    /// The next product's input, if the last kernel has packed it.
    pub ready: Option<Ready>,
}

/// Every kernel that some step of this stage could launch.
pub fn kernels_of(spec: &StageSpec, multiplier: Multiplier) -> Vec<Kernel> {
    let mut kernels = vec![Kernel::PackRows, Kernel::AddSlices, Kernel::KeepRows];
    for op in spec.ops() {
        for matrix in op
            .product_input()
            .into_iter()
            .flat_map(|input| input.matrices)
        {
            kernels.extend([1, 4].map(|tokens| Kernel::Vector(matrix.format, tokens, multiplier)));
            if spec.max_tokens > VECTOR_TOKENS {
                kernels.push(Kernel::Tile(matrix.format, multiplier));
            }
        }
        if let Op::Recur(op) = op {
            let size = spec.program.cells[op.cell.0].size;
            kernels.extend([Kernel::Convolve, Kernel::Recur(size)]);
        }
        kernels.extend(matches!(op, Op::Combine(_)).then_some(Kernel::Combine));
        kernels.extend(op.adjusts_logits().then_some(Kernel::FinishLogits));
        if let Op::Attend { slot, .. } = op {
            let heads = spec.program.slots[slot.0];
            let split = Kernel::AttendSplit(heads.padded_size());
            kernels.extend([Kernel::Append, split, Kernel::MergeSplits]);
            if spec.max_tokens > SHORT_RUN {
                kernels.push(attention::tiled_kernel(heads, multiplier));
            }
        }
    }
    kernels.extend(experts::kernels_of(spec, multiplier));
    kernels
}

impl Encoder<'_> {
    /// Queues all operations, and calls `after` with the index of each.
    pub fn encode(mut self, after: impl Fn(usize) -> Result<(), Error>) -> Result<(), Error> {
        // When every token needs logits there is nothing to drop, and nothing to stop a fusion.
        let all_kept = self.shape.outputs == self.shape.tokens;
        let counts = |op: &&Op| !(all_kept && matches!(op, Op::KeepOutputs { .. }));
        let ops = self.spec.ops();
        for (index, op) in ops.iter().enumerate() {
            if self.tokens > 0 && counts(&op) {
                self.send_to_host(index)?;
                self.apply(index, op, ops[index + 1..].iter().find(counts))?;
            }
            after(index)?;
        }
        Ok(())
    }

    fn apply(&mut self, index: usize, op: &Op, next: Option<&Op>) -> Result<(), Error> {
        let product = |matrix: &_, to: &Buffer, outcome| Product {
            matrix: *matrix,
            gate: None,
            to: Area::Buffer(*to),
            outcome,
            activation: Activation::default(),
        };
        let products = match op {
            Op::Embed { .. } => return Ok(()),
            Op::Append(op) => return self.append(op),
            Op::Recur(op) => return self.recur(op),
            Op::Experts(op) => return self.experts(index, op, next),
            Op::Combine(op) => return self.combine(op, next),
            Op::Attend {
                queries,
                slot,
                scale,
                to,
            } => {
                return self.attend([*queries, *to], *slot, *scale, next);
            }
            Op::KeepOutputs { buffers } => return self.keep_outputs(buffers),
            Op::Project { to, .. } => to
                .iter()
                .map(|(matrix, to)| product(matrix, to, Outcome::Store))
                .collect(),
            Op::ProjectAdd { matrix, to, .. } => vec![product(matrix, to, Outcome::Add)],
            Op::Gate {
                gate,
                up,
                activation,
                to,
                ..
            } => vec![Product {
                activation: (*activation).into(),
                gate: Some(*gate),
                ..product(up, to, Outcome::Store)
            }],
            Op::Logits { matrix, .. } => {
                vec![Product {
                    matrix: *matrix,
                    gate: None,
                    to: Area::Logits,
                    outcome: Outcome::Store,
                    activation: Activation::default(),
                }]
            }
        };
        let input = op
            .product_input()
            .expect("the other operations are products");
        self.multiply(&input, &products, next)?;
        match op {
            Op::Logits { scale, cap, .. } if op.adjusts_logits() => {
                self.finish_logits(*scale, *cap)
            }
            _ => Ok(()),
        }
    }

    fn keep_outputs(&mut self, buffers: &[Buffer]) -> Result<(), Error> {
        self.tokens = self.shape.outputs;
        for buffer in buffers.iter().filter(|_| self.tokens > 0) {
            let columns = self.spec.program.buffers[buffer.0];
            let arguments = KeepArguments {
                buffer: self.buffer(*buffer),
                kept: self.table(self.tables.kept),
                count: self.tokens as u32,
                columns: columns as u32,
            };
            let grid = Grid::new([columns.div_ceil(THREADS), 1, 1], THREADS);
            self.launch(Kernel::KeepRows, grid, &arguments)?;
        }
        Ok(())
    }

    pub fn launch(&self, kernel: Kernel, grid: Grid, arguments: &impl Pod) -> Result<(), Error> {
        (self.gpu.context).launch(kernel, grid, bytemuck::bytes_of(arguments))
    }

    pub fn at(&self, area: Area) -> Address {
        self.resident.scratch.at(area)
    }

    pub fn buffer(&self, buffer: Buffer) -> Address {
        self.at(Area::Buffer(buffer))
    }

    pub fn table(&self, offset: usize) -> Address {
        self.at(Area::Tables) + offset as u64
    }
}
