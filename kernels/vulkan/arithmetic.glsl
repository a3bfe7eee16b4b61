// The arithmetic that joins a group of weights with a group of packed activations.
//
// With DOT, four bytes are multiplied by one instruction. Without it they are multiplied as floats,
// which every card does at its full rate. No sum passes 2^24, so both ways give the same.
#ifndef ARITHMETIC_GLSL
#define ARITHMETIC_GLSL

#include "formats.glsl"
#include "packed.glsl"

#ifdef DOT
#extension GL_EXT_integer_dot_product : require
#define Sum int
const bool HAS_DOT = true;

int add_bytes(int sum, uint weights, uint inputs) { return sum + dotPacked4x8EXT(int(weights), int(inputs)); }
#else
#define Sum float
const bool HAS_DOT = false;

float add_bytes(float sum, uint weights, uint inputs) {
    vec4 left = from_bytes(weights), right = from_bytes(inputs);
    return fma(left.w, right.w, fma(left.z, right.z, fma(left.y, right.y, fma(left.x, right.x, sum))));
}
#endif

// A part is as much of a group as has one scale and one offset.
const uint PARTS = HALVES || MINIMA ? 2 : 1, PART_WORDS = 8 / PARTS;

// The scale and the offset of a part of a row's group.
vec2 row_factors(uvec2 scales, uint part) {
    vec2 plain = uintBitsToFloat(scales);
    if (HALVES) return vec2(part == 0 ? plain.x : plain.y, 0.0);
    if (MINIMA) return vec2(plain.x, -unpackHalf2x16(scales.y).x * float(scales.y >> 16 + 8 * part & 0xffu));
    return plain;
}

// Does what can be done to a token's scales once for all rows.
uvec2 prepared(uvec2 scales) {
    vec2 sums = unpackHalf2x16(scales.y);
    return OFFSET ? uvec2(scales.x, floatBitsToUint(uintBitsToFloat(scales.x) * (sums.x + sums.y))) : scales;
}

// From prepared scales: the scale of a part of a token's group, and the sum of its values.
vec2 token_factors(uvec2 scales, uint part) {
    vec2 plain = uintBitsToFloat(scales);
    return MINIMA ? vec2(plain.x, plain.x * unpackHalf2x16(scales.y >> 16 * part).x) : plain;
}

float add_part(float total, Sum sum, vec2 row, vec2 token) {
    if (OFFSET || MINIMA) return total + fma(row.x * token.x, float(sum), row.y * token.y);
    return fma(row.x * token.x, float(sum), total);
}

// `total` plus the product of one row's group with one token's, whose scales are prepared.
float add_group(float total, Group row, Group token) {
    if (!QUANTIZED) {
        UNROLL for (uint j = 0; j < 8; j++)
            total = fma(uintBitsToFloat(row.sides[j / 4][j % 4]), uintBitsToFloat(token.sides[j / 4][j % 4]), total);
        return total;
    }
    UNROLL for (uint part = 0; part < PARTS; part++) {
        Sum sum = Sum(0);
        UNROLL for (uint i = 0; i < PART_WORDS; i++) {
            uint j = part * PART_WORDS + i;
            sum = add_bytes(sum, row.sides[j / 4][j % 4], token.sides[j / 4][j % 4]);
        }
        total = add_part(total, sum, row_factors(row.scales, part), token_factors(token.scales, part));
    }
    return total;
}

// `place` is `group × tokens + token`.
Group packed_group(Packed from, uint place) {
    ReadPieces sides = ReadPieces(past(from.values, place, 32));
    return Group(uvec4[](sides.at[0], sides.at[1]), QUANTIZED ? prepared(ReadDuos(from.scales).at[place]) : uvec2(0));
}

#endif
