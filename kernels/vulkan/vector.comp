#version 460
// Matrix-vector products, for generation: bound by memory, so each weight is read once, in whole
// 512-byte loads. The input comes from the cache, so the loop has no barrier.
//
// A block has one band of 32 rows, a row to a lane, and its teams take the pairs of groups in turn.
// It ends with 32 neighbouring results in one team, which is a group of the next product's input. So
// the norm's division, the residual, the activation and the next quantization all happen here, and
// nothing runs between two products.
//
// Grid: (sets of TOKENS tokens, bands). With experts, which only the kernel for one token takes, the
// grid is (picks, bands).

#include "arithmetic.glsl"
#include "pack.glsl"

layout(constant_id = 3) const uint TOKENS = 1;

// One of up to three matrices of the same format that share an input.
struct Part {
    Address weights, to;
    uint rows, first_band;
};

struct VectorArguments {
    Part parts[3];
    // A matrix like the only part, whose product gates that part's.
    Address gate;
    Packed from;
    // If given, the input still has to be divided by its root mean square.
    Address squares;
    Packing next;
    Routing routing;
    float epsilon;
    uint outcome;
    Activation activation;
};
ARGUMENTS(VectorArguments);

shared float totals[TOKENS * THREADS], squares[TOKENS * 32];

// Those of every 32nd group from `first` on. Past the last group, the last is repeated.
vec4 four_squares(uint first, uint token, uint groups) {
    vec4 four;
    UNROLL for (uint i = 0; i < 4; i++)
        four[i] = ReadFloats(a.squares).at[min(first + 32 * i, groups - 1) * a.from.tokens + token];
    return four;
}

// The sum of those that are no repeats.
float sum_within(vec4 four, uint first, uint groups) {
    return sum_of(mix(vec4(0.0), four, lessThan(first + uvec4(0, 32, 64, 96), uvec4(groups))));
}

void main() {
    prepare_format();
    Part part = a.parts[0];
    if (BLOCK.y >= a.parts[1].first_band) part = a.parts[1];
    if (BLOCK.y >= a.parts[2].first_band) part = a.parts[2];
    uint band = BLOCK.y - part.first_band, groups = a.from.groups, columns = groups * (QUANTIZED ? 32 : 8);
    // With a gate, odd teams take it and even teams take the part.
    uint gated = uint(given(a.gate));
    Address weights = (TEAM & gated) != 0 ? a.gate : part.weights;
    uint first_token = BLOCK.x * TOKENS, first_input = first_token, outputs = TOKENS == 1 ? GRID.x : a.from.tokens;
    if (TOKENS == 1 && given(a.routing.table)) {
        weights = past(weights, ReadWords(a.routing.table).at[BLOCK.x], a.routing.stride.x);
        first_input /= a.routing.picks_per_row;
    }
    weights = band_at(weights, groups, band);

    // Team `t` finishes token `t`.
    uint token = first_token + TEAM;
    bool finishes = TEAM < TOKENS && token < outputs;
    // The first of these are under way with the first weights.
    bool norms = finishes && given(a.squares);
    vec4 own_squares = norms ? four_squares(LANE, first_input + TEAM, columns / 32) : vec4(0.0);

    float total[TOKENS];
    UNROLL for (uint t = 0; t < TOKENS; t++) total[t] = 0.0;
    ROLLED for (uint pair = TEAM >> gated; 2 * pair < groups; pair += TEAMS >> gated) {
        UNROLL for (uint which = 0; which < 2; which++) {
            Group group = unpack(weights, pair, which);
            // Past the last group the weights are zero, and past the last token nothing is stored.
            uint first_place = min(2 * pair + which, groups - 1) * a.from.tokens;
            UNROLL for (uint t = 0; t < TOKENS; t++) {
                uint place = first_place + min(first_input + t, a.from.tokens - 1);
                total[t] = add_group(total[t], group, packed_group(a.from, place));
            }
        }
    }
    UNROLL for (uint t = 0; t < TOKENS; t++) totals[t * THREADS + THREAD] = total[t];
    if (norms) {
        float square = sum_within(own_squares, LANE, columns / 32);
        ROLLED for (uint first = LANE + 128; first < columns / 32; first += 128)
            square += sum_within(four_squares(first, first_input + TEAM, columns / 32), first, columns / 32);
        squares[THREAD] = square;
    }
    barrier();

    float result = 0.0;
    if (finishes) {
        vec2 sides = vec2(0.0);
        UNROLL for (uint team = 0; team < TEAMS; team++) sides[team % 2] += totals[TEAM * THREADS + team * 32 + LANE];
        if (given(a.squares)) {
            float square = 0.0;
            UNROLL for (uint lane = 0; lane < 32; lane++) square += squares[TEAM * 32 + lane];
            sides *= inversesqrt(square / float(columns) + a.epsilon);
        }
        result = gated != 0 ? sides.x * activate(a.activation, sides.y) : sides.x + sides.y;
        uint row = band * 32 + LANE;
        if (row < part.rows) result = finish(a.outcome, a.activation, part.to, token * part.rows + row, result);
    }
    pack(a.next, outputs, finishes ? band : NO_GROUP, token, result);
}
