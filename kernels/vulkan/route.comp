#version 460
// Chooses a token's experts, and meanwhile packs its row for them.
//
// A pick is one token's use of one expert, and has the number `token × chosen + rank`. The products
// give a row for each pick:
//
//   a few tokens    route, gate and up, down, mix
//   more            route, list_picks, list_shares, gate, up, pack_rows, down, mix
//
// Each thread counts the scores that beat its own, which needs no round for each choice.
// Grid: (tokens, runs of 1,024 columns + 1).

#include "pack_rows.glsl"

const uint MAX_EXPERTS = 1024, MAX_CHOSEN = 32;

struct RouteArguments {
    PackArguments from;
    Address scores;
    // One for each expert, if given.
    Address gains;
    // These two have an entry for each pick.
    Address experts, weights;
    uint count, chosen;
    float scale;
    uint unused;
};
ARGUMENTS(RouteArguments);

const int LOWEST = -0x7fffffff, NOT_FINITE = 0x7fffffff;
// Scores as integers in the same order.
shared int keys[MAX_EXPERTS];
shared uint best[MAX_CHOSEN];
shared float exponents[MAX_CHOSEN];

float score(uint expert) { return ReadFloats(a.scores).at[BLOCK.x * a.count + expert]; }

// What is not finite wins, and then spoils the result. Every rank is still given out once.
int key_of(float score) {
    int size = int(magnitude_bits(score));
    return !is_finite(score) ? NOT_FINITE : floatBitsToInt(score) < 0 ? -size : size;
}

void main() {
    if (BLOCK.y + 1 < GRID.y) {
        pack_run(a.from);
        return;
    }
    uint fours = ceil_div(a.count, 4);
    ROLLED for (uint expert = THREAD; expert < 4 * fours; expert += THREADS)
        keys[expert] = expert < a.count ? key_of(score(expert)) : LOWEST;
    barrier();
    ROLLED for (uint expert = THREAD; expert < a.count; expert += THREADS) {
        int own = keys[expert];
        uint rank = 0;
        ROLLED for (uint four = 0; four < fours; four++)
            UNROLL for (uint i = 0; i < 4; i++) {
                int other = keys[4 * four + i];
                rank += uint(other > own) | (uint(other == own) & uint(4 * four + i < expert));
            }
        if (rank < a.chosen) best[rank] = expert, exponents[rank] = score(expert) * a.scale;
    }
    barrier();
    if (THREAD >= a.chosen) return;

    // The exponents are in order, one way or the other.
    float highest = max(exponents[0], exponents[a.chosen - 1]), all_odds = 0.0;
    ROLLED for (uint rank = 0; rank < a.chosen; rank++) all_odds += exp2(LOG2_E * (exponents[rank] - highest));
    uint expert = best[THREAD], pick = BLOCK.x * a.chosen + THREAD;
    float weight = exp2(LOG2_E * (exponents[THREAD] - highest)) / all_odds;
    if (given(a.gains)) weight *= ReadFloats(a.gains).at[expert];
    Words(a.experts).at[pick] = expert;
    Words(a.weights).at[pick] = keys[expert] == NOT_FINITE ? NAN_BITS : floatBitsToUint(weight);
}
