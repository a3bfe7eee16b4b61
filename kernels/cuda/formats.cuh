// Each tensor format, described once: how a row's share of a unit unpacks into groups.
//
// Weights are rearranged as they are uploaded (src/gpu/weights.rs), and keep their size:
//
//   matrix = band 0, band 1, ...       32 rows each, one for each lane of a warp
//   band   = unit 0, unit 1, ...       a block of 256 columns, four blocks of 32, or 32 floats
//   unit   = piece[..][32 rows]        16 bytes each, and then 8, 4 and 2 for what is left
//
// So every load of a warp takes 512 bytes in a row, and leaves each lane with values of one row.
#pragma once

#include "intrinsics.cuh"

// What a group's `scales` mean.
enum class Scaling {
    None,    // The words are 8 floats. Otherwise they are 32 signed bytes, and a value is:
    Plain,   // x × byte
    Offset,  // x × byte + y
    Halves,  // x × byte for the first 16, and y × byte for the rest
    Minima,  // x × byte, less a minimum for each 16. y holds the bits of `Minima`
};

// An F16, and what it is multiplied by for each half of a group.
struct Minima {
    u32 bits;

    static INLINE Minima of(u16 unit, u32 first, u32 second) { return {unit | first << 16 | second << 24}; }
    INLINE float first() const { return from_half(bits) * float(bits >> 16 & 0xff); }
    INLINE float second() const { return from_half(bits) * float(bits >> 24); }
};

struct Group {
    u32 words[8];
    float2 scales;
};

// One row of a unit, in registers. Every index into it is a constant once loops are unrolled.
template <u32 ROW_BYTES, u32 GROUP_COUNT, Scaling KIND> struct Unit {
    static constexpr u32 BYTES = WARP * ROW_BYTES, GROUPS = GROUP_COUNT;
    static constexpr Scaling SCALING = KIND;
    static constexpr bool QUANTIZED = KIND != Scaling::None;

    u32 raw[(ROW_BYTES + 3) / 4];

    // Weights are read once, so they go past the first cache. Unlike read-only loads, these also
    // stay ahead of a barrier.
    INLINE void load(const u8 *unit) {
        constexpr u32 PIECES = ROW_BYTES / 16, TAIL = ROW_BYTES % 16;
        static_assert(TAIL % 2 == 0);
        const uint4 *pieces = (const uint4 *)unit;
        UNROLL for (u32 i = 0; i < PIECES; i++)
            spread(__ldcg(pieces + lane_id() + i * WARP), raw + 4 * i);
        const u32 *tail = (const u32 *)(pieces + PIECES * WARP);
        if constexpr (TAIL & 8) {
            uint2 pair = __ldcg((const uint2 *)tail + lane_id());
            raw[4 * PIECES] = pair.x, raw[4 * PIECES + 1] = pair.y;
        }
        if constexpr (TAIL & 4) raw[ROW_BYTES / 8 * 2] = __ldcg(tail + TAIL / 8 * 2 * WARP + lane_id());
        if constexpr (TAIL & 2) raw[ROW_BYTES / 4] = __ldcg((const u16 *)(tail + TAIL / 4 * WARP) + lane_id());
    }

    // The `index`th F16 from word `first` on.
    INLINE float half(u32 first, u32 index) const {
        return from_half(raw[first + index / 2] >> index % 2 * 16);
    }
};

constexpr u32 NIBBLES = 0x0f0f0f0f;

// Four blocks of Q4_0, Q4_1, Q5_0 or Q5_1: all their nibbles, then fifth bits, then scales.
template <u32 BITS, bool MINIMUM>
struct SmallBlocks : Unit<4 * (4 * BITS + (MINIMUM ? 4 : 2)), 4, Scaling::Offset> {
    INLINE Group group(u32 g) const {
        Group group;
        UNROLL for (u32 j = 0; j < 8; j++) {
            group.words[j] = this->raw[4 * g + j % 4] >> j / 4 * 4 & NIBBLES;
            // The product moves four neighbouring bits to bit 4 of each byte.
            if constexpr (BITS == 5)
                group.words[j] |= (this->raw[16 + g] >> 4 * j & 15) * 0x02040810 & 0x10101010;
        }
        if constexpr (MINIMUM) {
            group.scales = from_halves(this->raw[4 * BITS + g]);
        } else {
            float scale = this->half(4 * BITS, g);
            group.scales = {scale, scale * -float(1 << (BITS - 1))};
        }
        return group;
    }
};

