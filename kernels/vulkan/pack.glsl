// Packing 32 results of a team as a group of the next product's input.
#ifndef PACK_GLSL
#define PACK_GLSL

#include "packed.glsl"

// Teams lie 36 apart, which puts the threads that read them in different banks.
const uint PACK_STRIDE = 36, NO_GROUP = ~0u;
shared float pack_values[TEAMS * PACK_STRIDE], pack_squares[TEAMS * PACK_STRIDE];
shared uint pack_places[TEAMS];

vec4 pack_four(uint word) {
    uint at = THREAD * PACK_STRIDE + 4 * word;
    return vec4(pack_values[at], pack_values[at + 1], pack_values[at + 2], pack_values[at + 3]);
}

void quantize(Packing to, uint place) {
    // Compared as integers, a NaN is the largest and so reaches the scale. The floor keeps the
    // inverse finite.
    uvec4 largest = uvec4(floatBitsToUint(1e-30));
    UNROLL for (uint word = 0; word < 8; word++) largest = max(largest, floatBitsToUint(pack_four(word)) & 0x7fffffffu);
    float scale = uintBitsToFloat(max(max(largest.x, largest.y), max(largest.z, largest.w))) / 127.0;
    float inverse = 1.0 / scale;
    vec2 sums = vec2(0.0);
    UNROLL for (uint side = 0; side < 2; side++) {
        uvec4 words;
        UNROLL for (uint word = 0; word < 4; word++) {
            vec4 rounded = roundEven(pack_four(4 * side + word) * inverse);
            uvec4 bytes = uvec4(ivec4(rounded)) & 0xffu;
            words[word] = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
            sums[side] += sum_of(rounded);
        }
        Pieces(to.bytes).at[2 * place + side] = words;
    }
    Duos(to.scales).at[place] = uvec2(floatBitsToUint(scale), packHalf2x16(sums));
}

// Packs columns `32 × group` onwards of a token, a column to a lane. The whole block calls it, and
// teams that have nothing to pack give NO_GROUP. One thread then quantizes each team's values, which
// costs less than the barriers of doing so together.
void pack(Packing to, uint tokens, uint group, uint token, float value) {
    float square = value * value;
    if (group != NO_GROUP) {
        if (given(to.gain)) value *= ReadFloats(to.gain).at[group * 32 + LANE];
        if (given(to.floats)) Floats(to.floats).at[((group * 4 + LANE / 8) * tokens + token) * 8 + LANE % 8] = value;
    }
    if (!given(to.bytes) && !given(to.squares)) return;

    pack_values[TEAM * PACK_STRIDE + LANE] = value;
    pack_squares[TEAM * PACK_STRIDE + LANE] = square;
    if (LANE == 0) pack_places[TEAM] = group == NO_GROUP ? NO_GROUP : group * tokens + token;
    barrier();
    uint place = THREAD < TEAMS ? pack_places[THREAD] : NO_GROUP;
    if (place != NO_GROUP && given(to.bytes)) quantize(to, place);
    if (place != NO_GROUP && given(to.squares)) {
        float sum = 0.0;
        UNROLL for (uint lane = 0; lane < 32; lane++) sum += pack_squares[THREAD * PACK_STRIDE + lane];
        Floats(to.squares).at[place] = sum;
    }
    barrier();
}

#endif
