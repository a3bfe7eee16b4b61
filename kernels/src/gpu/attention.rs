//! Launches that write attention state, and that attend to it.

use std::f32::consts::LOG2_E;

use super::Error;
use super::arguments::{
    self, AppendArguments, AttendArguments, Packing, Span, SplitArguments, State,
};
use super::driver::{FLOAT_WORK, Grid};
use super::encoder::Encoder;
use super::kernel::{Kernel, Multiplier};
use super::scratch::Area;
use super::tables::MAX_SINGLES;
use crate::{Append, Buffer, Heads, Op, PAGE_TOKENS, Projection, Slot, StageSpec};

pub const MAX_HEAD: usize = 512;
/// Heads in a block of `append`.
const APPEND_HEADS: usize = 4;
/// The window of a slot that has none.
const ENDLESS: usize = 1 << 31;
/// Query heads in a block of `attend_split`.
const SPLIT_HEADS: usize = 4;
/// For one token, and for all tokens of a step together.
const MAX_SPLITS: usize = 64;
const MAX_STEP_SPLITS: usize = 128;

pub fn tiled_kernel(heads: Heads, multiplier: Multiplier) -> Kernel {
    match multiplier.is_mma() {
        false => Kernel::AttendLanes(heads.padded_size()),
        true => Kernel::AttendMma(heads.size.next_power_of_two().max(64)),
    }
}

/// The most results that the splits of a step can have, and the most values in them.
pub fn split_results(spec: &StageSpec) -> (usize, usize) {
    let singles = spec.max_tokens.min(MAX_SINGLES);
    let sizes = spec.ops().iter().filter_map(|op| {
        let Op::Attend { queries, slot, .. } = op else {
            return None;
        };
        let heads = spec.program.slots[slot.0];
        let splits = (singles * most_splits(spec, heads)).min(MAX_STEP_SPLITS);
        let results = splits * spec.program.buffers[queries.0] / heads.size;
        Some((results, results * heads.padded_size()))
    });
    sizes.fold((0, 0), |most, size| {
        (most.0.max(size.0), most.1.max(size.1))
    })
}

/// A split takes at least a page for each of its warps.
fn most_splits(spec: &StageSpec, heads: Heads) -> usize {
    let window = heads.window.unwrap_or(ENDLESS);
    spec.max_pages
        .min(window.div_ceil(PAGE_TOKENS) + 1)
        .div_ceil(heads.padded_size() / 32)
        .clamp(1, MAX_SPLITS)
}

/// For one query head with this many positions before it.
fn work_of_query(heads: Heads, positions: usize) -> usize {
    2 * FLOAT_WORK * heads.padded_size() * positions.min(heads.window.unwrap_or(ENDLESS))
}

