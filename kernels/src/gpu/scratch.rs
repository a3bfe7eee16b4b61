//! All the memory that a stage needs beside its weights. One list of sizes serves both to allocate it
//! and to tell placement how much it will be.

use std::rc::Rc;

use super::driver::{Address, Allocation, Context};
use super::slots::{Shelf, Slots};
use super::tables::Tables;
use super::weights::Layout;
use super::{Error, attention, experts, host_experts, products, recur, recur_seats};
use crate::{Buffer, Op, StageSpec};

/// Large enough that a copy runs at the full speed of the bus.
const STAGING_BYTES: usize = 4 << 20;

/// The memory that a stage takes, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub weights: u64,
    /// Attention state, and the seats of recurrent state.
    pub pages: u64,
    pub scratch: u64,
    /// Pinned memory on the host.
    pub host: u64,
    /// The weights of the experts that stay on the host, which are mapped from their files.
    pub host_experts: u64,
}

impl Footprint {
    /// All that is on the card.
    pub fn device(&self) -> u64 {
        self.weights + self.pages + self.scratch
    }
}

/// What compiling this stage will allocate. The driver's own needs come on top.
pub fn footprint(spec: &StageSpec) -> Footprint {
    let weights = Layout::of(spec);
    let slots = Slots::of(spec);
    let sizes = Sizes::of(spec, &weights, &slots);
    let scratch: usize = sizes
        .areas
        .iter()
        .map(|(_, bytes)| bytes.next_multiple_of(256))
        .sum();
    let host = 2 * sizes.staging + sizes.tables + sizes.input + sizes.output + sizes.outbox;
    let host = host + host_experts::pinned_bytes(spec).iter().sum::<usize>();
    let on_host = spec.experts().filter(|layer| layer.on_host);
    let on_host = on_host.flat_map(|layer| layer.op.matrices());
    let (seats, trays) = recur_seats::bytes(spec);
    Footprint {
        weights: weights.bytes as u64,
        pages: (slots.shelves.iter().map(Shelf::bytes).sum::<usize>() + seats) as u64,
        scratch: scratch as u64,
        host: (host + trays) as u64,
        host_experts: on_host.map(|matrix| matrix.range().len() as u64).sum(),
    }
}

/// A piece of scratch memory on the card.
#[derive(Clone, Copy, PartialEq)]
pub enum Area {
    Buffer(Buffer),
    Logits,
    Tables,
    Outbox,
    /// Packed activations. There are two sets, since a product packs for the next while it reads.
    /// Experts have two more.
    Bytes(usize),
    Scales(usize),
    Floats(usize),
    Squares(usize),
    Slices,
    Convolved,
    Gates,
    Saves,
    Experts(experts::Room),
    SplitSums,
    SplitWeights,
}

/// In bytes.
pub struct Sizes {
    areas: Vec<(Area, usize)>,
    /// These are on the host, and there are two of the first.
    pub staging: usize,
    pub tables: usize,
    pub input: usize,
    pub output: usize,
    pub outbox: usize,
}

impl Sizes {
    pub fn of(spec: &StageSpec, weights: &Layout, slots: &Slots) -> Self {
        const FLOAT: usize = size_of::<f32>();
        let (program, tokens) = (&spec.program, spec.max_tokens);
        let frame = slots.shelves.iter().map(Shelf::frame_bytes).max();
        let outbox = slots.outbox_bytes(tokens);
        let tables = Tables::new(spec, slots, tokens).end;
        let output =
            FLOAT * program.output_values(spec.cuts.end, tokens, spec.max_outputs.min(tokens));
        let input = inputs(spec)
            .iter()
            .map(|buffer| program.buffers[buffer.0])
            .sum::<usize>();

        let mut areas = vec![(Area::Tables, tables), (Area::Outbox, outbox)];
        let buffers = program.buffers.iter().enumerate();
        areas.extend(
            buffers.map(|(index, width)| (Area::Buffer(Buffer(index)), width * tokens * FLOAT)),
        );
        if spec.cuts.end == program.whole().end {
            areas.push((Area::Logits, output));
        }

        let products = spec.ops().iter().filter_map(Op::product_input);
        let matrices: Vec<_> = products.flat_map(|input| input.matrices).collect();
        let widest = |quantized: bool| {
            let matrices = matrices
                .iter()
                .filter(|matrix| matrix.format.is_quantized() == quantized);
            matrices.map(|matrix| matrix.columns).max().unwrap_or(0)
        };
        let (bytes, floats, few) = (
            widest(true),
            widest(false),
            tokens.min(products::VECTOR_TOKENS),
        );
        for (set, tokens) in [tokens, few].into_iter().enumerate() {
            areas.extend([
                (Area::Bytes(set), bytes * tokens),
                (Area::Scales(set), bytes / 32 * tokens * 2 * FLOAT),
                (Area::Floats(set), floats * tokens * FLOAT),
                (Area::Squares(set), bytes.max(floats) / 32 * few * FLOAT),
            ]);
        }
        let slices = matrices
            .iter()
            .map(|matrix| products::slice_values(matrix, tokens))
            .max();
        areas.push((Area::Slices, slices.unwrap_or(0) * FLOAT));
        areas.extend(recur::areas(spec));
        areas.extend(experts::areas(spec));
        let (results, sums) = attention::split_results(spec);
        areas.extend([
            (Area::SplitWeights, results * 2 * FLOAT),
            (Area::SplitSums, sums * FLOAT),
        ]);

        Self {
            areas,
            staging: STAGING_BYTES
                .min(weights.bytes)
                .max(weights.largest_part())
                .max(frame.unwrap_or(0)),
            tables,
            input: input * tokens * FLOAT,
            output,
            outbox,
        }
    }
}

/// The buffers that the host fills before a step: those that cross, and then those of lookups. That
/// spares the card tables which can be as large as all the layers, and of which a token needs one row.
pub fn inputs(spec: &StageSpec) -> Vec<Buffer> {
    let looked_up = spec.ops().iter().map_while(|op| match op {
        Op::Embed { to, .. } => Some(to),
        _ => None,
    });
    let crossing = &spec.program.cuts[spec.cuts.start].crossing;
    crossing.iter().chain(looked_up).copied().collect()
}

/// Each area is an allocation of its own, so that a memory checker sees its bounds.
pub struct Scratch(Vec<(Area, Allocation)>);

impl Scratch {
    pub fn allocate(context: &Rc<Context>, sizes: &Sizes) -> Result<Self, Error> {
        let areas = sizes
            .areas
            .iter()
            .map(|(area, bytes)| Ok((*area, Allocation::new(context, *bytes)?)));
        areas.collect::<Result<_, _>>().map(Self)
    }

    pub fn at(&self, area: Area) -> Address {
        let found = self.0.iter().find(|(known, _)| *known == area);
        found
            .expect("a stage has every area that its operations use")
            .1
            .address
    }
}
