//! The formats that store each value by itself.

use super::{Block, Sink, Unpack};
use crate::Format;
use crate::cpu::simd::Simd;
use crate::cpu::unrolled::unrolled;

pub struct F32;
pub struct F16;
#[allow(clippy::upper_case_acronyms)]
pub struct BF16;

impl Unpack for F32 {
    const FORMAT: Format = Format::F32;

    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        let simd = block.simd;
        unrolled!(for part in [0, 1, 2, 3] {
            let mut columns = [simd.splat(0.0); 8];
            for (column, word) in columns.iter_mut().zip(block.eight_words(32 * part)) {
                *column = simd.as_floats(word);
            }
            sink.floats(columns);
        });
    }
}

impl Unpack for F16 {
    const FORMAT: Format = Format::F16;

    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        unpack_halves(block, sink);
    }
}

impl Unpack for BF16 {
    const FORMAT: Format = Format::BF16;

    #[inline(always)]
    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>) {
        unpack_halves(block, sink);
    }
}

/// A word holds two columns. BF16 is the upper half of an F32.
#[inline(always)]
fn unpack_halves<S: Simd, U: Unpack>(block: Block<S, U>, sink: &mut impl Sink<S>) {
    let simd = block.simd;
    unrolled!(for part in [0, 1, 2, 3] {
        let words = block.four_words(16 * part);
        let mut columns = [simd.splat(0.0); 8];
        for (index, column) in columns.iter_mut().enumerate() {
            let half = simd.shift_right(words[index / 2], 16 * (index as u32 % 2));
            *column = match U::FORMAT {
                Format::BF16 => simd.as_floats(simd.shift_left(half, 16)),
                _ => simd.low_f16(half),
            };
        }
        sink.floats(columns);
    });
}