// Four blocks: all their bytes, then their scales.
struct q8_0 : Unit<136, 4, Scaling::Plain> {
    INLINE Group group(u32 g) const {
        Group group;
        UNROLL for (u32 j = 0; j < 8; j++) group.words[j] = raw[8 * g + j];
        group.scales = {half(32, g), 0.0f};
        return group;
    }
};

// A block as it is in the file: a factor and a minimum for each 16, pairs of bits, two F16.
struct q2_k : Unit<84, 8, Scaling::Minima> {
    INLINE Group group(u32 g) const {
        u32 small = raw[g / 2] >> g % 2 * 16;
        Group group;
        // Two bits times a factor of four still fit a byte, so both halves can share one sum.
        UNROLL for (u32 j = 0; j < 8; j++)
            group.words[j] = (raw[4 + g / 4 * 8 + j] >> g % 4 * 2 & 0x03030303) * (small >> j / 4 * 8 & 15);
        Minima minima = Minima::of(raw[20] >> 16, small >> 4 & 15, small >> 12 & 15);
        group.scales = {half(20, 0), __uint_as_float(minima.bits)};
        return group;
    }
};

// A block as it is in the file: third bits, pairs of low bits, 16 six-bit factors, an F16.
struct q3_k : Unit<110, 8, Scaling::Halves> {
    INLINE Group group(u32 g) const {
        Group group;
        // At the top of a byte, three bits become signed by a flip of the first, at 32 times their
        // value.
        UNROLL for (u32 j = 0; j < 8; j++) {
            u32 low = raw[8 + g / 4 * 8 + j];
            low = g % 4 < 3 ? low << (5 - g % 4 * 2) : low >> 1;
            group.words[j] = (low & 0x60606060) | (~raw[j] << (7 - g) & 0x80808080);
        }
        // The factors too, at four times theirs.
        u32 four = (raw[24 + g / 2 % 2] >> g / 4 * 4 & NIBBLES) << 2 | (raw[26] << (6 - g / 2 * 2) & 0xc0c0c0c0);
        u32 factors = (four ^ 0x80808080) >> g % 2 * 16;
        float scale = half(27, 0) / 128;
        group.scales = {scale * (signed char)factors, scale * (signed char)(factors >> 8)};
        return group;
    }
};

// A block of Q4_K or Q5_K as it is in the file: two F16, 16 six-bit factors, fifth bits, nibbles.
template <u32 BITS> struct KBlock : Unit<16 + 32 * BITS, 8, Scaling::Offset> {
    INLINE Group group(u32 g) const {
        const u32 *raw = this->raw, *nibbles = raw + (BITS == 5 ? 12 : 4) + g / 2 * 8;
        Group group;
        UNROLL for (u32 j = 0; j < 8; j++) {
            group.words[j] = nibbles[j] >> g % 2 * 4 & NIBBLES;
            if constexpr (BITS == 5)
                group.words[j] |= (g < 4 ? raw[4 + j] << (4 - g) : raw[4 + j] >> (g - 4)) & 0x10101010;
        }
        auto factor = [&](u32 which) {
            u32 four = g < 4 ? raw[1 + which] & 0x3f3f3f3f
                             : (raw[3] >> 4 * which & NIBBLES) | (raw[1 + which] >> 2 & 0x30303030);
            return float(four >> g % 4 * 8 & 0xff);
        };
        float2 block = from_halves(raw[0]);
        group.scales = {block.x * factor(0), -block.y * factor(1)};
        return group;
    }
};

