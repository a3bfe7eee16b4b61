//! How each format unpacks, described once for every instruction set.
//!
//! A lane is a row. An unpacker reads the same block of `LANES` rows at once, already transposed
//! into words, and hands its values to a [`Sink`] in column order. So scales are decoded for a
//! whole vector of rows with a few shifts, and a product never needs a sum across lanes.

mod floats;
mod k_quants;
mod levels;
mod small_blocks;

use std::marker::PhantomData;

pub use floats::{BF16, F16, F32};
pub use k_quants::{Q2K, Q3K, Q4K, Q5K, Q6K};
pub use levels::{Iq4Nl, Iq4Xs, Mxfp4};
pub use small_blocks::{Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};

use super::simd::{Portable, Simd};
use crate::Format;

/// Columns in a [`Group`].
pub const GROUP: usize = 32;
/// Columns in one call of [`Sink::floats`].
pub const FLOAT_GROUP: usize = 8;

pub trait Unpack: Sized {
    const FORMAT: Format;
    /// The bytes of one row that one call of `unpack` takes: a block, or 32 plain values.
    const BYTES: usize =
        Self::FORMAT.row_bytes(GROUP.next_multiple_of(Self::FORMAT.block_values()));

    /// How often that calls the sink.
    const GROUPS: usize = match Self::FORMAT.block_values() {
        1 => GROUP / FLOAT_GROUP,
        values => values / GROUP,
    };

    fn unpack<S: Simd>(block: Block<S, Self>, sink: &mut impl Sink<S>);
}

pub trait Sink<S: Simd> {
    /// Takes the next 32 columns of a quantized format.
    fn group(&mut self, group: Group<S>);
    /// Takes the next 8 columns of a floating-point format.
    fn floats(&mut self, columns: [S::Floats; FLOAT_GROUP]);
}

/// 32 columns as small integers, four to a word, and how to make values of them.
pub struct Group<S: Simd> {
    pub words: [S::Words; 8],
    pub scaling: Scaling<S>,
}

#[derive(Clone, Copy)]
pub enum Scaling<S: Simd> {
    /// `scale × q`, for signed bytes.
    Signed { scale: S::Floats },
    /// `scale × (q - 2^(bits - 1))`
    Centred { bits: u32, scale: S::Floats },
    /// The same, with a scale for each 16 columns.
    CentredHalves { bits: u32, scales: [S::Floats; 2] },
    /// `scale × q + min`
    Affine {
        bits: u32,
        scale: S::Floats,
        min: S::Floats,
    },
    /// The same, with a scale and a minimum for each 16 columns.
    AffineHalves {
        bits: u32,
        scales: [S::Floats; 2],
        mins: [S::Floats; 2],
    },
}

/// The value that a centred integer of this many bits has for zero.
#[inline(always)]
pub fn centre(bits: u32) -> f32 {
    (1 << (bits - 1)) as f32
}

/// Evaluates `$body` with `$unpack` naming the unpacker of a [`Format`].
macro_rules! with_unpacker {
    ($format:expr, $unpack:ident => $body:expr) => {
        with_unpacker!($format, $unpack, $body; F32 F32, F16 F16, BF16 BF16, Q4_0 Q4_0, Q4_1 Q4_1,
            Q5_0 Q5_0, Q5_1 Q5_1, Q8_0 Q8_0, Q2_K Q2K, Q3_K Q3K, Q4_K Q4K, Q5_K Q5K, Q6_K Q6K,
            IQ4_NL Iq4Nl, IQ4_XS Iq4Xs, MXFP4 Mxfp4)
    };
    ($format:expr, $unpack:ident, $body:expr; $($variant:ident $unpacker:ident),*) => {
        match $format {
            $($crate::Format::$variant => {
                type $unpack = $crate::cpu::unpack::$unpacker;
                $body
            })*
        }
    };
}
pub(crate) use with_unpacker;

/// One block of each of `LANES` rows.
pub struct Block<'a, S, U> {
    pub simd: S,
    first: *const u8,
    stride: usize,
    rows: PhantomData<(&'a [u8], U)>,
}

impl<'a, S: Simd, U: Unpack> Block<'a, S, U> {
    /// The block at the start of `rows`, which are `stride` bytes apart.
    #[inline(always)]
    pub fn new(simd: S, rows: &'a [u8], stride: usize) -> Self {
        assert!((S::LANES - 1) * stride + U::BYTES <= rows.len());
        Self {
            simd,
            first: rows.as_ptr(),
            stride,
            rows: PhantomData,
        }
    }

    /// The 16 bytes at `offset`, as four words.
    #[inline(always)]
    fn four_words(&self, offset: usize) -> [S::Words; 4] {
        assert!(offset + 16 <= U::BYTES);
        // SAFETY: `new` checked that every row has `U::BYTES` bytes, and these are among them.
        unsafe { self.simd.load_rows(self.first.add(offset), self.stride) }
    }

    /// The 32 bytes at `offset`, as eight words.
    #[inline(always)]
    fn eight_words(&self, offset: usize) -> [S::Words; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.four_words(offset), self.four_words(offset + 16));
        [a, b, c, d, e, f, g, h]
    }
}

/// `(words >> shift) & mask`
#[inline(always)]
fn field<S: Simd>(simd: S, words: S::Words, shift: u32, mask: u32) -> S::Words {
    simd.and(simd.shift_right(words, shift), simd.splat_word(mask))
}

/// Converts one row to floats.
pub fn dequantize(format: Format, row: &[u8], to: &mut [f32]) {
    struct Values<'a>(std::slice::IterMut<'a, f32>);

    impl Sink<Portable> for Values<'_> {
        fn group(&mut self, group: Group<Portable>) {
            let bytes = group
                .words
                .into_iter()
                .flat_map(|word| word[0].to_le_bytes());
            for ((column, byte), value) in bytes.enumerate().zip(&mut self.0) {
                let q = f32::from(byte as i8);
                *value = match group.scaling {
                    Scaling::Signed { scale } => scale[0] * q,
                    Scaling::Centred { bits, scale } => scale[0] * (q - centre(bits)),
                    Scaling::CentredHalves { bits, scales } => {
                        scales[column / 16][0] * (q - centre(bits))
                    }
                    Scaling::Affine { scale, min, .. } => scale[0] * q + min[0],
                    Scaling::AffineHalves { scales, mins, .. } => {
                        scales[column / 16][0] * q + mins[column / 16][0]
                    }
                };
            }
        }

        fn floats(&mut self, columns: [[f32; 4]; FLOAT_GROUP]) {
            for (column, value) in columns.into_iter().zip(&mut self.0) {
                *value = column[0];
            }
        }
    }

    let mut values = Values(to.iter_mut());
    with_unpacker!(format, U => for block in row.chunks(U::BYTES) {
        // Floats are unpacked 32 at a time, and a vector of them may have any length.
        let padded;
        let block = if block.len() < U::BYTES {
            padded = [block, &vec![0; U::BYTES - block.len()]].concat();
            &padded
        } else {
            block
        };
        // With no stride, every lane reads the same row.
        U::unpack(Block::new(Portable, block, 0), &mut values);
    });
}
