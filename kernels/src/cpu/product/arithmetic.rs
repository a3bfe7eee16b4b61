//! What a group of columns adds to a token's total. Every product takes these steps, in this order,
//! and the sum is over the group's halves if they have scales of their own:
//!
//! ```text
//! total += input scale × Σ (weight scale × integer sum + minimum × input sum)
//! ```
//!
//! The integer sum is exact, and each row has a lane of its own. So a result has the same bytes
//! whatever the number of tokens that are taken together, or the width of the vector.
//!
//! Weights are given as functions of their index, so that each is loaded only when its turn comes.

use std::ops::Range;

use crate::cpu::input::Quantized;
use crate::cpu::simd::{SIGNED, Simd};
use crate::cpu::unpack::{FLOAT_GROUP, Scaling, centre};
use crate::cpu::unrolled::unrolled;

/// 1.5 × 2^23. Adding an integer of less than 2^22 to this float's bits adds it to the float. So a sum
/// that starts from those bits needs no conversion, and the step that scales it takes this off again.
const BIAS: f32 = 12_582_912.0;

/// Columns that share a scale.
struct Part<S: Simd> {
    words: Range<usize>,
    bits: u32,
    /// What the multiplier takes each weight to be more than it is.
    centre: f32,
    scale: S::Floats,
    min: Option<S::Floats>,
}

/// Adds weights times the bytes of `N` tokens to their totals.
#[inline(always)]
pub fn add_group<S: Simd, const N: usize>(
    simd: S,
    totals: &mut [S::Floats; N],
    words: impl Fn(usize) -> S::Words + Copy,
    scaling: Scaling<S>,
    inputs: &[Quantized; N],
) {
    let raised = if S::RAISES_SIGNED {
        centre(SIGNED)
    } else {
        0.0
    };
    let (bits, centre, scales, mins, halves) = match scaling {
        Scaling::Signed { scale } => (SIGNED, raised, [scale; 2], None, false),
        Scaling::Centred { bits, scale } => (bits, centre(bits), [scale; 2], None, false),
        Scaling::CentredHalves { bits, scales } => (bits, centre(bits), scales, None, true),
        Scaling::Affine { bits, scale, min } => (bits, 0.0, [scale; 2], Some([min; 2]), false),
        Scaling::AffineHalves { bits, scales, mins } => (bits, 0.0, scales, Some(mins), true),
    };
    let mut values = [simd.splat(0.0); N];
    unrolled!(for half in [0, 1] {
        if halves || half == 0 {
            let part = Part {
                words: if halves { 4 * half..4 * half + 4 } else { 0..8 },
                bits,
                centre,
                scale: scales[half],
                min: mins.map(|mins| mins[half]),
            };
            let sums = part.sums(simd, words, inputs);
            for (index, input) in inputs.iter().enumerate() {
                values[index] = part.scaled(simd, sums[index], input, values[index]);
                if part.words.end == 8 {
                    let scale = simd.splat(input.scale);
                    totals[index] = simd.pin(simd.mul_add(values[index], scale, totals[index]));
                }
            }
        }
    });
}

/// Adds floating-point weights times the values of `N` tokens to their totals.
#[inline(always)]
pub fn add_floats<S: Simd, const N: usize>(
    simd: S,
    totals: &mut [S::Floats; N],
    columns: impl Fn(usize) -> S::Floats,
    inputs: &[[f32; FLOAT_GROUP]; N],
) {
    // A chain of its own, so that one token's groups do not wait for each other.
    let mut sums = [columns(0); N];
    for (sum, input) in sums.iter_mut().zip(inputs) {
        *sum = simd.mul(*sum, simd.splat(input[0]));
    }
    for index in 1..FLOAT_GROUP {
        let column = columns(index);
        for (sum, input) in sums.iter_mut().zip(inputs) {
            *sum = simd.mul_add(column, simd.splat(input[index]), *sum);
        }
    }
    for (total, sum) in totals.iter_mut().zip(sums) {
        *total = simd.add(*total, sum);
    }
}

impl<S: Simd> Part<S> {
    #[inline(always)]
    fn input_sum(&self, input: &Quantized) -> f32 {
        match self.words.len() {
            8 => input.sum,
            _ => input.half_sums[self.words.start / 4],
        }
    }

    /// The integer sums, as floats that are [`BIAS`] too large.
    #[inline(always)]
    fn sums<const N: usize>(
        &self,
        simd: S,
        words: impl Fn(usize) -> S::Words + Copy,
        inputs: &[Quantized; N],
    ) -> [S::Words; N] {
        let mut sums = [simd.splat_word(BIAS.to_bits()); N];
        if self.centre != 0.0 {
            for (sum, input) in sums.iter_mut().zip(inputs) {
                // Exact, since every term is an integer below 2^24.
                *sum = simd.as_words(simd.splat_mul_add(self.input_sum(input), -self.centre, BIAS));
            }
        }
        self.add_products(simd, &mut sums, words, inputs);
        sums
    }

    /// Scales a sum, and for a second half adds the value of the `first`.
    #[inline(always)]
    fn scaled(&self, simd: S, sum: S::Words, input: &Quantized, first: S::Floats) -> S::Floats {
        let (biased, less_bias) = (simd.as_floats(sum), simd.splat(-BIAS));
        let value = if self.words.start > 0 {
            simd.mul_add(simd.add(biased, less_bias), self.scale, first)
        } else if S::FUSES {
            // Exact too, since no format's scale has more than 18 bits.
            simd.mul_add(biased, self.scale, simd.mul(self.scale, less_bias))
        } else {
            simd.mul(simd.add(biased, less_bias), self.scale)
        };
        match self.min {
            Some(min) => simd.mul_add(min, simd.splat(self.input_sum(input)), value),
            None => value,
        }
    }

    /// The tokens take turns at each word, which is then loaded once, and gives the CPU chains that do
    /// not wait for each other.
    #[inline(always)]
    fn add_products<const N: usize>(
        &self,
        simd: S,
        sums: &mut [S::Words; N],
        words: impl Fn(usize) -> S::Words + Copy,
        inputs: &[Quantized; N],
    ) {
        let mut partials = [simd.open(sums[0]); N];
        for (partial, sum) in partials.iter_mut().zip(&*sums) {
            *partial = simd.open(*sum);
        }
        unrolled!(for word in [0, 1, 2, 3, 4, 5, 6, 7] {
            if self.words.contains(&word) {
                let (weights, done) = (words(word), word + 1);
                let full =
                    done == self.words.end || done.is_multiple_of(S::partial_words(self.bits));
                for ((partial, sum), input) in partials.iter_mut().zip(&mut *sums).zip(inputs) {
                    *partial = simd.add_products(*partial, weights, &input.words, word, self.bits);
                    if full {
                        *sum = simd.close(*sum, *partial);
                        *partial = simd.open(*sum);
                    }
                }
            }
        });
    }
}
