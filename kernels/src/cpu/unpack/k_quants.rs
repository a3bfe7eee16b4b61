//! The formats with blocks of 256 values, whose groups have small scales of their own.
//!
//! ```text
//! Q2_K  scale_and_min_nibbles[16]  pairs[64]  scale:f16  min_scale:f16
//! Q3_K  third_bits[32]  pairs[64]  packed[12]  scale:f16
//! Q4_K  scale:f16  min_scale:f16  packed[12]                  nibbles[128]
//! Q5_K  scale:f16  min_scale:f16  packed[12]  fifth_bits[32]  nibbles[128]
//! Q6_K  nibbles[128]  high_pairs[64]  scales:i8[16]  scale:f16
//! ```

use super::{Block, Group, Scaling, Sink, Unpack, field};
use crate::Format;
use crate::cpu::simd::Simd;
use crate::cpu::unrolled::unrolled;

const NIBBLES: u32 = 0x0f0f_0f0f;
const PAIRS: u32 = 0x0303_0303;

pub struct Q2K;
pub struct Q3K;
pub struct Q4K;
pub struct Q5K;
pub struct Q6K;

impl Unpack for Q2K {
    const FORMAT: Format = Format::Q2_K;

    /// Each 32 bytes of `pairs` hold four groups, the first in the lowest bits.
    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        let simd = block.simd;
        let small_scales = block.four_words(0);
        let both_scales = block.four_words(68)[3];
        let scale = simd.low_f16(both_scales);
        let min_scale = simd.mul(
            simd.low_f16(simd.shift_right(both_scales, 16)),
            simd.splat(-1.0),
        );

        unrolled!(for half in [0, 1] {
            let pairs = block.eight_words(16 + 32 * half);
            unrolled!(for group in [0, 1, 2, 3] {
                let mut words = pairs;
                for word in &mut words {
                    *word = field(simd, *word, 2 * group as u32, PAIRS);
                }
                let small = small_scales[2 * half + group / 2];
                let (mut scales, mut mins) = ([scale; 2], [min_scale; 2]);
                for index in 0..2 {
                    let shift = 8 * (2 * (group % 2) + index) as u32;
                    scales[index] = simd.mul(scale, simd.to_floats(field(simd, small, shift, 0xf)));
                    mins[index] = simd.mul(
                        min_scale,
                        simd.to_floats(field(simd, small, shift + 4, 0xf)),
                    );
                }
                sink.group(Group {
                    words,
                    scaling: Scaling::AffineHalves {
                        bits: 2,
                        scales,
                        mins,
                    },
                });
            });
        });
    }
}

impl Unpack for Q3K {
    const FORMAT: Format = Format::Q3_K;

    /// `pairs` lie as in Q2_K. Bit `g` of a byte of `third_bits` belongs to group `g`.
    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        let simd = block.simd;
        let third_bits = block.eight_words(0);
        let [_, packed @ .., high_pairs] = block.four_words(92);
        let scale = simd.low_f16(simd.shift_right(block.four_words(94)[3], 16));

        unrolled!(for half in [0, 1] {
            let pairs = block.eight_words(32 + 32 * half);
            unrolled!(for group in [0, 1, 2, 3] {
                let mut words = pairs;
                for (word, third) in words.iter_mut().zip(third_bits) {
                    let third = field(simd, third, (4 * half + group) as u32, 0x0101_0101);
                    let low = field(simd, *word, 2 * group as u32, PAIRS);
                    *word = simd.or(low, simd.shift_left(third, 2));
                }
                // Each 16 columns have a scale of 6 bits, with 32 for zero. These are four of them.
                let high = field(simd, high_pairs, (4 * half + group / 2 * 2) as u32, PAIRS);
                let low = field(simd, packed[group / 2], 4 * half as u32, NIBBLES);
                let four = simd.or(low, simd.shift_left(high, 4));
                let mut scales = [scale; 2];
                for (index, scale) in scales.iter_mut().enumerate() {
                    let small = field(simd, four, 8 * (2 * (group % 2) + index) as u32, 0xff);
                    *scale = simd.mul(*scale, simd.add(simd.to_floats(small), simd.splat(-32.0)));
                }
                sink.group(Group {
                    words,
                    scaling: Scaling::CentredHalves { bits: 3, scales },
                });
            });
        });
    }
}

