#version 460
// Matrix products for prompts: bound by arithmetic, so a weight is unpacked once for 64 tokens.
//
// A block has 128 rows and 64 tokens, and goes through the columns four groups at a time. A thread
// has 4 rows by 8 tokens, so 24 loads of 16 bytes from shared memory feed 256 products of words. That
// takes 32 registers of totals, 40 of rows, and 30 KiB of shared memory: two blocks fit on a
// compute unit of AMD's, and one multiplies while the other loads.
//
// Grid: (tiles of tokens, tiles of rows, slices). Tokens come first, so that blocks which run
// together find their weights in the cache. Slices divide the columns when there are too few tiles
// to fill the card; each stores to a matrix of its own, and `add_slices.comp` follows.
//
// With experts the grid is (1, tiles of rows, shares), so that blocks which run together gather the
// same input.

#include "arithmetic.glsl"

const uint ROWS = 128, TOKENS = TILE_TOKENS, CHUNK = 4;

struct TileArguments {
    Address weights, to;
    Packed from;
    Routing routing;
    // As `list_shares.comp` leaves them.
    Address shares;
    uint rows, units_per_slice, outcome;
    Activation activation;
    uint unused;
};
ARGUMENTS(TileArguments);

// [group][side][row or token]
shared uvec4 row_sides[CHUNK * 2 * ROWS], token_sides[CHUNK * 2 * TOKENS];
// [group][row or token]
shared uvec2 row_scales[CHUNK * ROWS], token_scales[CHUNK * TOKENS];

// Token `8 × TEAM + t`, and row `32 × r + LANE`.
float totals[8][4];

void add_staged(uint g) {
    // Every load is at a fixed distance from one of these, and needs no arithmetic of its own.
    uint row = 2 * g * ROWS + LANE, row_scale = g * ROWS + LANE;
    uint own = 2 * g * TOKENS + 8 * TEAM, own_scale = g * TOKENS + 8 * TEAM;
    Group rows[4];
    UNROLL for (uint r = 0; r < 4; r++)
        rows[r] = Group(uvec4[](row_sides[row + 32 * r], row_sides[row + (ROWS + 32 * r)]),
                        row_scales[row_scale + 32 * r]);
    UNROLL for (uint t = 0; t < 8; t++) {
        Group token = Group(uvec4[](token_sides[own + t], token_sides[own + (TOKENS + t)]),
                            token_scales[own_scale + t]);
        UNROLL for (uint r = 0; r < 4; r++) totals[t][r] = add_group(totals[t][r], rows[r], token);
    }
}

// The same for bytes that are multiplied as floats. Those of whole groups would take 128 registers,
// so it goes a word at a time.
void add_staged_by_words(uint g) {
    ROLLED for (uint part = 0; part < PARTS; part++) {
        Sum sums[8][4];
        UNROLL for (uint t = 0; t < 8; t++)
            UNROLL for (uint r = 0; r < 4; r++) sums[t][r] = Sum(0);
        ROLLED for (uint j = part * PART_WORDS; j < (part + 1) * PART_WORDS; j++) {
            uint side = 2 * g + j / 4, weights[4];
            UNROLL for (uint r = 0; r < 4; r++) weights[r] = row_sides[side * ROWS + 32 * r + LANE][j % 4];
            UNROLL for (uint t = 0; t < 8; t++) {
                uint inputs = token_sides[side * TOKENS + 8 * TEAM + t][j % 4];
                UNROLL for (uint r = 0; r < 4; r++) sums[t][r] = add_bytes(sums[t][r], weights[r], inputs);
            }
        }
        vec2 factors[4];
        UNROLL for (uint r = 0; r < 4; r++) factors[r] = row_factors(row_scales[g * ROWS + 32 * r + LANE], part);
        UNROLL for (uint t = 0; t < 8; t++) {
            vec2 token = token_factors(token_scales[g * TOKENS + 8 * TEAM + t], part);
            UNROLL for (uint r = 0; r < 4; r++) totals[t][r] = add_part(totals[t][r], sums[t][r], factors[r], token);
        }
    }
}

void write_out(uint first, uint count, Address to) {
    ROLLED for (uint t = 8 * TEAM; t < min(8 * TEAM + 8, count); t++) {
        uint token = given(a.routing.table) ? ReadWords(a.routing.table).at[first + t] : first + t;
        UNROLL for (uint r = 0; r < 4; r++) {
            uint row = BLOCK.y * ROWS + 32 * r + LANE;
            if (row < a.rows) finish(a.outcome, a.activation, past(to, token, 4 * a.rows), row, totals[0][r]);
            // Moving the rest up keeps them in registers, which an index would not.
            UNROLL for (uint later = 1; later < 8; later++) totals[later - 1][r] = totals[later][r];
        }
    }
}

void main() {
    uint slice = BLOCK.z, first = BLOCK.x * TOKENS, count = min(a.from.tokens - first, TOKENS);
    Address weights = a.weights;
    if (given(a.routing.table)) {
        uvec4 share = ReadPieces(a.shares).at[BLOCK.z];
        weights = past(weights, share.x, a.routing.stride.x);
        slice = 0, first = share.y, count = share.z;
    }
    if (count == 0) return;
    prepare_format();

    // For each chunk, a thread stages two groups of one row and one group of one token. Those past
    // the last band or token repeat it, and are not stored.
    uint groups = a.from.groups, staged_token = first + min(THREAD % TOKENS, count - 1);
    if (given(a.routing.table)) staged_token = ReadWords(a.routing.table).at[staged_token] / a.routing.picks_per_row;
    weights = band_at(weights, groups, min(BLOCK.y * 4 + TEAM % 4, (a.rows - 1) / 32));

    UNROLL for (uint t = 0; t < 8; t++)
        UNROLL for (uint r = 0; r < 4; r++) totals[t][r] = 0.0;
    uint each = min(a.units_per_slice, groups) * 2 * UNIT_PAIRS, end = min((slice + 1) * each, groups);
    ROLLED for (uint start = slice * each; start < end; start += CHUNK) {
        uint pair = THREAD / ROWS, g = THREAD / TOKENS;
        Group rows[] = {unpack(weights, start / 2 + pair, 0), unpack(weights, start / 2 + pair, 1)};
        Group token = packed_group(a.from, min(start + g, groups - 1) * a.from.tokens + staged_token);

        barrier();
        UNROLL for (uint side = 0; side < 2; side++) {
            token_sides[(2 * g + side) * TOKENS + THREAD % TOKENS] = token.sides[side];
            UNROLL for (uint which = 0; which < 2; which++)
                row_sides[(2 * (2 * pair + which) + side) * ROWS + THREAD % ROWS] = rows[which].sides[side];
        }
        if (QUANTIZED) {
            token_scales[THREAD] = token.scales;
            UNROLL for (uint which = 0; which < 2; which++)
                row_scales[(2 * pair + which) * ROWS + THREAD % ROWS] = rows[which].scales;
        }
        barrier();

        ROLLED for (uint staged = 0; staged < min(end - start, CHUNK) && 8 * TEAM < count; staged++) {
            if (QUANTIZED && !HAS_DOT) add_staged_by_words(staged);
            else add_staged(staged);
        }
    }
    write_out(first, count, past(a.to, slice * a.from.tokens, 4 * a.rows));
}
