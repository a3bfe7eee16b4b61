#version 460
// Moves the kept rows to the front. A thread has one column, so no row is overwritten too soon.

#include "block.glsl"

struct KeepArguments {
    Address rows;
    // The tokens to keep, in rising order.
    Address kept;
    uint count, columns;
};
ARGUMENTS(KeepArguments);

void main() {
    uint column = BLOCK.x * THREADS + THREAD;
    if (column >= a.columns) return;
    Floats rows = Floats(a.rows);
    ROLLED for (uint row = 0; row < a.count; row++)
        rows.at[row * a.columns + column] = rows.at[ReadWords(a.kept).at[row] * a.columns + column];
}
