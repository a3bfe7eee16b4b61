//! AVX-512 with VNNI: Intel since Cascade Lake, AMD since Zen 4.

use std::arch::asm;
use std::arch::x86_64::*;

use half::f16;

use super::{SIGNED, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = super::Avx2::<false>::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const TILE_TOKENS: usize = 6;
    const FUSES: bool = true;
    const RAISES_SIGNED: bool = true;

    type Floats = __m512;
    type Words = __m512i;
    type Partial = __m512i;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            super::align_stack();
            kernel()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { enabled(kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn sum_lanes(vector: __m512) -> f32 = _mm512_reduce_add_ps(vector);
        fn max_lane(vector: __m512) -> f32 = _mm512_reduce_max_ps(vector);
        fn pin(vector: __m512) -> __m512 =
            _mm512_castsi512_ps(in_order(_mm512_castps_si512(vector)));
        fn round(vector: __m512) -> __m512i = _mm512_cvtps_epi32(vector);
        fn to_floats(signed: __m512i) -> __m512 = _mm512_cvtepi32_ps(signed);
        fn as_floats(bits: __m512i) -> __m512 = _mm512_castsi512_ps(bits);
        fn low_f16(words: __m512i) -> __m512 = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(words));
        fn splat_word(word: u32) -> __m512i = _mm512_set1_epi32(word as i32);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn as_words(vector: __m512) -> __m512i = _mm512_castps_si512(vector);
        fn mul_words(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        fn shift_left(words: __m512i, bits: u32) -> __m512i =
            _mm512_sllv_epi32(words, _mm512_set1_epi32(bits as i32));
        fn shift_right(words: __m512i, bits: u32) -> __m512i =
            _mm512_srlv_epi32(words, _mm512_set1_epi32(bits as i32));
        fn shift_right_signed(words: __m512i, bits: u32) -> __m512i =
            _mm512_srav_epi32(words, _mm512_set1_epi32(bits as i32));
        fn look_up(indices: __m512i, table: [i8; 16]) -> __m512i =
            _mm512_shuffle_epi8(bytemuck::cast([table; 4]), indices);
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> __m512 {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..16]))
    }

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> __m512 {
        let halves = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..16]));
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { _mm512_cvtph_ps(halves) }
    }

    #[inline(always)]
    fn store(self, vector: __m512, to: &mut [f32]) {
        to[..16].copy_from_slice(&bytemuck::cast::<_, [f32; 16]>(vector));
    }

    #[inline(always)]
    fn store_bytes(self, words: __m512i, to: &mut [i8]) {
        // SAFETY: `self` proves that the CPU has the instruction.
        let bytes = unsafe { _mm512_cvtepi32_epi8(words) };
        to[..16].copy_from_slice(&bytemuck::cast::<_, [i8; 16]>(bytes));
    }

    #[inline(always)]
    unsafe fn load_rows(self, first: *const u8, stride: usize) -> [__m512i; 4] {
        // SAFETY: `self` proves the instructions, and the caller that the rows are readable.
        unsafe {
            // Vector `i` takes rows i, i + 4, i + 8 and i + 12, so that what remains is a 4 × 4
            // transposition within each quarter.
            let mut rows = [_mm512_setzero_si512(); 4];
            for (i, vector) in rows.iter_mut().enumerate() {
                let row = |quarter: usize| {
                    first
                        .add((i + 4 * quarter) * stride)
                        .cast::<__m128i>()
                        .read_unaligned()
                };
                *vector = _mm512_broadcast_i32x4(row(0));
                *vector = _mm512_mask_broadcast_i32x4(*vector, 0x00f0, row(1));
                *vector = _mm512_mask_broadcast_i32x4(*vector, 0x0f00, row(2));
                *vector = _mm512_mask_broadcast_i32x4(*vector, 0xf000, row(3));
            }
            let [a, b, c, d] = rows;
            let (low_ab, high_ab) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (low_cd, high_cd) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                _mm512_unpacklo_epi64(low_ab, low_cd),
                _mm512_unpackhi_epi64(low_ab, low_cd),
                _mm512_unpacklo_epi64(high_ab, high_cd),
                _mm512_unpackhi_epi64(high_ab, high_cd),
            ]
        }
    }

    /// VNNI multiplies unsigned by signed, so signed weights are raised.
    #[inline(always)]
    fn add_products(
        self,
        partial: __m512i,
        weights: __m512i,
        inputs: &[u32; 8],
        word: usize,
        bits: u32,
    ) -> __m512i {
        let raise = self.splat_word(if bits == SIGNED { 0x8080_8080 } else { 0 });
        let inputs = self.splat_word(inputs[word]);
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            in_order(_mm512_dpbusd_epi32(
                partial,
                _mm512_xor_si512(weights, raise),
                inputs,
            ))
        }
    }

    #[inline(always)]
    fn partial_words(_bits: u32) -> usize {
        8
    }

    #[inline(always)]
    fn open(self, sums: __m512i) -> __m512i {
        sums
    }

    #[inline(always)]
    fn close(self, _sums: __m512i, partial: __m512i) -> __m512i {
        partial
    }
}

/// See [`Simd::pin`].
#[inline]
#[target_feature(enable = "avx512f")]
fn in_order(mut sum: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}
