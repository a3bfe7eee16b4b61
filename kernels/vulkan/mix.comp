#version 460
// Adds up a token's experts. A thread has one value. Grid: (tokens, runs of THREADS values).

#include "pack.glsl"

struct MixArguments {
    // A row for each pick, and its weight. With no weights the rows are whole sums, from the host.
    Address results, weights, to;
    Packing next;
    uint width, chosen, outcome, unused;
};
ARGUMENTS(MixArguments);

void main() {
    uint token = BLOCK.x, column = BLOCK.y * THREADS + THREAD;
    float sum = 0.0;
    if (column < a.width) {
        for (uint pick = token * a.chosen; pick < (token + 1) * a.chosen; pick++) {
            float weight = given(a.weights) ? ReadFloats(a.weights).at[pick] : 1.0;
            sum = fma(weight, ReadFloats(a.results).at[pick * a.width + column], sum);
        }
        sum = finish(a.outcome, Activation(0.0, 0.0), a.to, token * a.width + column, sum);
    }
    pack(a.next, GRID.x, column < a.width ? column / 32 : NO_GROUP, token, sum);
}
