//! What a group of columns adds to a token's total. Every product takes these steps, in this order,
//! for the group or for each half of it:
//!
//! ```text
//! total += input scale × (weight scale × integer sum + minimum × input sum)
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
    unrolled!(for half in [0, 1] {
        if halves || half == 0 {
            let part = Part {
                words: if halves { 4 * half..4 * half + 4 } else { 0..8 },
                bits,
                centre,
                scale: scales[half],
                min: mins.map(|mins| mins[half]),
            };
            let sum = |input: &Quantized| {
                if halves {
                    input.half_sums[half]
                } else {
                    input.sum
                }
            };
            part.add(simd, totals, words, inputs, sum);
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
    fn add<const N: usize>(
        &self,
        simd: S,
        totals: &mut [S::Floats; N],
        words: impl Fn(usize) -> S::Words + Copy,
        inputs: &[Quantized; N],
        input_sum: impl Fn(&Quantized) -> f32,
    ) {
        let mut sums = [simd.splat_word(BIAS.to_bits()); N];
        if self.centre != 0.0 {
            for (sum, input) in sums.iter_mut().zip(inputs) {
                // Exact, since every term is an integer below 2^24. Without the pin this becomes a
                // scalar step and a shuffle.
                let [excess, bias] = [simd.splat(-self.centre), simd.pin(simd.splat(BIAS))];
                *sum = simd.as_words(simd.mul_add(simd.splat(input_sum(input)), excess, bias));
            }
        }
        self.add_products(simd, &mut sums, words, inputs);

        // Exact too, since no format's scale has more than 18 bits.
        let scaled_bias = simd.mul(self.scale, simd.splat(-BIAS));
        for ((total, sum), input) in totals.iter_mut().zip(sums).zip(inputs) {
            let mut value = if S::FUSES {
                simd.mul_add(simd.as_floats(sum), self.scale, scaled_bias)
            } else {
                simd.mul(simd.add(simd.as_floats(sum), simd.splat(-BIAS)), self.scale)
            };
            if let Some(min) = self.min {
                value = simd.mul_add(min, simd.splat(input_sum(input)), value);
            }
            *total = simd.pin(simd.mul_add(value, simd.splat(input.scale), *total));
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