impl Encoder<'_> {
    pub fn append(&self, op: &Append) -> Result<(), Error> {
        let (stored, state) = (
            self.resident.slots.get(op.slot),
            self.state(op.slot, op.queries.buffer),
        );
        let both = op.stored.map(|both| both.map(|it| self.projection(it)));
        let arguments = AppendArguments {
            state,
            queries: self.projection(op.queries),
            stored: both.unwrap_or_default(),
            places: self.table(self.tables.shelves[stored.shelf].places),
            outbox: self.at(Area::Outbox) + stored.outbox(self.tokens).start as u64,
            alarm: self.at(Area::Outbox),
        };
        let heads = stored.heads.count * (state.group as usize + both.map_or(0, |both| both.len()));
        let blocks = [self.tokens, heads.div_ceil(APPEND_HEADS), 1];
        self.launch(
            Kernel::Append,
            Grid::new(blocks, 32 * APPEND_HEADS),
            &arguments,
        )
    }

    fn projection(&self, projection: Projection) -> arguments::Projection {
        let vector = |tensor| self.resident.weights.vector(tensor);
        let rope = projection.rope.map(|id| &self.spec.program.ropes[id.0]);
        arguments::Projection {
            rows: self.buffer(projection.buffer),
            bias: projection.bias.map_or(0, vector),
            gain: projection.gain.map_or(0, vector),
            turns: projection
                .rope
                .map_or(0, |id| self.table(self.tables.turns[id.0])),
            turned_pairs: rope.map_or(0, |rope| rope.speeds.len() as u32),
            halves: rope.is_some_and(|rope| rope.halves).into(),
            normalised: projection.epsilon.is_some().into(),
            epsilon: projection.epsilon.unwrap_or(0.0),
        }
    }

    pub fn attend(
        &mut self,
        [queries, to]: [Buffer; 2],
        slot: Slot,
        scale: f32,
        next: Option<&Op>,
    ) -> Result<(), Error> {
        let tables = &self.tables.shelves[self.resident.slots.get(slot).shelf];
        let arguments = AttendArguments {
            state: self.state(slot, queries),
            queries: self.buffer(queries),
            to: self.buffer(to),
            spans: self.table(tables.spans),
            frames: self.table(tables.frames),
            scale: scale * LOG2_E,
            unused: 0,
        };
        let heads = self.spec.program.slots[slot.0];
        if self.shape.spans > 0 {
            self.attend_tiled(arguments, heads)?;
        }
        if self.shape.singles > 0 {
            let packing = match self.shape.spans {
                0 => self.pack_ahead(to, next, 0),
                _ => Packing::default(),
            };
            self.attend_split(arguments, heads, packing)?;
        }
        Ok(())
    }

    fn attend_tiled(&self, mut arguments: AttendArguments, heads: Heads) -> Result<(), Error> {
        arguments.spans += (self.shape.singles * size_of::<Span>()) as u64;
        let kernel = tiled_kernel(heads, self.multiplier);
        let (rows, shared_bytes) = match kernel {
            Kernel::AttendLanes(size @ ..=256) => (32, 32 * size * size_of::<f32>()),
            Kernel::AttendLanes(_) => (32, 32 * 128 * size_of::<f32>()),
            Kernel::AttendMma(512) => (32, 0),
            _ => (64, 0),
        };
        let tiles = (self.shape.longest * arguments.state.group as usize).div_ceil(rows);
        let queries = tiles * rows * heads.count * self.shape.spans;
        let grid = Grid {
            blocks: [tiles, heads.count, self.shape.spans],
            threads: 128,
            shared_bytes,
            work: queries * work_of_query(heads, self.shape.furthest),
        };
        self.launch(kernel, grid, &arguments)
    }

    fn attend_split(
        &self,
        attend: AttendArguments,
        heads: Heads,
        next: Packing,
    ) -> Result<(), Error> {
        let (singles, group) = (self.shape.singles, attend.state.group as usize);
        let sets = heads.count * group.div_ceil(SPLIT_HEADS);
        // Sixteen warps on each multiprocessor keep enough loads in flight.
        let blocks = self.gpu.card.multiprocessors as usize * 16 / (heads.padded_size() / 32);
        let most = most_splits(self.spec, heads).min(MAX_STEP_SPLITS / singles);
        let splits = (blocks / (sets * singles)).clamp(1, most);
        let arguments = SplitArguments {
            attend,
            sums: self.at(Area::SplitSums),
            weights: self.at(Area::SplitWeights),
            next,
            splits: splits as u32,
            unused: 0,
        };
        let grid = Grid {
            blocks: [sets, splits, singles],
            threads: heads.padded_size(),
            shared_bytes: heads.padded_size() * 2 * SPLIT_HEADS * size_of::<f32>(),
            // A recording serves every length of context, and all of a step's together fit the frames.
            work: sets * SPLIT_HEADS * work_of_query(heads, self.spec.max_pages * PAGE_TOKENS),
        };
        self.launch(Kernel::AttendSplit(heads.padded_size()), grid, &arguments)?;
        let columns = heads.count * group * heads.size;
        self.launch(
            Kernel::MergeSplits,
            Grid::new([columns / 32, singles, 1], 32),
            &arguments,
        )
    }

    fn state(&self, slot: Slot, queries: Buffer) -> State {
        let stored = self.resident.slots.get(slot);
        let (heads, racks) = (stored.heads, &self.resident.racks[stored.shelf]);
        let (first_frame, frame_values) = racks.find(&stored.part);
        State {
            first_frame,
            frame_values: frame_values as u32,
            heads: heads.count as u32,
            size: heads.size as u32,
            group: (self.spec.program.buffers[queries.0] / (heads.count * heads.size)) as u32,
            window: heads.window.unwrap_or(ENDLESS).min(ENDLESS) as u32,
            unused: 0,
        }
    }
}
