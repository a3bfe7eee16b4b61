// Packing rows that no product has packed.
#ifndef PACK_ROWS_GLSL
#define PACK_ROWS_GLSL

#include "pack.glsl"
#include "sums.glsl"

struct PackArguments {
    Address from;
    // With a gain, the row is divided by its root mean square here and now.
    Packing to;
    uint columns;
    float epsilon;
};

// Norm and quantization in one. Grid: (tokens, runs of 1,024 columns).
void pack_run(PackArguments rows) {
    Address row = past(rows.from, BLOCK.x, 4 * rows.columns);
    float factor = 1.0;
    if (given(rows.to.gain)) {
        float square = 0.0;
        ROLLED for (uint i = THREAD; i < rows.columns / 4; i += THREADS) {
            vec4 values = ReadFloatPieces(row).at[i];
            square += dot(values, values);
        }
        factor = inversesqrt(block_sum(square) / float(rows.columns) + rows.epsilon);
    }
    uint end = min(rows.columns, (BLOCK.y + 1) * 1024);
    ROLLED for (uint first = BLOCK.y * 1024; first < end; first += THREADS) {
        uint column = first + THREAD;
        float value = ReadFloats(row).at[min(column, end - 1)] * factor;
        pack(rows.to, GRID.x, column < end ? column / 32 : NO_GROUP, BLOCK.x, value);
    }
}

#endif
