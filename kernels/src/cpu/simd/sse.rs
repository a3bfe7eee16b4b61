//! SSSE3: Intel since Core 2, every Atom and Celeron of 64 bits, and AMD since Bobcat.

use std::arch::asm;
use std::arch::x86_64::*;

use half::f16;

use super::{SIGNED, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Sse(());

impl Sse {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("ssse3").then_some(Self(()))
    }

    intrinsics! {
        fn add_halves(a: __m128i, b: __m128i) -> __m128i = in_order(_mm_add_epi16(a, b));
        fn pair_products(unsigned: __m128i, signed: __m128i) -> __m128i =
            _mm_maddubs_epi16(unsigned, signed);
        fn signed_pair_products(a: __m128i, b: __m128i) -> __m128i =
            _mm_maddubs_epi16(_mm_abs_epi8(a), _mm_sign_epi8(b, a));
        fn to_bytes(words: __m128i) -> __m128i = {
            let halves = _mm_packs_epi32(words, words);
            _mm_packs_epi16(halves, halves)
        };
        // In half the steps of `low_f16`. It is slow for a subnormal, which attention state seldom has.
        // The second factor overflows just what was not finite.
        fn widen_f16(halves: __m128i) -> __m128 = {
            let placed = _mm_srai_epi32::<3>(_mm_unpacklo_epi16(_mm_setzero_si128(), halves));
            let tiny = _mm_castsi128_ps(_mm_and_si128(placed, _mm_set1_epi32(!0x7000_0000)));
            let [up, down] = [_mm_set1_ps(power_of_two(112)), _mm_set1_ps(power_of_two(-112))];
            _mm_mul_ps(_mm_mul_ps(_mm_mul_ps(tiny, up), up), down)
        };
    }
}

impl Simd for Sse {
    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    const TILE_TOKENS: usize = 4;
    const FUSES: bool = false;

