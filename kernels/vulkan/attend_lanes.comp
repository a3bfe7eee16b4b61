#version 460
// Flash attention for prompts, in F32. A row is one query head of one token, and a block has 32 that
// read the same key head. A team has 4 of them, and every `vec4` here has a value for each.
//
// A block takes four pages at a time. A thread has 4 positions of the scores, and 4 values in each
// 128 of the results: 16 multiply-adds for one load from shared memory and one from the cache. Queries
// and weights take 16 KiB each. Heads of more than 128 do not fit, and their queries are fetched
// again for every four pages, 128 values at a time.
//
// Grid: (tiles of rows, key heads, spans).

#include "pages.glsl"

// The size of a head as it is stored.
layout(constant_id = 0) const uint PADDED = 128;

ARGUMENTS(AttendArguments);

const uint ROWS = 32, POSITIONS = 4 * PAGE, HELD = PADDED < 128 ? PADDED : 128, SLABS = (PADDED + 127) / 128;
// The lanes that share a position's values. A small head leaves enough for more ways than one, which
// take the positions in turn.
const uint ACROSS = HELD / 4, WAYS = 32 / ACROSS;

shared vec4 queries[TEAMS * HELD], exchanged[TEAMS * POSITIONS];

Span span;
uint first_row, earliest, last;
// For each row: where it lies among the queries and the results, and its position.
uvec4 offsets, positions;
vec4 sums[SLABS * 4], weight, highest;

// Rows past the end act as the last token's, and are not stored.
uint token_of(uint row) { return min((first_row + row) / a.state.group, span.tokens - 1); }
bool has(uint row) { return first_row + row < span.tokens * a.state.group; }

void fetch_queries(uint first) {
    ROLLED for (uint d = LANE; d < HELD; d += 32) {
        vec4 query;
        UNROLL for (uint r = 0; r < 4; r++)
            query[r] = ReadFloats(a.queries).at[offsets[r] + min(first + d, a.state.size - 1)];
        queries[TEAM * HELD + d] = query * a.scale;
    }
    barrier();
}

vec4 scores[4];

// For one value of the head, as the thread's four positions have it.
void add_key(uvec2 halves, uint held) {
    vec4 key = from_halves(halves), query = queries[TEAM * HELD + held];
    UNROLL for (uint p = 0; p < 4; p++) scores[p] += key[p] * query;
}

// Here and in `weigh`, whole batches of loads lie at fixed distances from one address, which spares
// four instructions for each. What is left goes one by one.
void score(uint start) {
    uint own_start = start + 4 * LANE;
    Address keys = past(page_of(a, span, min(own_start, last) / PAGE, BLOCK.y, KEYS), LANE % 8, 8);
    UNROLL for (uint p = 0; p < 4; p++) scores[p] = vec4(0.0);
    ROLLED for (uint first = 0; first < a.state.size; first += HELD) {
        if (SLABS > 1) {
            barrier();
            fetch_queries(first);
        }
        uint count = own_start <= last ? min(HELD, a.state.size - first) : 0, done = 0;
        ROLLED for (; done + 8 <= count; done += 8) {
            ReadDuos lines = ReadDuos(past(keys, first + done, 2 * PAGE));
            UNROLL for (uint i = 0; i < 8; i++) add_key(lines.at[8 * i], done + i);
        }
        ROLLED for (; done < count; done++) add_key(ReadDuos(keys).at[8 * (first + done)], done);
    }
}

// Leaves each position's weight in `exchanged`, relative to its row's highest score so far.
void soften(uint start) {
    bvec4 seen[4];
    vec4 higher = highest;
    UNROLL for (uint p = 0; p < 4; p++) {
        UNROLL for (uint r = 0; r < 4; r++) seen[p][r] = sees(a.state, positions[r], start + 4 * LANE + p);
        higher = max(higher, mix(vec4(NO_SCORE), scores[p], seen[p]));
    }
    barrier();
    exchanged[THREAD] = higher;
    barrier();
    ROLLED for (uint lane = 0; lane < 32; lane += 4)
        UNROLL for (uint i = 0; i < 4; i++) higher = max(higher, exchanged[TEAM * 32 + lane + i]);
    barrier();

    vec4 shrink = exp2(highest - higher);
    highest = higher, weight *= shrink;
    UNROLL for (uint i = 0; i < SLABS * 4; i++) sums[i] *= shrink;
    UNROLL for (uint p = 0; p < 4; p++) {
        vec4 share = mix(vec4(0.0), exp2(scores[p] - higher), seen[p]);
        weight += share;
        exchanged[TEAM * POSITIONS + 4 * LANE + p] = share;
    }
    barrier();
}

