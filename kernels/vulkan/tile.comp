#version 460
// Matrix products for prompts: bound by arithmetic, so a weight is unpacked once for 64 tokens.
//
// A block has 128 rows and 64 tokens, and goes through the columns four groups at a time. A thread
// has 4 rows by 8 tokens, so three 16-byte loads from shared memory feed 32 products of words. That
// takes 64 registers of totals and sums, and 30 KiB of shared memory: two blocks fit on a compute
// unit of AMD's, and one multiplies while the other loads.
//
// Grid: (tiles of tokens, tiles of rows, slices). Tokens come first, so that blocks which run
// together find their weights in the cache. Slices divide the columns when there are too few tiles
// to fill the card; each stores to a matrix of its own, and `add_slices.comp` follows.
//
// With experts the grid is (1, tiles of rows, shares), so that blocks which run together gather the
// same input.

#include "arithmetic.glsl"
#include "packed.glsl"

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

// [group][word][row or token]
shared uint row_words[CHUNK * 8 * ROWS], token_words[CHUNK * 8 * TOKENS];
// [group][row or token]
shared uvec2 row_scales[CHUNK * ROWS], token_scales[CHUNK * TOKENS];

float totals[8][4];

// Multiplies the thread's rows and tokens of one staged group.
void add_group(uint g) {
    uint rows = g * 8 * ROWS + 4 * LANE, tokens = g * 8 * TOKENS + 8 * TEAM;
    if (!QUANTIZED) {
        UNROLL for (uint j = 0; j < 8; j++)
            UNROLL for (uint t = 0; t < 8; t++)
                UNROLL for (uint r = 0; r < 4; r++)
                    totals[t][r] = fma(uintBitsToFloat(row_words[rows + j * ROWS + r]),
                                       uintBitsToFloat(token_words[tokens + j * TOKENS + t]), totals[t][r]);
        return;
    }
    ROLLED for (uint part = 0; part < PARTS; part++) {
        Sum sums[8][4];
        UNROLL for (uint t = 0; t < 8; t++)
            UNROLL for (uint r = 0; r < 4; r++) sums[t][r] = Sum(0);
#ifdef DOT
        UNROLL
#else
        // Unrolled, the floats of all words would be kept, and overflow Intel's registers.
        ROLLED
#endif
        for (uint i = 0; i < PART_WORDS; i++) {
            uint j = part * PART_WORDS + i, weights[4];
            UNROLL for (uint r = 0; r < 4; r++) weights[r] = row_words[rows + j * ROWS + r];
            UNROLL for (uint t = 0; t < 8; t++) {
                uint inputs = token_words[tokens + j * TOKENS + t];
                UNROLL for (uint r = 0; r < 4; r++) sums[t][r] = add_bytes(sums[t][r], weights[r], inputs);
            }
        }
        vec2 factors[4];
        UNROLL for (uint r = 0; r < 4; r++) factors[r] = row_factors(row_scales[g * ROWS + 4 * LANE + r], part);
        UNROLL for (uint t = 0; t < 8; t++) {
            vec2 token = token_factors(token_scales[g * TOKENS + 8 * TEAM + t], part);
            UNROLL for (uint r = 0; r < 4; r++) totals[t][r] = add_part(totals[t][r], sums[t][r], factors[r], token);
        }
    }
}

// Turns the totals round in shared memory, 32 tokens at a time, so that stores are whole lines.
void write_out(uint first, uint count, Address to) {
    ROLLED for (uint done = 0; done < count; done += 32) {
        barrier();
        if (TEAM / 4 == done / 32)
            UNROLL for (uint t = 0; t < 8; t++)
                UNROLL for (uint r = 0; r < 4; r++)
                    row_words[(TEAM % 4 * 8 + t) * ROWS + 4 * LANE + r] = floatBitsToUint(totals[t][r]);
        barrier();
        uint row = BLOCK.y * ROWS + THREAD % ROWS, end = row < a.rows ? min(count - done, 32) : 0;
        ROLLED for (uint t = THREAD / ROWS; t < end; t += THREADS / ROWS) {
            uint token = first + done + t;
            if (given(a.routing.table)) token = ReadWords(a.routing.table).at[token];
            float product = uintBitsToFloat(row_words[t * ROWS + THREAD % ROWS]);
            finish(a.outcome, a.activation, past(to, token, 4 * a.rows), row, product);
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
        uint place = min(start + g, groups - 1) * a.from.tokens + staged_token;
        uvec4 sides[] = {ReadPieces(a.from.values).at[2 * place], ReadPieces(a.from.values).at[2 * place + 1]};
        uvec2 scales = QUANTIZED ? prepared(ReadDuos(a.from.scales).at[place]) : uvec2(0);

        barrier();
        UNROLL for (uint j = 0; j < 8; j++) {
            token_words[(g * 8 + j) * TOKENS + THREAD % TOKENS] = sides[j / 4][j % 4];
            UNROLL for (uint which = 0; which < 2; which++)
                row_words[((2 * pair + which) * 8 + j) * ROWS + THREAD % ROWS] = rows[which].sides[j / 4][j % 4];
        }
        if (QUANTIZED) {
            token_scales[THREAD] = scales;
            UNROLL for (uint which = 0; which < 2; which++)
                row_scales[(2 * pair + which) * ROWS + THREAD % ROWS] = rows[which].scales;
        }
        barrier();

        if (8 * TEAM < count && BLOCK.y * ROWS + 4 * LANE < a.rows)
            ROLLED for (uint staged = 0; staged < min(end - start, CHUNK); staged++) add_group(staged);
    }
    write_out(first, count, past(a.to, slice * a.from.tokens, 4 * a.rows));
}
