#version 460
// Lists an expert's picks. Grid: (experts).

#include "lists.glsl"

void main() {
    if (THREAD == 0) filled = 0;
    barrier();
    ROLLED for (uint pick = THREAD; pick < a.picks; pick += THREADS)
        if (ReadWords(a.experts).at[pick] == BLOCK.x)
            Words(a.lists).at[BLOCK.x * a.tokens + atomicAdd(filled, 1)] = pick;
    barrier();
    if (THREAD == 0) Words(a.lengths).at[BLOCK.x] = filled;
}