// `line` starts at the lane's first four values of the position.
void add_value(ReadDuos line, uint skipped, uint position) {
    vec4 share = exchanged[TEAM * POSITIONS + position];
    UNROLL for (uint slab = 0; slab < SLABS; slab++) {
        // Lanes past the end of the last slab repeat the first, and store nothing of it.
        uint place = (slab + 1) * HELD <= PADDED || slab * 32 + LANE < PADDED / 4 ? slab * 32 : 0;
        vec4 value = from_halves(line.at[skipped * (PADDED / 4) + place]);
        UNROLL for (uint d = 0; d < 4; d++) sums[4 * slab + d] += value[d] * share;
    }
}

// What no row sees may be NaN, and is not read.
void weigh(uint start) {
    const uint AT_ONCE = SLABS > 1 ? 2 : 8;
    ROLLED for (uint first = start; first <= min(last, start + POSITIONS - 1); first += PAGE) {
        Address values = past(page_of(a, span, first / PAGE, BLOCK.y, VALUES), LANE % ACROSS, 8);
        uint position = max(first, earliest) + LANE / ACROSS % WAYS, end = min(first + PAGE, last + 1);
        ROLLED for (; position + (AT_ONCE - 1) * WAYS < end; position += AT_ONCE * WAYS) {
            ReadDuos lines = ReadDuos(past(values, position - first, 2 * PADDED));
            UNROLL for (uint i = 0; i < AT_ONCE; i++) add_value(lines, i * WAYS, position - start + i * WAYS);
        }
        ROLLED for (; position < end; position += WAYS)
            add_value(ReadDuos(past(values, position - first, 2 * PADDED)), 0, position - start);
    }
}

void write_out() {
    barrier();
    exchanged[THREAD] = weight;
    barrier();
    vec4 total = vec4(0.0);
    ROLLED for (uint lane = 0; lane < 32; lane++) total += exchanged[TEAM * 32 + lane];
    UNROLL for (uint slab = 0; slab < SLABS; slab++) {
        barrier();
        UNROLL for (uint d = 0; d < 4; d++) exchanged[4 * THREAD + d] = sums[4 * slab + d] / total;
        barrier();
        ROLLED for (uint d = LANE; d < HELD && slab * 128 + d < a.state.size; d += 32) {
            vec4 result = vec4(0.0);
            UNROLL for (uint way = 0; way < WAYS; way++) result += exchanged[TEAM * POSITIONS + way * HELD + d];
            UNROLL for (uint r = 0; r < 4; r++)
                if (has(4 * TEAM + r)) Floats(a.to).at[offsets[r] + slab * 128 + d] = result[r];
        }
    }
}

void main() {
    // The last tiles look furthest back, so they start first.
    span = span_of(a, BLOCK.z), first_row = (GRID.x - 1 - BLOCK.x) * ROWS;
    if (!has(0)) return;
    earliest = first_seen(a.state, span.start + token_of(0)), last = span.start + token_of(ROWS - 1);
    UNROLL for (uint r = 0; r < 4; r++) {
        uint row = 4 * TEAM + r, head = BLOCK.y * a.state.group + (first_row + row) % a.state.group;
        offsets[r] = (span.first_token + token_of(row)) * query_width(a.state) + head * a.state.size;
        positions[r] = span.start + token_of(row);
    }
    if (SLABS == 1) fetch_queries(0);

    UNROLL for (uint i = 0; i < SLABS * 4; i++) sums[i] = vec4(0.0);
    weight = vec4(0.0), highest = vec4(NO_SCORE);
    ROLLED for (uint start = earliest / PAGE * PAGE; start <= last; start += POSITIONS) {
        score(start);
        soften(start);
        weigh(start);
    }
    write_out();
}
