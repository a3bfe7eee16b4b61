//! The formats whose nibbles choose among 16 unevenly spaced levels.
//!
//! ```text
//! IQ4_NL  scale:f16                                     nibbles[16]
//! IQ4_XS  scale:f16  high_pairs:u16  low_nibbles:u32    nibbles[8][16]
//! MXFP4   exponent:u8                                   nibbles[16]
//! ```
//!
//! Each 16 bytes of nibbles are a group, and lie as in Q4_0.

use super::small_blocks::nibbles;
use super::{Block, Group, Scaling, Sink, Unpack, field};
use crate::Format;
use crate::cpu::simd::Simd;
use crate::cpu::unrolled::unrolled;

const IQ4: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];
/// The floats of four bits, from 0 to 6 and from -0 to -6, doubled and raised by 16. Small unsigned
/// weights multiply faster than signed ones.
const FP4: [i8; 16] = [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];

pub struct Iq4Nl;
pub struct Iq4Xs;
pub struct Mxfp4;

impl Unpack for Iq4Nl {
    const FORMAT: Format = Format::IQ4_NL;

    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        let scale = block.simd.low_f16(block.four_words(0)[0]);
        sink.group(Group {
            words: levels(&block, 2, IQ4),
            scaling: Scaling::Signed { scale },
        });
    }
}

impl Unpack for Iq4Xs {
    const FORMAT: Format = Format::IQ4_XS;

    /// Each group has a scale of 6 bits, with 32 for zero.
    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        let simd = block.simd;
        let [scale_and_high_pairs, low_nibbles, ..] = block.four_words(0);
        let scale = simd.low_f16(scale_and_high_pairs);
        unrolled!(for group in [0, 1, 2, 3, 4, 5, 6, 7] {
            let small = simd.or(
                field(simd, low_nibbles, 4 * group as u32, 0xf),
                field(simd, scale_and_high_pairs, 12 + 2 * group as u32, 0x30),
            );
            let scale = simd.mul(scale, simd.add(simd.to_floats(small), simd.splat(-32.0)));
            sink.group(Group {
                words: levels(&block, 8 + 16 * group, IQ4),
                scaling: Scaling::Signed { scale },
            });
        });
    }
}

impl Unpack for Mxfp4 {
    const FORMAT: Format = Format::MXFP4;

    /// The exponent is that of an F32. The lowest therefore gives zero and not 2^-127, which keeps
    /// blocks of zeros clear of the CPU's slow path for subnormal numbers.
    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        let simd = block.simd;
        let exponent = field(simd, block.four_words(0)[0], 0, 0xff);
        let scale = simd.mul(
            simd.as_floats(simd.shift_left(exponent, 23)),
            simd.splat(0.5),
        );
        sink.group(Group {
            words: levels(&block, 1, FP4),
            scaling: Scaling::Centred { bits: 5, scale },
        });
    }
}

#[inline(always)]
fn levels<S: Simd, U: Unpack>(
    block: &Block<S, U>,
    offset: usize,
    table: [i8; 16],
) -> [S::Words; 8] {
    let mut words = nibbles(block, offset);
    for word in &mut words {
        *word = block.simd.look_up(*word, table);
    }
    words
}
