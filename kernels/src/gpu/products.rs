//! Launches for matrix products: the vector kernels for a few tokens, and tiles for more.

use super::Error;
use super::arguments::{
    Activation, Outcome, PackArguments, Packed, Packing, Part, Routing, SlicesArguments,
    TileArguments, VectorArguments,
};
use super::driver::{FLOAT_WORK, Grid, READING_WORK};
use super::encoder::{Encoder, THREADS};
use super::kernel::Kernel;
use super::scratch::Area;
use super::weights::{BAND, Unit};
use crate::op::ProductInput;
use crate::{Buffer, Norm, Op, Tensor};

/// Two passes of the four-token kernel, the second from the cache, still beat a mostly empty tile.
pub const VECTOR_TOKENS: usize = 8;

pub const TILE_ROWS: usize = 128;
pub const TILE_TOKENS: usize = 64;
/// The columns of a token that one block packs.
pub const PACKED_RUN: usize = 1024;
const MAX_SLICES: usize = 16;
/// The results of 512 tiles, which is more than any card runs at once.
const MAX_SLICE_VALUES: usize = 512 * TILE_ROWS * TILE_TOKENS;

#[derive(Clone, Copy)]
pub struct Product {
    pub matrix: Tensor,
    /// A second matrix, the activation of whose product multiplies this one's.
    pub gate: Option<Tensor>,
    pub to: Area,
    pub outcome: Outcome,
    /// For a gate, and for [`Outcome::Gate`].
    pub activation: Activation,
}

/// Activations that have been packed.
#[derive(Clone, Copy)]
pub struct Ready {
    set: usize,
    /// The norm's epsilon, if the product has to finish the norm.
    epsilon: Option<f32>,
}

/// The room for the slices of a product of up to this many tokens.
pub fn slice_values(matrix: &Tensor, tokens: usize) -> usize {
    match most_slices(matrix) {
        slices @ 2.. if tokens > VECTOR_TOKENS => {
            (slices * tokens * matrix.rows).min(MAX_SLICE_VALUES)
        }
        _ => 0,
    }
}

fn units(matrix: &Tensor) -> usize {
    matrix.columns.div_ceil(Unit::of(matrix.format).columns)
}

/// The fewest warps that get through the units in the fewest rounds.
pub fn vector_warps(matrix: &Tensor, tokens_at_once: usize, gated: bool) -> usize {
    let most = if tokens_at_once == 1 { 8 } else { 6 };
    let (sides, units) = (1 + usize::from(gated), units(matrix));
    sides * units.div_ceil(units.div_ceil(most / sides))
}

/// For one pass of a vector kernel.
pub fn vector_work(matrix: &Tensor) -> usize {
    matrix.range().len() * READING_WORK
}

/// For one tile of tokens.
pub fn tile_work(matrix: &Tensor) -> usize {
    let each = if matrix.format.is_quantized() {
        1
    } else {
        FLOAT_WORK
    };
    TILE_TOKENS * matrix.rows * matrix.columns * each
}

/// Below 512 columns, a block would spend as long on its results as on its product.
fn most_slices(matrix: &Tensor) -> usize {
    (matrix.columns / 512).clamp(1, MAX_SLICES)
}

/// The units in each slice, so that the waves of blocks take the least time. Time is counted in
/// columns; storing a block's results costs about 256, and adding slices as much again.
fn units_per_slice(matrix: &Tensor, tokens: usize, multiprocessors: usize) -> usize {
    let tiles = tokens.div_ceil(TILE_TOKENS) * matrix.rows.div_ceil(TILE_ROWS);
    let most = most_slices(matrix)
        .min(MAX_SLICE_VALUES / (tokens * matrix.rows))
        .max(1);
    let cost = |slices: &usize| {
        let waves = (tiles * slices).div_ceil(2 * multiprocessors);
        waves * (matrix.columns / slices + if *slices == 1 { 256 } else { 512 })
    };
    units(matrix).div_ceil((1..=most).min_by_key(cost).unwrap_or(1))
}

