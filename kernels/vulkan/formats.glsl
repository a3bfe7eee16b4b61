// Each tensor format, described once: how a row's share of a unit unpacks, two groups at a time.
//
// Weights are rearranged as they are uploaded (src/gpu/weights.rs), and keep their size:
//
//   matrix = band 0, band 1, ...       32 rows each, one for each lane of a team
//   band   = unit 0, unit 1, ...       a block of 256 columns, four blocks of 32, or 32 floats
//   unit   = piece[..][32 rows]        16 bytes each, and then 8, 4 and 2 for what is left
//
// So every load of a team takes 512 bytes in a row. The format is a specialization constant, and
// the driver keeps only its branch.
#ifndef FORMATS_GLSL
#define FORMATS_GLSL

#include "block.glsl"
#include "numbers.glsl"

// In the order of src/format.rs.
const uint F32 = 0, F16 = 1, BF16 = 2, Q4_0 = 3, Q4_1 = 4, Q5_0 = 5, Q5_1 = 6, Q8_0 = 7, Q2_K = 8,
           Q3_K = 9, Q4_K = 10, Q5_K = 11, Q6_K = 12, IQ4_NL = 13, IQ4_XS = 14, MXFP4 = 15;

layout(constant_id = 0) const uint FORMAT = Q4_K;
// Of one row of a unit.
layout(constant_id = 1) const uint ROW_BYTES = 144;
layout(constant_id = 2) const uint UNIT_PAIRS = 4;

const bool QUANTIZED = FORMAT > BF16;
const bool LEVELLED = FORMAT >= IQ4_NL;
// What a group's scales mean. With none of these a value is x × byte.
// x × byte + y
const bool OFFSET = (FORMAT >= Q4_0 && FORMAT <= Q5_1) || FORMAT == Q4_K || FORMAT == Q5_K;
// x × byte for the first 16, and y × byte for the rest
const bool HALVES = FORMAT == Q3_K || FORMAT == Q6_K;
// x × byte, less a minimum for each 16. y holds an F16, and a byte for each half to multiply it by.
const bool MINIMA = FORMAT == Q2_K;

// 32 signed bytes and the bits of their scales, or 8 floats.
struct Group {
    uvec4 sides[2];
    uvec2 scales;
};

// One row of one unit.
struct Row {
    Address unit;
    uint lane;
};

const uint PIECES = ROW_BYTES / 16, NIBBLES = 0x0f0f0f0fu;

uvec4 piece(Row row, uint index) { return ReadPieces(row.unit).at[index * 32 + row.lane]; }

// Words `2 × index` and the next, of the whole pieces or of the 8 bytes after them.
uvec2 duo(Row row, uint index) {
    uint within = index < 2 * PIECES ? 2 * row.lane + index % 2 : row.lane;
    return ReadDuos(row.unit).at[index / 2 * 64 + within];
}

uint word(Row row, uint index) { return ReadWords(row.unit).at[(index / 4 * 32 + row.lane) * 4 + index % 4]; }
uint word_after_pieces(Row row, uint index) { return ReadWords(row.unit).at[PIECES * 128 + 2 * row.lane + index]; }
uint last_word(Row row) { return ReadWords(row.unit).at[ROW_BYTES / 8 * 64 + row.lane]; }

float last_half(Row row) {
    return unpackHalf2x16(ReadWords(row.unit).at[ROW_BYTES / 4 * 32 + row.lane / 2] >> row.lane % 2 * 16).x;
}

uvec2 scales_of(float x, float y) { return floatBitsToUint(vec2(x, y)); }

// Each of these gives group `2 × pair + which`. Loads that both groups of a pair make become one.

Group floats(Row row, uint pair, uint which) {
    uint g = 2 * pair + which;
    if (FORMAT == F32) return Group(uvec4[](piece(row, 2 * g), piece(row, 2 * g + 1)), uvec2(0));
    uvec4 bits = piece(row, g);
    if (FORMAT == F16)
        return Group(uvec4[](floatBitsToUint(from_halves(bits.xy)), floatBitsToUint(from_halves(bits.zw))), uvec2(0));
    uvec4 even = bits << 16, odd = bits & 0xffff0000u;
    return Group(uvec4[](uvec4(even.x, odd.x, even.y, odd.y), uvec4(even.z, odd.z, even.w, odd.w)), uvec2(0));
}