// A block as it is in the file: nibbles, pairs of high bits, a signed factor for each 16, an F16.
struct q6_k : Unit<210, 8, Scaling::Halves> {
    INLINE Group group(u32 g) const {
        Group group;
        UNROLL for (u32 j = 0; j < 8; j++) {
            u32 low = raw[g / 4 * 16 + g % 2 * 8 + j], high = raw[32 + g / 4 * 8 + j];
            low = g % 4 < 2 ? low << 2 : low >> 2;
            // At the top of a byte, six bits become signed by a flip of the first, at four times
            // their value. That saves taking 32 from each.
            group.words[j] = (low & 0x3c3c3c3c) | ((high << (6 - g % 4 * 2) & 0xc0c0c0c0) ^ 0x80808080);
        }
        u32 factors = raw[48 + g / 2] >> g % 2 * 16;
        float scale = half(52, 0) / 4;
        group.scales = {scale * (signed char)factors, scale * (signed char)(factors >> 8)};
        return group;
    }
};

// What the 16 values of a nibble stand for.
struct Levels {
    signed char of[16];

    INLINE u32 word(u32 i) const {
        return u8(of[4 * i]) | u8(of[4 * i + 1]) << 8 | u8(of[4 * i + 2]) << 16 | u32(u8(of[4 * i + 3])) << 24;
    }

    // `prmt` chooses among eight bytes, so a nibble's low bits choose in each half of the table, and
    // its top bit between the two. Low nibbles are a group's first 16 columns.
    INLINE Group group(const u32 *nibbles, float scale) const {
        Group group;
        UNROLL for (u32 j = 0; j < 4; j++) {
            u32 within = nibbles[j] & 0x77777777, between = (nibbles[j] >> 1 & 0x44444444) | 0x32103210;
            u32 mixed[2];
            UNROLL for (u32 i = 0; i < 2; i++)
                mixed[i] = pick_bytes(pick_bytes(word(0), word(1), within >> 16 * i),
                                      pick_bytes(word(2), word(3), within >> 16 * i), between >> 16 * i);
            group.words[j] = pick_bytes(mixed[0], mixed[1], 0x6420);
            group.words[j + 4] = pick_bytes(mixed[0], mixed[1], 0x7531);
        }
        group.scales = {scale, 0.0f};
        return group;
    }
};

INLINE Levels iq4_levels() {
    return {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
}

// Four blocks: all their nibbles, then their scales.
struct iq4_nl : Unit<72, 4, Scaling::Plain> {
    INLINE Group group(u32 g) const { return iq4_levels().group(raw + 4 * g, half(16, g)); }
};

// A block as it is in the file: an F16, the high and the low bits of 8 six-bit factors, nibbles.
struct iq4_xs : Unit<136, 8, Scaling::Plain> {
    INLINE Group group(u32 g) const {
        int factor = (raw[1] >> 4 * g & 15) | (raw[0] >> (16 + 2 * g) & 3) << 4;
        return iq4_levels().group(raw + 2 + 4 * g, half(0, 0) * float(factor - 32));
    }
};

// Four blocks: all their nibbles, which are floats of four bits, then their exponents.
struct mxfp4 : Unit<68, 4, Scaling::Plain> {
    INLINE Group group(u32 g) const {
        Levels doubled = {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
        return doubled.group(raw + 4 * g, __uint_as_float((raw[16] >> 8 * g & 0xff) << 23) / 2);
    }
};

enum class Float { F32, F16, BF16 };

template <Float TYPE> struct Floats : Unit<TYPE == Float::F32 ? 128 : 64, 4, Scaling::None> {
    INLINE Group group(u32 g) const {
        Group group = {};
        UNROLL for (u32 j = 0; j < 8; j++) {
            if constexpr (TYPE == Float::F32) group.words[j] = this->raw[8 * g + j];
            if constexpr (TYPE == Float::F16) group.words[j] = __float_as_uint(this->half(4 * g, j));
            if constexpr (TYPE == Float::BF16) {
                u32 pair = this->raw[4 * g + j / 2];
                group.words[j] = j % 2 ? pair & 0xffff0000 : pair << 16;
            }
        }
        return group;
    }
};

using f32 = Floats<Float::F32>;
using f16 = Floats<Float::F16>;
using bf16 = Floats<Float::BF16>;
using q4_0 = SmallBlocks<4, false>;
using q4_1 = SmallBlocks<4, true>;
using q5_0 = SmallBlocks<5, false>;
using q5_1 = SmallBlocks<5, true>;
using q4_k = KBlock<4>;
using q5_k = KBlock<5>;