impl Encoder<'_> {
    pub fn multiply(
        &mut self,
        input: &ProductInput,
        products: &[Product],
        next: Option<&Op>,
    ) -> Result<(), Error> {
        let ready = match self.ready.take() {
            Some(ready) => ready,
            None => self.pack_rows(input)?,
        };
        let few = self.tokens <= VECTOR_TOKENS;
        // Only the vector kernel takes a gate beside its matrix, and only one of the same format.
        let mut steps = Vec::new();
        for product in products {
            match product.gate {
                Some(gate) if !few || gate.format != product.matrix.format => steps.extend([
                    Product {
                        matrix: gate,
                        gate: None,
                        ..*product
                    },
                    Product {
                        gate: None,
                        outcome: Outcome::Gate,
                        ..*product
                    },
                ]),
                _ => steps.push(*product),
            }
        }
        if !few {
            return steps
                .iter()
                .try_for_each(|product| self.tile(ready, product));
        }

        let packing = match products {
            [
                Product {
                    to: Area::Buffer(to),
                    ..
                },
            ] => self.pack_ahead(*to, next, 1 - ready.set),
            _ => Packing::default(),
        };
        let launches: Vec<_> = steps
            .chunk_by(|a, b| a.matrix.format == b.matrix.format && a.outcome == b.outcome)
            .flat_map(|alike| alike.chunks(3))
            .collect();
        for (index, alike) in launches.iter().enumerate() {
            let last = index + 1 == launches.len();
            self.vector(
                ready,
                alike,
                if last { packing } else { Packing::default() },
            )?;
        }
        Ok(())
    }

    /// Where the kernel that makes `buffer` should pack it, if the next operation multiplies it.
    pub fn pack_ahead(&mut self, buffer: Buffer, next: Option<&Op>, set: usize) -> Packing {
        let input = next.and_then(Op::product_input);
        let Some(input) =
            input.filter(|input| input.from == buffer && self.tokens <= VECTOR_TOKENS)
        else {
            return Packing::default();
        };
        self.ready = Some(Ready {
            set,
            epsilon: input.norm.map(|norm| norm.epsilon),
        });
        Packing {
            squares: input.norm.map_or(0, |_| self.at(Area::Squares(set))),
            ..self.packing(&input.matrices, input.norm, set)
        }
    }

    pub fn packing(&self, matrices: &[Tensor], norm: Option<Norm>, set: usize) -> Packing {
        let wanted = |quantized: bool, area: Area| {
            let mut formats = matrices.iter().map(|matrix| matrix.format);
            if formats.any(|format| format.is_quantized() == quantized) {
                self.at(area)
            } else {
                0
            }
        };
        Packing {
            bytes: wanted(true, Area::Bytes(set)),
            scales: wanted(true, Area::Scales(set)),
            floats: wanted(false, Area::Floats(set)),
            gain: norm.map_or(0, |norm| self.resident.weights.vector(norm.gain)),
            squares: 0,
        }
    }

    fn pack_rows(&self, input: &ProductInput) -> Result<Ready, Error> {
        let columns = self.spec.program.buffers[input.from.0];
        let arguments = PackArguments {
            from: self.buffer(input.from),
            to: self.packing(&input.matrices, input.norm, 0),
            columns: columns as u32,
            epsilon: input.norm.map_or(0.0, |norm| norm.epsilon),
        };
        let grid = Grid::new([self.tokens, columns.div_ceil(PACKED_RUN), 1], THREADS);
        self.launch(Kernel::PackRows, grid, &arguments)?;
        Ok(Ready {
            set: 0,
            epsilon: None,
        })
    }

    pub fn packed(&self, set: usize, matrix: &Tensor, tokens: usize) -> Packed {
        let (values, group) = match matrix.format.is_quantized() {
            true => (Area::Bytes(set), 32),
            false => (Area::Floats(set), 8),
        };
        Packed {
            values: self.at(values),
            scales: self.at(Area::Scales(set)),
            groups: (matrix.columns / group) as u32,
            tokens: tokens as u32,
        }
    }

    fn vector(&self, ready: Ready, alike: &[Product], next: Packing) -> Result<(), Error> {
        let (first, weights) = (&alike[0], &self.resident.weights);
        let (mut parts, mut bands) = ([Part::ABSENT; 3], 0);
        for (part, product) in parts.iter_mut().zip(alike) {
            *part = Part {
                weights: weights.matrix(product.matrix),
                to: self.at(product.to),
                rows: product.matrix.rows as u32,
                first_band: bands as u32,
            };
            bands += product.matrix.rows.div_ceil(BAND);
        }
        let arguments = VectorArguments {
            parts,
            gate: first.gate.map_or(0, |gate| weights.matrix(gate)),
            input: self.packed(ready.set, &first.matrix, self.tokens),
            squares: ready
                .epsilon
                .map_or(0, |_| self.at(Area::Squares(ready.set))),
            next,
            routing: Routing::default(),
            epsilon: ready.epsilon.unwrap_or(0.0),
            outcome: first.outcome as u32,
            activation: first.activation,
        };
        let at_once = if self.tokens == 1 { 1 } else { 4 };
        let warps = vector_warps(&first.matrix, at_once, first.gate.is_some());
        let passes = self.tokens.div_ceil(at_once);
        let matrices = alike.iter().map(|it| &it.matrix).chain(&first.gate);
        let work = passes * matrices.map(vector_work).sum::<usize>();
        let grid = Grid::new([passes, bands, 1], warps * 32).working(work);
        self.launch(
            Kernel::Vector(first.matrix.format, at_once, self.multiplier),
            grid,
            &arguments,
        )
    }

    fn tile(&self, ready: Ready, product: &Product) -> Result<(), Error> {
        let (matrix, tokens) = (&product.matrix, self.tokens);
        let each = units_per_slice(
            matrix,
            tokens,
            self.gpu.card.multiprocessors.max(1) as usize,
        );
        let slices = units(matrix).div_ceil(each);
        let (to, outcome) = match slices {
            1 => (product.to, product.outcome),
            _ => (Area::Slices, Outcome::Store),
        };
        let arguments = TileArguments {
            weights: self.resident.weights.matrix(*matrix),
            to: self.at(to),
            input: self.packed(ready.set, matrix, tokens),
            routing: Routing::default(),
            shares: 0,
            rows: matrix.rows as u32,
            units_per_slice: each as u32,
            outcome: outcome as u32,
            activation: product.activation,
            unused: 0,
        };
        let blocks = [
            tokens.div_ceil(TILE_TOKENS),
            matrix.rows.div_ceil(TILE_ROWS),
            slices,
        ];
        self.launch(
            Kernel::Tile(matrix.format, self.multiplier),
            Grid::new(blocks, TILE_ROWS).working(blocks[0] * tile_work(matrix)),
            &arguments,
        )?;
        if slices == 1 {
            return Ok(());
        }
        let values = tokens * matrix.rows;
        let arguments = SlicesArguments {
            slices: self.at(Area::Slices),
            to: self.at(product.to),
            count: slices as u32,
            values: values as u32,
            outcome: product.outcome as u32,
            activation: product.activation,
            unused: 0,
        };
        self.launch(
            Kernel::AddSlices,
            Grid::new([values.div_ceil(THREADS), 1, 1], THREADS),
            &arguments,
        )
    }
}