// Four blocks of Q4_0, Q4_1, Q5_0 or Q5_1: all their nibbles, then fifth bits, then scales.
Group small_blocks(Row row, uint pair, uint which) {
    const bool FIVE = FORMAT == Q5_0 || FORMAT == Q5_1;
    Group group;
    UNROLL for (uint side = 0; side < 2; side++) {
        group.sides[side] = piece(row, 2 * pair + which) >> 4 * side & NIBBLES;
        if (FIVE) {
            uvec4 fifths = uvec4(duo(row, 8 + pair)[which]) >> uvec4(0, 4, 8, 12) + 16 * side & 15u;
            // The product moves four neighbouring bits to the foot of each byte. With factors of
            // 24 bits it runs at the full rate.
            group.sides[side] |= (fifths * 0x204081u & 0x01010101u) << 4;
        }
    }
    if (FORMAT == Q4_1 || FORMAT == Q5_1) {
        group.scales = floatBitsToUint(unpackHalf2x16(duo(row, (FIVE ? 10 : 8) + pair)[which]));
    } else {
        float scale = unpackHalf2x16(word_after_pieces(row, pair))[which];
        group.scales = scales_of(scale, scale * (FIVE ? -16.0 : -8.0));
    }
    return group;
}

// Four blocks: all their bytes, then their scales.
Group q8_0(Row row, uint pair, uint which) {
    uint first = 4 * pair + 2 * which;
    float scale = unpackHalf2x16(word_after_pieces(row, pair))[which];
    return Group(uvec4[](piece(row, first), piece(row, first + 1)), scales_of(scale, 0.0));
}

// A block as it is in the file: a factor and a minimum for each 16, pairs of bits, two F16.
Group q2_k(Row row, uint pair, uint which) {
    uint small = word(row, pair) >> 16 * which, shift = pair % 2 * 4 + 2 * which, block = last_word(row);
    Group group;
    // Two bits times a factor of four still fit a byte.
    UNROLL for (uint side = 0; side < 2; side++)
        group.sides[side] = (piece(row, 1 + pair / 2 * 2 + side) >> shift & 0x03030303u) * (small >> 8 * side & 15u);
    group.scales = uvec2(floatBitsToUint(unpackHalf2x16(block).x), block >> 16 | (small << 12 & 0x0f0f0000u));
    return group;
}

// A block as it is in the file: third bits, pairs of low bits, 16 six-bit factors, an F16.
Group q3_k(Row row, uint pair, uint which) {
    uint g = 2 * pair + which;
    Group group;
    // At the top of a byte, three bits become signed by a flip of the first, at 32 times their value.
    UNROLL for (uint side = 0; side < 2; side++)
        group.sides[side] = (piece(row, 2 + pair / 2 * 2 + side) >> g % 4 * 2 & 0x03030303u) << 5 |
                            (~piece(row, side) << 7 - g & 0x80808080u);
    // The factors too, at four times theirs.
    uint four = (word_after_pieces(row, pair % 2) >> pair / 2 * 4 & NIBBLES) << 2 |
                (last_word(row) << 6 - 2 * pair & 0xc0c0c0c0u);
    vec4 scales = from_bytes(four ^ 0x80808080u) * (last_half(row) / 128.0);
    group.scales = floatBitsToUint(which == 0 ? scales.xy : scales.zw);
    return group;
}

// A block of Q4_K or Q5_K as it is in the file: two F16, 16 six-bit factors, fifth bits, nibbles.
Group k_block(Row row, uint pair, uint which) {
    uint g = 2 * pair + which;
    Group group;
    UNROLL for (uint side = 0; side < 2; side++) {
        group.sides[side] = piece(row, (FORMAT == Q5_K ? 3 : 1) + 2 * pair + side) >> 4 * which & NIBBLES;
        if (FORMAT == Q5_K) group.sides[side] |= (piece(row, 1 + side) >> g & 0x01010101u) << 4;
    }
    uvec4 head = piece(row, 0);
    uvec2 late = (head.ww >> uvec2(0, 4) & NIBBLES) | (head.yz >> 2 & 0x30303030u), early = head.yz & 0x3f3f3f3fu;
    vec2 factors = vec2((pair < 2 ? early : late) >> g % 4 * 8 & 0xffu);
    group.scales = floatBitsToUint(unpackHalf2x16(head.x) * factors * vec2(1.0, -1.0));
    return group;
}

