//! F16 to and from F32, in plain arithmetic that the compiler can put in vectors. The `half` crate
//! asks the CPU what it can do, and a virtual machine may answer wrongly.

use half::f16;

/// What F32's exponent has more than F16's, in its place.
const REBIAS: u32 = 112 << 23;
/// F16's smallest normal value, as an F32.
const SMALLEST_NORMAL: u32 = 113 << 23;
const INFINITY: u32 = 255 << 23;

/// Converts the F16 in the low half of `word`. Weights' scales are often subnormal in F16, so no step
/// makes a subnormal F32, which costs an old CPU over a hundred cycles.
#[inline(always)]
pub fn widen(word: u32) -> f32 {
    let magnitude = (word & 0x7fff) << 13;
    let bits = match magnitude >> 23 {
        0 => (f32::from_bits(magnitude + SMALLEST_NORMAL) - f32::from_bits(SMALLEST_NORMAL))
            .to_bits(),
        31 => magnitude | INFINITY,
        _ => magnitude + REBIAS,
    };
    f32::from_bits(bits | (word & 0x8000) << 16)
}

/// To the nearest, ties to even.
#[inline(always)]
pub fn narrow(value: f32) -> f16 {
    let magnitude = value.abs().to_bits();
    let bits = if magnitude < SMALLEST_NORMAL {
        // The last bit of one half is worth as much as that of a subnormal F16.
        (value.abs() + 0.5)
            .to_bits()
            .wrapping_sub(0.5_f32.to_bits())
    } else if magnitude <= INFINITY {
        ((magnitude - REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13).min(0x7c00)
    } else {
        0x7e00
    };
    f16::from_bits((bits | value.to_bits() >> 16 & 0x8000) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_at_and_beside_every_tie_narrow_as_the_half_crate_says() {
        for tie in (0..=u32::MAX).step_by(1 << 12) {
            for value in [tie.wrapping_sub(1), tie, tie + 1].map(f32::from_bits) {
                let (ours, theirs) = (narrow(value), f16::from_f32(value));
                let same = ours.to_bits() == theirs.to_bits();
                assert!(same || ours.is_nan() && theirs.is_nan(), "{value:e}");
            }
        }
    }
}
