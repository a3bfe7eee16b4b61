//! Activations, packed for matrix products.
//!
//! Both packings lie group by group, with all tokens side by side within a group, which is the
//! order in which a product reads them. An input may hold several such blocks, one for each expert.

use std::ops::Range;

use bytemuck::Zeroable;

use super::disjoint::Disjoint;
use super::elementwise::Gain;
use super::pool::Pool;
use super::product::DIRECT_TOKENS;
use super::simd::Simd;
use super::unpack::{FLOAT_GROUP, GROUP};
use crate::Tensor;

/// 32 values of one token, as bytes within ±127 and a scale.
///
/// A scale for every 32 values follows the outliers of real activations, and since it belongs to
/// one token, that token's result cannot depend on the rest of the batch.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(16))]
pub struct Quantized {
    pub words: [u32; 8],
    pub scale: f32,
    /// The sum of the bytes, and of each half of them: what a weight's offset is multiplied by.
    pub sum: f32,
    pub half_sums: [f32; 2],
}

/// Room for the right-hand side of one or more products.
pub struct Input {
    tokens: usize,
    quantized: Vec<Quantized>,
    floats: Vec<[f32; FLOAT_GROUP]>,
}

/// Packed rows that meet the same matrices.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub tokens: usize,
    /// For quantized weights.
    pub quantized: &'a [Quantized],
    /// For floating-point weights.
    pub floats: &'a [[f32; FLOAT_GROUP]],
}

/// A row of an input: the `index`th of a block of `tokens` rows, which has `first` rows before it.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub first: usize,
    pub tokens: usize,
    pub index: usize,
}

/// Fills an input from several threads, in the packings that its matrices need.
pub struct Packer<'a> {
    width: usize,
    quantized: Option<Disjoint<'a, Quantized>>,
    floats: Option<Disjoint<'a, [f32; FLOAT_GROUP]>>,
}

/// Rows of activations, and what is to be done with them.
pub struct Source<'a> {
    /// A row for each token.
    pub values: &'a [f32],
    pub norm: Option<Gain<'a>>,
    /// The matrices that will multiply them, which all have the same columns.
    pub matrices: &'a [Tensor],
}

impl Input {
    /// With room for this many values, in either packing.
    pub fn with_capacity(values: usize) -> Self {
        Self {
            tokens: 0,
            // A kernel for so many tokens reads that many, even if fewer are left.
            quantized: vec![Quantized::zeroed(); values / GROUP + DIRECT_TOKENS - 1],
            floats: vec![[0.0; FLOAT_GROUP]; values / FLOAT_GROUP],
        }
    }

    /// Packs all tokens as one block.
    pub fn pack<S: Simd>(&mut self, simd: S, pool: &Pool, source: Source) {
        let tokens = source.values.len() / source.matrices[0].columns;
        self.tokens = tokens;
        let packer = self.packer(source.matrices);
        pool.run(tokens, &|index| {
            let place = Place {
                first: 0,
                tokens,
                index,
            };
            // SAFETY: each item has its own token's place.
            unsafe { packer.row(simd, &source, index, &[place]) };
        });
    }

    /// What [`Self::pack`] left.
    pub fn packed(&self) -> Packed<'_> {
        self.block(0..self.tokens, 0)
    }

    /// The block that has these rows, of `width` values each.
    pub fn block(&self, rows: Range<usize>, width: usize) -> Packed<'_> {
        Packed {
            tokens: rows.len(),
            quantized: &self.quantized[rows.start * width / GROUP..],
            floats: &self.floats[rows.start * width / FLOAT_GROUP..],
        }
    }

    pub fn packer(&mut self, matrices: &[Tensor]) -> Packer<'_> {
        let wanted = |quantized: bool| {
            let mut formats = matrices.iter().map(|matrix| matrix.format);
            formats.any(|format| format.is_quantized() == quantized)
        };
        Packer {
            width: matrices[0].columns,
            quantized: wanted(true).then(|| Disjoint::new(&mut self.quantized)),
            floats: wanted(false).then(|| Disjoint::new(&mut self.floats)),
        }
    }
}

impl Packer<'_> {
    /// Packs a token's row into each of `places`.
    ///
    /// # Safety
    /// No other thread may write those places, and blocks may not overlap.
    pub unsafe fn row<S: Simd>(&self, simd: S, source: &Source, token: usize, places: &[Place]) {
        simd.run(
            #[inline(always)]
            || {
                let row = &source.values[token * self.width..][..self.width];
                let factor = match source.norm {
                    Some(norm) => norm.factor(simd, row),
                    None => 1.0,
                };
                for (group, values) in row.as_chunks::<GROUP>().0.iter().enumerate() {
                    let mut values = *values;
                    if let Some(norm) = source.norm {
                        norm.apply(simd, factor, group * GROUP, &mut values);
                    }
                    // SAFETY: the caller has every group of these places.
                    unsafe { self.group(simd, &values, group, places) };
                }
            },
        );
    }

    /// Packs one group of a row into each of `places`.
    ///
    /// # Safety
    /// No other thread may write this group of those places, and blocks may not overlap.
    #[inline(always)]
    pub unsafe fn group<S: Simd>(
        &self,
        simd: S,
        values: &[f32; GROUP],
        group: usize,
        places: &[Place],
    ) {
        let at = |place: &Place, columns: usize, group: usize| {
            place.first * self.width / columns + group * place.tokens + place.index
        };
        if let Some(to) = &self.quantized {
            let quantized = quantize(simd, values);
            for place in places {
                // SAFETY: each group of each place has an index of its own.
                unsafe { to.write(at(place, GROUP, group), quantized) };
            }
        }
        if let Some(to) = &self.floats {
            for (part, values) in values.as_chunks().0.iter().enumerate() {
                let group = group * (GROUP / FLOAT_GROUP) + part;
                for place in places {
                    // SAFETY: as above.
                    unsafe { to.write(at(place, FLOAT_GROUP, group), *values) };
                }
            }
        }
    }
}

#[inline(always)]
fn quantize<S: Simd>(simd: S, values: &[f32; GROUP]) -> Quantized {
    let zero = simd.splat(0.0);
    let mut largest = zero;
    for part in values.chunks_exact(S::LANES) {
        let part = simd.load(part);
        largest = simd.max(largest, simd.max(part, simd.mul(part, simd.splat(-1.0))));
    }
    // The floor keeps the inverse finite.
    let scale = simd.max_lane(largest).max(1e-30) / 127.0;
    let inverse = simd.splat(1.0 / scale);

    let mut bytes = [0_i8; GROUP];
    let mut sums = [zero; 2];
    for start in (0..GROUP).step_by(S::LANES) {
        let part = simd.load(&values[start..]);
        let rounded = simd.round(simd.mul(part, inverse));
        simd.store_bytes(rounded, &mut bytes[start..]);
        // Rounding would hide a NaN, so zero times the value carries it into the sum.
        sums[start / 16] = simd.add(
            sums[start / 16],
            simd.mul_add(part, zero, simd.to_floats(rounded)),
        );
    }
    let half_sums = [simd.sum_lanes(sums[0]), simd.sum_lanes(sums[1])];
    let sum = half_sums[0] + half_sums[1];
    Quantized {
        words: bytemuck::cast(bytes),
        scale: if sum.is_nan() { sum } else { scale },
        sum,
        half_sums,
    }
}
