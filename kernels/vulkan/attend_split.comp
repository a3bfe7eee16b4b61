#version 460
// Attention for single tokens, split along the context: bound by memory, so keys and values are read
// in whole lines, once for four query heads. Every `vec4` here has a value for each of the four.
//
// A block takes four pages at a time. For their scores, a thread has 4 positions and every 8th value
// of the head. For their values it has 8 values of the head and some of the positions, with a softmax
// of its own, so threads meet again only at the end. `merge_splits.comp` joins the blocks' results.
//
// Grid: (key heads × sets of four query heads, splits, spans).

#include "splits.glsl"

// The size of a head as it is stored.
layout(constant_id = 0) const uint PADDED = 128;

const uint POSITIONS = ROUND_PAGES * PAGE, SLICES = 8;
// The threads that share a position's values, and the positions that are taken side by side.
const uint ACROSS = PADDED / 8, LINES = THREADS / ACROSS;

shared vec4 queries[PADDED], scores[POSITIONS], exchanged[SLICES * POSITIONS];

vec4 sums[8], weight, highest;

void score(Span span, uint head, uint first_page, uint end) {
    uint page = THREAD / 64, slice = THREAD % 64 / 8, size = a.attend.state.size;
    ReadDuos keys = ReadDuos(page_of(a.attend, span, min(first_page + page, end - 1), head, KEYS));
    vec4 dots[4] = vec4[](vec4(0.0), vec4(0.0), vec4(0.0), vec4(0.0));
    ROLLED for (uint first = 0; first < PADDED; first += 32)
        UNROLL for (uint i = 0; i < 32; i += SLICES) {
            // The query's padding is zero, and meets the last key value instead of theirs.
            uint d = first + i + slice;
            vec4 key = from_halves(keys.at[min(d, size - 1) * 8 + THREAD % 8]), query = queries[d];
            UNROLL for (uint p = 0; p < 4; p++) dots[p] += key[p] * query;
        }
    UNROLL for (uint p = 0; p < 4; p++) exchanged[slice * POSITIONS + page * PAGE + THREAD % 8 * 4 + p] = dots[p];
    barrier();
    if (THREAD < POSITIONS) {
        vec4 total = vec4(0.0);
        UNROLL for (uint other = 0; other < SLICES; other++) total += exchanged[other * POSITIONS + THREAD];
        scores[THREAD] = total;
    }
    barrier();
}

// Positions are taken four at a time, so that their loads are under way together.
void weigh(Span span, uint head, uint first_page, uint end) {
    uint start = first_page * PAGE, earliest = max(first_seen(a.attend.state, span.start), start);
    uint last = min(span.start, min(end * PAGE, start + POSITIONS) - 1);
    ROLLED for (uint first = earliest + THREAD / ACROSS; first <= last; first += 4 * LINES) {
        uvec4 loaded[4];
        vec4 own[4], higher = highest;
        UNROLL for (uint i = 0; i < 4; i++) {
            uint position = min(first + i * LINES, last);
            ReadPieces values = ReadPieces(page_of(a.attend, span, position / PAGE, head, VALUES));
            loaded[i] = values.at[position % PAGE * ACROSS + THREAD % ACROSS];
            own[i] = scores[position - start];
            higher = max(higher, own[i]);
        }
        vec4 shrink = exp2(highest - higher);
        highest = higher, weight *= shrink;
        UNROLL for (uint d = 0; d < 8; d++) sums[d] *= shrink;
        UNROLL for (uint i = 0; i < 4; i++) {
            vec4 share = first + i * LINES <= last ? exp2(own[i] - higher) : vec4(0.0);
            weight += share;
            UNROLL for (uint d = 0; d < 8; d++) sums[d] += unpackHalf2x16(loaded[i][d / 2])[d % 2] * share;
        }
    }
}

// Joins the lines, for `count` query heads whose first has the result `first`.
void join(uint first, uint count) {
    uint line = THREAD / ACROSS;
    bool leads = THREAD % ACROSS == 0 && line < LINES;
    barrier();
    if (leads) scores[line] = highest;
    barrier();
    vec4 highest_of_all = highest;
    ROLLED for (uint other = 0; other < LINES; other++) highest_of_all = max(highest_of_all, scores[other]);
    vec4 shrink = exp2(highest - highest_of_all);
    if (leads) scores[POSITIONS / 2 + line] = weight * shrink;

    UNROLL for (uint side = 0; side < 2; side++) {
        UNROLL for (uint d = 0; d < 4; d++) exchanged[4 * THREAD + d] = sums[4 * side + d] * shrink;
        barrier();
        if (THREAD < 4 * ACROSS) {
            uint column = THREAD / 4 * 8 + 4 * side + THREAD % 4;
            vec4 total = vec4(0.0);
            ROLLED for (uint other = 0; other < LINES; other++) total += exchanged[other * 4 * ACROSS + THREAD];
            UNROLL for (uint h = 0; h < 4; h++)
                if (h < count) Floats(a.sums).at[(first + h * a.splits) * PADDED + column] = total[h];
        }
        barrier();
    }
    if (THREAD == 0) {
        vec4 total = vec4(0.0);
        ROLLED for (uint other = 0; other < LINES; other++) total += scores[POSITIONS / 2 + other];
        UNROLL for (uint h = 0; h < 4; h++)
            if (h < count) FloatDuos(a.weights).at[first + h * a.splits] = vec2(highest_of_all[h], total[h]);
    }
}

void main() {
    State state = a.attend.state;
    Span span = span_of(a.attend, BLOCK.z);
    Shares shares = shares_of(span);
    uint first_page = shares.first + BLOCK.y * shares.each;
    uint end = min(first_page + shares.each, shares.first + shares.pages);
    if (first_page >= end) return;

    uint sets = ceil_div(state.group, 4), head = BLOCK.x / sets, skipped = BLOCK.x % sets * 4;
    uint first_query = head * state.group + skipped, count = state.group - skipped;
    ReadFloats source = ReadFloats(past(a.attend.queries, span.first_token, 4 * query_width(state)));
    ROLLED for (uint d = THREAD; d < PADDED; d += THREADS) {
        vec4 query;
        UNROLL for (uint h = 0; h < 4; h++)
            query[h] = source.at[(first_query + min(h, count - 1)) * state.size + min(d, state.size - 1)];
        queries[d] = d < state.size ? query * a.attend.scale : vec4(0.0);
    }
    barrier();

    UNROLL for (uint d = 0; d < 8; d++) sums[d] = vec4(0.0);
    weight = vec4(0.0), highest = vec4(NO_SCORE);
    ROLLED for (uint page = first_page; page < end; page += ROUND_PAGES) {
        score(span, head, page, end);
        if (THREAD / ACROSS < LINES) weigh(span, head, page, end);
    }
    join((BLOCK.z * state.heads * state.group + first_query) * a.splits + BLOCK.y, count);
}