impl Unpack for Q4K {
    const FORMAT: Format = Format::Q4_K;

    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        unpack_affine(&block, None, sink);
    }
}

impl Unpack for Q5K {
    const FORMAT: Format = Format::Q5_K;

    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        unpack_affine(&block, Some(block.eight_words(16)), sink);
    }
}

/// Each 32 bytes of nibbles hold two groups, the first in the low nibbles. Bit `g` of a byte of
/// `fifth_bits` belongs to group `g`.
#[inline(always)]
fn unpack_affine<S: Simd, U: Unpack>(
    block: &Block<S, U>,
    fifth_bits: Option<[S::Words; 8]>,
    sink: &mut impl Sink<S>,
) {
    let simd = block.simd;
    let [both_scales, a, b, c] = block.four_words(0);
    let scale = simd.low_f16(both_scales);
    let min_scale = simd.mul(
        simd.low_f16(simd.shift_right(both_scales, 16)),
        simd.splat(-1.0),
    );
    // Each group has a scale and a minimum of 6 bits. Those of the first four are in the bytes of
    // `a` and `b`; the others take a nibble of `c` and the two bits that `a` or `b` has to spare.
    let scales = [
        field(simd, a, 0, 0x3f3f_3f3f),
        simd.or(field(simd, c, 0, NIBBLES), field(simd, a, 2, 0x3030_3030)),
    ];
    let mins = [
        field(simd, b, 0, 0x3f3f_3f3f),
        simd.or(field(simd, c, 4, NIBBLES), field(simd, b, 2, 0x3030_3030)),
    ];
    let bits = if fifth_bits.is_some() { 5 } else { 4 };

    unrolled!(for pair in [0, 1, 2, 3] {
        let packed = block.eight_words(U::BYTES - 128 + 32 * pair);
        unrolled!(for nibble in [0, 1] {
            let group = 2 * pair + nibble;
            let mut words = packed;
            for (index, word) in words.iter_mut().enumerate() {
                *word = field(simd, *word, 4 * nibble as u32, NIBBLES);
                if let Some(fifth_bits) = &fifth_bits {
                    let fifth = field(simd, fifth_bits[index], group as u32, 0x0101_0101);
                    *word = simd.or(*word, simd.shift_left(fifth, 4));
                }
            }
            let shift = 8 * (group as u32 % 4);
            let scaling = Scaling::Affine {
                bits,
                scale: simd.mul(
                    scale,
                    simd.to_floats(field(simd, scales[group / 4], shift, 0xff)),
                ),
                min: simd.mul(
                    min_scale,
                    simd.to_floats(field(simd, mins[group / 4], shift, 0xff)),
                ),
            };
            sink.group(Group { words, scaling });
        });
    });
}

impl Unpack for Q6K {
    const FORMAT: Format = Format::Q6_K;

    /// Each half of a block is four groups. They take the low nibbles of two runs of 32 bytes and
    /// then the high nibbles, and each takes two bits of every byte of a run of `high_pairs`.
    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        let simd = block.simd;
        let small_scales = block.four_words(192);
        let scale = simd.low_f16(simd.shift_right(block.four_words(194)[3], 16));

        unrolled!(for half in [0, 1] {
            let nibbles = [
                block.eight_words(64 * half),
                block.eight_words(64 * half + 32),
            ];
            let high_pairs = block.eight_words(128 + 32 * half);
            unrolled!(for group in [0, 1, 2, 3] {
                let mut words = nibbles[group % 2];
                for (word, high) in words.iter_mut().zip(high_pairs) {
                    let high = simd.shift_left(field(simd, high, 2 * group as u32, PAIRS), 4);
                    *word = simd.or(field(simd, *word, 4 * (group as u32 / 2), NIBBLES), high);
                }
                let mut scales = [scale; 2];
                for (index, scale) in scales.iter_mut().enumerate() {
                    let byte = (2 * (group % 2) + index) as u32;
                    let on_top = simd.shift_left(small_scales[2 * half + group / 2], 24 - 8 * byte);
                    *scale = simd.mul(*scale, simd.to_floats(simd.shift_right_signed(on_top, 24)));
                }
                sink.group(Group {
                    words,
                    scaling: Scaling::CentredHalves { bits: 6, scales },
                });
            });
        });
    }
}
