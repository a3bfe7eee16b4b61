#version 460
// Cuts the lists into shares, so that a tiled product has few blocks with nothing to do. The shares
// that are left over are empty. Grid: one block.

#include "lists.glsl"
#include "packed.glsl"

void main() {
    if (THREAD == 0) filled = 0;
    barrier();
    ROLLED for (uint expert = THREAD; expert < a.count; expert += THREADS) {
        uint picks = ReadWords(a.lengths).at[expert], share = atomicAdd(filled, ceil_div(picks, TILE_TOKENS));
        ROLLED for (uint done = 0; done < picks; done += TILE_TOKENS)
            Pieces(a.shares).at[share++] = uvec4(expert, expert * a.tokens + done, min(picks - done, TILE_TOKENS), 0);
    }
    barrier();
    ROLLED for (uint share = filled + THREAD; share < a.most_shares; share += THREADS)
        Pieces(a.shares).at[share] = uvec4(0);
}
