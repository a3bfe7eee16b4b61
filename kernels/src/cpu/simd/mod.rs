//! Instruction sets, one a file, behind one trait.
//!
//! A value of a type that implements [`Simd`] proves that the CPU has its instructions: only
//! detection can make one. Kernels are generic over the trait, so they cannot reach an instruction
//! that the CPU lacks. They must be `#[inline(always)]` all the way up to [`Simd::run`], which is
//! what lets the compiler use those instructions.

#[cfg(target_arch = "x86_64")]
mod avx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod sse;
mod twice;

use half::f16;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
pub use twice::Twice;
#[cfg(target_arch = "x86_64")]
pub use {avx::Avx, avx2::Avx2, avx512::Avx512, sse::Sse};

/// The `bits` of weights that are signed bytes.
pub const SIGNED: u32 = 8;

/// Operations on vectors of [`Self::LANES`] 32-bit lanes. Loads and stores use the start of their
/// slice, and panic if it is too short.
pub trait Simd: Copy + Send + Sync + 'static {
    const LANES: usize;
    /// How many vectors of floats fit in registers.
    const REGISTERS: usize;
    /// The tokens whose integer sums for two vectors of rows are best kept in registers: 2, 4 or 6.
    const TILE_TOKENS: usize;
    /// Whether `mul_add` rounds only once.
    const FUSES: bool;
    /// Whether `add_products` takes each signed weight as 128 more than it is.
    const RAISES_SIGNED: bool = false;

    type Floats: Copy;
    type Words: Copy;
    /// Exact sums of byte products, in whatever form the set's multiplier leaves them.
    type Partial: Copy;

    /// Runs `kernel` with this set's instructions enabled.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, from: &[f32]) -> Self::Floats;
    fn load_f16(self, from: &[f16]) -> Self::Floats;
    fn store(self, vector: Self::Floats, to: &mut [f32]);
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a × b + c`
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Gives `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sum_lanes(self, vector: Self::Floats) -> f32;
    fn max_lane(self, vector: Self::Floats) -> f32;

    /// To the nearest integer, ties to even, for values of less than 2^22.
    fn round(self, vector: Self::Floats) -> Self::Words;
    fn to_floats(self, signed: Self::Words) -> Self::Floats;
    fn as_floats(self, bits: Self::Words) -> Self::Floats;
    fn as_words(self, vector: Self::Floats) -> Self::Words;
    /// Converts the F16 in the low half of each word.
    fn low_f16(self, words: Self::Words) -> Self::Floats;

    fn splat_word(self, word: u32) -> Self::Words;
    /// Stores each word, which must be within ±127, as a byte.
    fn store_bytes(self, words: Self::Words, to: &mut [i8]);
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn mul_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, words: Self::Words, bits: u32) -> Self::Words;
    fn shift_right(self, words: Self::Words, bits: u32) -> Self::Words;
    fn shift_right_signed(self, words: Self::Words, bits: u32) -> Self::Words;
    /// Replaces each byte, which must be below 16, with that entry of `table`.
    fn look_up(self, indices: Self::Words, table: [i8; 16]) -> Self::Words;

    /// Reads 16 bytes of each of `LANES` rows and transposes them: lane `r` of vector `w` is word
    /// `w` of the row that starts at `first + r × stride`.
    ///
    /// # Safety
    /// All those bytes must be readable.
    unsafe fn load_rows(self, first: *const u8, stride: usize) -> [Self::Words; 4];

    /// Starts a partial sum, for [`Self::close`] to add to `sums`. One of 32 bits starts from them.
    fn open(self, sums: Self::Words) -> Self::Partial;
    /// Adds each lane's four bytes of `weights` times the four signed bytes of `inputs[word]`, which
    /// are within ±127. Weights are unsigned and have `bits` bits, unless that is [`SIGNED`].
    fn add_products(
        self,
        partial: Self::Partial,
        weights: Self::Words,
        inputs: &[u32; 8],
        word: usize,
        bits: u32,
    ) -> Self::Partial;
    /// The words whose products a partial sum can take without overflowing: a power of two.
    fn partial_words(bits: u32) -> usize;
    fn close(self, sums: Self::Words, partial: Self::Partial) -> Self::Words;

    /// Changes nothing, but the compiler keeps such calls in the order written and cannot see through
    /// them. Left to itself, it finishes one sum of a tile before it starts the next, and spills the
    /// operands that they share.
    #[inline(always)]
    fn pin(self, vector: Self::Floats) -> Self::Floats {
        vector
    }

    /// `a × b + c` in every lane. Without the pin this becomes a scalar step and a shuffle.
    #[inline(always)]
    fn splat_mul_add(self, a: f32, b: f32, c: f32) -> Self::Floats {
        self.mul_add(self.splat(a), self.splat(b), self.pin(self.splat(c)))
    }

    /// Asks for the cache line at `address`, which need not be valid, ahead of its use. On x86 it
    /// goes to the second level, which can wait for more lines at once than the first.
    fn prefetch(self, address: *const u8);
}

/// Makes the caller's stack frame start on a cache line. The compiler would not do so for spilled
/// vectors alone, and half of them would then straddle two lines.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_stack() {
    #[repr(align(64))]
    struct Line(#[allow(dead_code)] u8);
    std::hint::black_box(&mut Line(0));
}

/// How many sums of two products fit in 16 bits: each is under 2^(bits + 8), or 2^15 if signed.
#[inline(always)]
fn pairs_in_16_bits(bits: u32) -> usize {
    1 << 7_u32.saturating_sub(bits)
}

/// Implements methods that are each one expression of intrinsics which touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

#[cfg(test)]
mod tests {
    use super::*;

    /// Scales are often subnormal, and a value that is not finite must stay so.
    fn widens_every_f16(simd: impl Simd) {
        for bits in 0..=u16::MAX {
            let (half, mut floats) = (f16::from_bits(bits), [0.0; 32]);
            let word = simd.splat_word(0xabcd_0000 | u32::from(bits));
            simd.store(simd.low_f16(word), &mut floats);
            simd.store(simd.load_f16(&[half; 16]), &mut floats[16..]);
            for ours in [floats[0], floats[16]] {
                let same = ours.to_bits() == half.to_f32().to_bits();
                assert!(same || half.is_nan() && !ours.is_finite(), "{bits:#x}");
            }
        }
    }

    #[test]
    fn the_sets_that_convert_f16_themselves_agree_with_the_half_crate() {
        widens_every_f16(Portable);
        #[cfg(target_arch = "x86_64")]
        widens_every_f16(Sse::detect().expect("SSSE3"));
    }
}