// A block as it is in the file: nibbles, pairs of high bits, a signed factor for each 16, an F16.
Group q6_k(Row row, uint pair, uint which) {
    Group group;
    // At the top of a byte, six bits become signed by a flip of the first, at four times their value.
    UNROLL for (uint side = 0; side < 2; side++) {
        uvec4 low = piece(row, pair / 2 * 4 + 2 * which + side) >> pair % 2 * 4 & NIBBLES;
        uvec4 high = piece(row, 8 + pair / 2 * 2 + side) << 6 - pair % 2 * 4 - 2 * which & 0xc0c0c0c0u;
        group.sides[side] = (low << 2 | high) ^ 0x80808080u;
    }
    vec4 scales = from_bytes(word(row, 48 + pair)) * (last_half(row) / 4.0);
    group.scales = floatBitsToUint(which == 0 ? scales.xy : scales.zw);
    return group;
}

// For each byte, what its low nibble stands for, and 16 bits higher its high one. Other formats
// have a stub, of 16 bytes: RADV lays shared arrays end to end, and splits loads that are not aligned.
shared uint levels[LEVELLED ? 256 : 4];

// The whole block calls it before it unpacks anything.
void prepare_format() {
    if (!LEVELLED) return;
    const int IQ4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    const int DOUBLED[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    uint both = 0;
    // Chosen one by one, since a table with an index would be given private memory.
    UNROLL for (uint nibble = 0; nibble < 16; nibble++) {
        uint level = uint(FORMAT == MXFP4 ? DOUBLED[nibble] : IQ4[nibble]) & 0xffu;
        both |= (THREAD % 16 == nibble ? level : 0) | (THREAD / 16 == nibble ? level << 16 : 0);
    }
    levels[THREAD] = both;
    barrier();
}

// Low nibbles are a group's first 16 columns.
Group levelled(uvec4 nibbles, float scale) {
    Group group;
    UNROLL for (uint j = 0; j < 4; j++) {
        uvec4 bytes = uvec4(nibbles[j]) >> uvec4(0, 8, 16, 24) & 0xffu;
        uint first = levels[bytes.x] | levels[bytes.y] << 8, second = levels[bytes.z] | levels[bytes.w] << 8;
        group.sides[0][j] = (first & 0xffffu) | second << 16;
        group.sides[1][j] = first >> 16 | (second & 0xffff0000u);
    }
    group.scales = scales_of(scale, 0.0);
    return group;
}

// Four blocks: all their nibbles, then their scales.
Group iq4_nl(Row row, uint pair, uint which) {
    return levelled(piece(row, 2 * pair + which), unpackHalf2x16(word_after_pieces(row, pair))[which]);
}

// A block as it is in the file: an F16, the high and the low bits of 8 six-bit factors, nibbles.
Group iq4_xs(Row row, uint pair, uint which) {
    uint g = 2 * pair + which;
    uvec2 head = duo(row, 0);
    uint factor = (head.y >> 4 * g & 15u) | (head.x >> 16 + 2 * g & 3u) << 4;
    return levelled(uvec4(duo(row, 2 * g + 1), duo(row, 2 * g + 2)), unpackHalf2x16(head.x).x * (float(factor) - 32.0));
}

// Four blocks: all their nibbles, which are floats of four bits, then their exponents.
Group mxfp4(Row row, uint pair, uint which) {
    uint g = 2 * pair + which;
    return levelled(piece(row, g), uintBitsToFloat((last_word(row) >> 8 * g & 0xffu) << 23) / 2.0);
}

// The start of a band, in a matrix with this many groups in a row.
Address band_at(Address matrix, uint groups, uint band) {
    return past(matrix, band, ceil_div(groups, 2 * UNIT_PAIRS) * 32 * ROW_BYTES);
}

// Group `2 × pair + which` of the lane's row of a band. Past the row's end, a unit holds zeros.
Group unpack(Address band, uint pair, uint which) {
    Row row = Row(past(band, pair / UNIT_PAIRS, 32 * ROW_BYTES), LANE);
    pair %= UNIT_PAIRS;
    if (!QUANTIZED) return floats(row, pair, which);
    if (FORMAT <= Q5_1) return small_blocks(row, pair, which);
    if (FORMAT == Q8_0) return q8_0(row, pair, which);
    if (FORMAT == Q2_K) return q2_k(row, pair, which);
    if (FORMAT == Q3_K) return q3_k(row, pair, which);
    if (FORMAT <= Q5_K) return k_block(row, pair, which);
    if (FORMAT == Q6_K) return q6_k(row, pair, which);
    if (FORMAT == IQ4_NL) return iq4_nl(row, pair, which);
    if (FORMAT == IQ4_XS) return iq4_xs(row, pair, which);
    return mxfp4(row, pair, which);
}

#endif