    type Floats = __m128;
    type Words = __m128i;
    type Partial = __m128i;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "ssse3")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves that the CPU has this feature.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m128 = _mm_set1_ps(value);
        fn add(a: __m128, b: __m128) -> __m128 = _mm_add_ps(a, b);
        fn mul(a: __m128, b: __m128) -> __m128 = _mm_mul_ps(a, b);
        fn div(a: __m128, b: __m128) -> __m128 = _mm_div_ps(a, b);
        fn mul_add(a: __m128, b: __m128, c: __m128) -> __m128 = _mm_add_ps(_mm_mul_ps(a, b), c);
        fn max(a: __m128, b: __m128) -> __m128 = _mm_max_ps(a, b);
        fn min(a: __m128, b: __m128) -> __m128 = _mm_min_ps(a, b);
        fn sum_lanes(vector: __m128) -> f32 = {
            let two = _mm_add_ps(vector, _mm_movehl_ps(vector, vector));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn max_lane(vector: __m128) -> f32 = {
            let two = _mm_max_ps(vector, _mm_movehl_ps(vector, vector));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };
        fn pin(vector: __m128) -> __m128 = _mm_castsi128_ps(in_order(_mm_castps_si128(vector)));
        fn round(vector: __m128) -> __m128i = _mm_cvtps_epi32(vector);
        fn to_floats(signed: __m128i) -> __m128 = _mm_cvtepi32_ps(signed);
        fn as_floats(bits: __m128i) -> __m128 = _mm_castsi128_ps(bits);
        // As `halves::widen`.
        fn low_f16(words: __m128i) -> __m128 = {
            let magnitude = _mm_srli_epi32::<4>(_mm_slli_epi32::<17>(words));
            let sign = _mm_slli_epi32::<31>(_mm_srli_epi32::<15>(words));
            let subnormal = _mm_cmplt_epi32(magnitude, _mm_set1_epi32(1 << 23));
            let beyond = _mm_cmpgt_epi32(magnitude, _mm_set1_epi32((31 << 23) - 1));
            let raise = _mm_sub_epi32(_mm_set1_epi32(112 << 23), _mm_slli_epi32::<23>(subnormal));
            let infinite = _mm_and_si128(beyond, _mm_set1_epi32(255 << 23));
            let raised = _mm_or_si128(_mm_add_epi32(magnitude, raise), infinite);
            let excess = _mm_and_ps(_mm_castsi128_ps(subnormal), _mm_set1_ps(power_of_two(-14)));
            _mm_or_ps(_mm_sub_ps(_mm_castsi128_ps(raised), excess), _mm_castsi128_ps(sign))
        };
        fn splat_word(word: u32) -> __m128i = _mm_set1_epi32(word as i32);
        fn and(a: __m128i, b: __m128i) -> __m128i = _mm_and_si128(a, b);
        fn or(a: __m128i, b: __m128i) -> __m128i = _mm_or_si128(a, b);
        fn as_words(vector: __m128) -> __m128i = _mm_castps_si128(vector);
        fn open(_sums: __m128i) -> __m128i = _mm_setzero_si128();
        fn close(sums: __m128i, halves: __m128i) -> __m128i =
            in_order(_mm_add_epi32(sums, _mm_madd_epi16(halves, _mm_set1_epi16(1))));
        fn shift_left(words: __m128i, bits: u32) -> __m128i =
            _mm_sll_epi32(words, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(words: __m128i, bits: u32) -> __m128i =
            _mm_srl_epi32(words, _mm_cvtsi32_si128(bits as i32));
        fn shift_right_signed(words: __m128i, bits: u32) -> __m128i =
            _mm_sra_epi32(words, _mm_cvtsi32_si128(bits as i32));
        fn look_up(indices: __m128i, table: [i8; 16]) -> __m128i =
            _mm_shuffle_epi8(bytemuck::cast(table), indices);
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }

    /// The one instruction for this came after SSSE3, and the compiler uses it where it may.
    #[inline(always)]
    fn mul_words(self, a: __m128i, b: __m128i) -> __m128i {
        let [a, b]: [[u32; 4]; 2] = bytemuck::cast([a, b]);
        bytemuck::cast([0, 1, 2, 3].map(|lane| a[lane].wrapping_mul(b[lane])))
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> __m128 {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..4]))
    }

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> __m128 {
        let halves: u64 = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..4]));
        self.widen_f16(bytemuck::cast([halves, 0]))
    }

    #[inline(always)]
    fn store(self, vector: __m128, to: &mut [f32]) {
        to[..4].copy_from_slice(&bytemuck::cast::<_, [f32; 4]>(vector));
    }

    #[inline(always)]
    fn store_bytes(self, words: __m128i, to: &mut [i8]) {
        to[..4].copy_from_slice(&bytemuck::cast::<_, [i8; 16]>(self.to_bytes(words))[..4]);
    }

    #[inline(always)]
    unsafe fn load_rows(self, first: *const u8, stride: usize) -> [__m128i; 4] {
        // SAFETY: every x86-64 CPU has these instructions, and the caller promises the rows.
        unsafe {
            let row = |index: usize| first.add(index * stride).cast::<__m128i>().read_unaligned();
            let [a, b, c, d] = [row(0), row(1), row(2), row(3)];
            let (low_ab, high_ab) = (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b));
            let (low_cd, high_cd) = (_mm_unpacklo_epi32(c, d), _mm_unpackhi_epi32(c, d));
            [
                _mm_unpacklo_epi64(low_ab, low_cd),
                _mm_unpackhi_epi64(low_ab, low_cd),
                _mm_unpacklo_epi64(high_ab, high_cd),
                _mm_unpackhi_epi64(high_ab, high_cd),
            ]
        }
    }

    /// Unsigned weights of 8 bits would saturate, so a signed weight's sign moves to its input.
    #[inline(always)]
    fn add_products(
        self,
        partial: __m128i,
        weights: __m128i,
        inputs: &[u32; 8],
        word: usize,
        bits: u32,
    ) -> __m128i {
        let inputs = self.splat_word(inputs[word]);
        let products = match bits {
            SIGNED => self.signed_pair_products(weights, inputs),
            _ => self.pair_products(weights, inputs),
        };
        self.add_halves(partial, products)
    }

    #[inline(always)]
    fn partial_words(bits: u32) -> usize {
        super::pairs_in_16_bits(bits)
    }
}

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// See [`Simd::pin`].
#[inline(always)]
fn in_order(mut sum: __m128i) -> __m128i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(xmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}
