#version 460
// Ends a tiled product whose columns were divided. A thread has one result.

#include "packed.glsl"

struct SlicesArguments {
    Address slices, to;
    uint count, values, outcome;
    Activation activation;
    uint unused;
};
ARGUMENTS(SlicesArguments);

void main() {
    uint index = BLOCK.x * THREADS + THREAD;
    if (index >= a.values) return;
    float product = 0.0;
    for (uint slice = 0; slice < a.count; slice++) product += ReadFloats(a.slices).at[slice * a.values + index];
    finish(a.outcome, a.activation, a.to, index, product);
}
