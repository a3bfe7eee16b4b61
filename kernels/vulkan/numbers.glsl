// Single numbers. A driver may assume that floats are finite, so whatever must notice one that is
// not looks at its bits.
#ifndef NUMBERS_GLSL
#define NUMBERS_GLSL

const float LOG2_E = 1.4426950408889634;
const uint NAN_BITS = 0x7fc00000u;

uint magnitude_bits(float value) { return floatBitsToUint(value) & 0x7fffffffu; }
bool is_finite(float value) { return magnitude_bits(value) < 0x7f800000u; }

// To the nearest F16, ties to even, as on the CPU. `packHalf2x16` may round towards zero instead,
// and on AMD's cards it does.
uint to_half(float value) {
    uint size = magnitude_bits(value);
    uint bits = (size - 0x38000000u + 0xfffu + (size >> 13 & 1u)) >> 13;
    if (size < 0x38800000u) bits = uint(roundEven(abs(value) * 16777216.0));
    return (floatBitsToUint(value) >> 16 & 0x8000u) | min(bits, 0x7c00u);
}

vec4 from_halves(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }

vec4 from_bytes(uint word) {
    int bytes = int(word);
    return vec4(bitfieldExtract(bytes, 0, 8), bitfieldExtract(bytes, 8, 8), bitfieldExtract(bytes, 16, 8), bytes >> 24);
}

float sum_of(vec4 values) { return (values.x + values.y) + (values.z + values.w); }

float times_sigmoid(float value, float x) { return value / (1.0 + exp2(-LOG2_E * x)); }

// SiLU and GELU are both x × sigmoid(a x + b x³).
struct Activation {
    float a, b;
};

float activate(Activation by, float x) { return times_sigmoid(x, x * fma(x * by.b, x, by.a)); }

#endif
