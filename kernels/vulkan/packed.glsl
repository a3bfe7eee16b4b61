// Activations, packed for matrix products, and what becomes of a product's results.
//
//   values[group][token]    32 bytes: 32 signed bytes for quantized weights, 8 floats for the rest
//   scales[group][token]    for bytes: their scale, and the sum of each 16 as an F16, which is exact
//
// Bytes are quantized as on the CPU.
#ifndef PACKED_GLSL
#define PACKED_GLSL

#include "block.glsl"
#include "numbers.glsl"

// The input of a product.
struct Packed {
    Address values, scales;
    uint groups, tokens;
};

// How a product finds the matrices of experts, if there is a table. Its results then have a row for
// each pick, as `route.comp` numbers them.
struct Routing {
    // For `vector.comp` each pick's expert, and for `tile.comp` each expert's list of picks.
    Address table;
    // The bytes from one expert's matrix to the next. No allocation is large enough for the high word.
    uvec2 stride;
    // How many picks share each row of the input.
    uint picks_per_row, unused;
};

const uint TILE_TOKENS = 64;

// Where a kernel leaves the input of the next product. What nobody needs has no address.
struct Packing {
    Address bytes, scales, floats, gain;
    // Each group's sum of squares. A kernel that makes 32 values cannot know the size of the whole
    // row, but quantizing ignores size, so the product divides its results instead.
    Address squares;
};

const uint STORE = 0, ADD = 1, GATE = 2;

float finish(uint outcome, Activation activation, Address to, uint index, float product) {
    if (outcome != STORE) {
        float before = Floats(to).at[index];
        product = outcome == ADD ? product + before : product * activate(activation, before);
    }
    Floats(to).at[index] = product;
    return product;
}

#endif
