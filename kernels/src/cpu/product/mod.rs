//! Matrix products, for every format, instruction set and number of tokens.
//!
//! The weights stay where they lie in the file. A thread takes a *panel* of rows, and one of two
//! kernels walks along its columns: `direct` for a few tokens, and `tiled` for more. Both add up as
//! `arithmetic` says, in column order, so they give the same bytes.

mod ahead;
mod arithmetic;
mod direct;
mod shelf;
mod tiled;

use std::ops::Range;

use ahead::Ahead;

use super::disjoint::Disjoint;
use super::elementwise::activate;
use super::input::{Input, Packed};
use super::pool::Pool;
use super::simd::Simd;
use super::unpack::{Unpack, with_unpacker};
use crate::{Activation, Format};

/// The rows that a thread takes at a time. Every vector width divides it.
pub const PANEL_ROWS: usize = 32;
/// The tokens that share one unpacking. Their sums take 16 KiB, and stay in the first-level cache.
const PANEL_TOKENS: usize = 128;
/// So many tokens can be multiplied as the weights are unpacked. That kernel is slow to build, so
/// floating-point weights and the sets without FMA have it only for one token.
pub const DIRECT_TOKENS: usize = 4;
/// Clearing the sums of a whole panel would cost so few tokens a share of their time.
const FEW_TOKENS: usize = 8;

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub format: Format,
    pub rows: usize,
    pub bytes: &'a [u8],
}

/// A product, and what becomes of it.
#[derive(Clone, Copy)]
pub enum Product<'a> {
    Store(Matrix<'a>),
    Add(Matrix<'a>),
    /// Stores `activation(gate) × up`.
    Gated {
        activation: Activation,
        gate: Matrix<'a>,
        up: Matrix<'a>,
    },
}

/// One token's results for the rows of a panel.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Sums(pub [f32; PANEL_ROWS]);

impl Product<'_> {
    fn rows(&self) -> usize {
        let (Self::Store(matrix) | Self::Add(matrix) | Self::Gated { up: matrix, .. }) = self;
        matrix.rows
    }
}

/// Computes several products of one input as one job. Each output has a row for every token.
pub fn multiply<S: Simd>(
    simd: S,
    pool: &Pool,
    input: &Input,
    products: Vec<(Product, &mut [f32])>,
) {
    let (input, mut panels) = (input.packed(), 0);
    let products: Vec<_> = products
        .into_iter()
        .map(|(product, output)| {
            let first = panels;
            panels += product.rows().div_ceil(PANEL_ROWS);
            (first, product, Disjoint::new(output))
        })
        .collect();

    pool.run(panels, &|panel| {
        let (first, product, output) =
            &products[products.partition_point(|entry| entry.0 <= panel) - 1];
        let first_row = (panel - first) * PANEL_ROWS;
        for start in (0..input.tokens).step_by(PANEL_TOKENS) {
            let panel = Panel {
                input,
                first_row,
                tokens: start..input.tokens.min(start + PANEL_TOKENS),
                then: None,
            };
            if panel.tokens.len() <= FEW_TOKENS {
                panel.compute::<S, FEW_TOKENS>(simd, product, output);
            } else {
                panel.compute::<S, PANEL_TOKENS>(simd, product, output);
            }
        }
    });
}

/// Some rows of a product, for some tokens.
pub struct Panel<'a> {
    pub input: Packed<'a>,
    pub first_row: usize,
    pub tokens: Range<usize>,
    /// The weights that this thread reads next, unless they are the rows that follow.
    pub then: Option<&'a [u8]>,
}

impl Panel<'_> {
    fn compute<S: Simd, const TOKENS: usize>(
        &self,
        simd: S,
        product: &Product,
        output: &Disjoint<f32>,
    ) {
        let mut sums = [Sums([0.0; PANEL_ROWS]); TOKENS];
        let sums = &mut sums[..self.tokens.len()];
        match *product {
            Product::Store(matrix) | Product::Add(matrix) => self.sum(simd, matrix, sums),
            Product::Gated {
                activation,
                gate,
                up,
            } => {
                let mut gates = [Sums([0.0; PANEL_ROWS]); TOKENS];
                self.sum(simd, gate, &mut gates[..self.tokens.len()]);
                self.sum(simd, up, sums);
                apply_gates(simd, activation, &gates, sums);
            }
        }

        let rows = product.rows();
        let count = PANEL_ROWS.min(rows - self.first_row);
        for (token, Sums(sums)) in self.tokens.clone().zip(sums) {
            let start = token * rows + self.first_row;
            // SAFETY: no other item of the job has these rows of this product.
            let output = unsafe { output.part(start..start + count) };
            match product {
                Product::Add(_) => output
                    .iter_mut()
                    .zip(sums)
                    .for_each(|(value, sum)| *value += *sum),
                _ => output.copy_from_slice(&sums[..count]),
            }
        }
    }

    /// Adds each token's products to its `sums`.
    pub fn sum<S: Simd>(&self, simd: S, matrix: Matrix, sums: &mut [Sums]) {
        let stride = matrix.bytes.len() / matrix.rows;
        let mut rows = &matrix.bytes[self.first_row * stride..];
        let padded;
        if rows.len() < PANEL_ROWS * stride {
            // Zeros are a valid block of every format.
            padded = [rows, &vec![0; PANEL_ROWS * stride - rows.len()]].concat();
            rows = &padded;
        }
        let rows = Rows {
            bytes: rows,
            stride,
            then: self.then,
        };
        with_unpacker!(matrix.format, U => match self.input.tokens {
            1 => direct::sum::<S, U, 1>(simd, self.input, rows, sums),
            2..=DIRECT_TOKENS if const { U::FORMAT.is_quantized() && S::FUSES } => {
                direct::sum::<S, U, DIRECT_TOKENS>(simd, self.input, rows, sums)
            }
            _ => tiled::sum::<S, U>(simd, self, rows, sums),
        });
    }
}

/// The weights of a panel.
#[derive(Clone, Copy)]
struct Rows<'a> {
    bytes: &'a [u8],
    stride: usize,
    then: Option<&'a [u8]>,
}

impl Rows<'_> {
    /// What to prefetch while these rows are in use: their share of the next panel.
    #[inline(always)]
    fn after<U: Unpack>(&self, rows: Range<usize>) -> Ahead {
        let bytes = PANEL_ROWS * self.stride;
        let next = self
            .then
            .map_or(self.bytes.as_ptr().wrapping_add(bytes), <[u8]>::as_ptr);
        let done = rows.start * self.stride;
        Ahead::new(next, bytes, done, rows.len() * U::BYTES / U::GROUPS)
    }
}

pub fn apply_gates<S: Simd>(simd: S, activation: Activation, gates: &[Sums], sums: &mut [Sums]) {
    simd.run(
        #[inline(always)]
        || {
            for (Sums(gates), Sums(sums)) in gates.iter().zip(sums) {
                for (gate, sum) in gates
                    .chunks_exact(S::LANES)
                    .zip(sums.chunks_exact_mut(S::LANES))
                {
                    let gate = activate(simd, activation, simd.load(gate));
                    simd.store(simd.mul(gate, simd.load(sum)), sum);
                }
            }
        },
    );
}
