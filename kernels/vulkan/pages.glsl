// Attention state on the card. A frame holds some of this stage's layers of one page, laid out as on
// the host (src/pages.rs), so an upload is a plain copy:
//
//   head = keys[padded size][32 positions], values[32 positions][padded size]
//
// Padding, and positions that no token of a run sees, may hold anything, NaN included. Pages behind
// the window of a run's first token have no frame.
#ifndef PAGES_GLSL
#define PAGES_GLSL

#include "block.glsl"
#include "numbers.glsl"

const uint PAGE = 32;
// The score of what a row does not see. It is finite, since a row may see nothing of its first pages.
const float NO_SCORE = -1e38;

// One layer's part of every frame.
struct State {
    Address first_frame;
    uint frame_values, heads, size;
    // Query heads for each key head.
    uint group;
    // The positions that a token sees, its own included: 2^31 for all.
    uint window;
    uint unused;
};

// A later position wraps round to a great distance.
bool sees(State state, uint position, uint other) { return position - other < state.window; }
uint first_seen(State state, uint position) { return position - min(position, state.window - 1); }
uint padded(State state) { return ceil_div(state.size, 32) * 32; }
uint query_width(State state) { return state.heads * state.group * state.size; }

const uint KEYS = 0, VALUES = 1;

Address stored(State state, uint frame, uint head, uint side) {
    return past(past(state.first_frame, 2 * head + side, 2 * PAGE * padded(state)), frame, 2 * state.frame_values);
}

// Consecutive tokens of one sequence.
struct Span {
    uint first_token, tokens, start;
    // Where the sequence's first page is in the table of frames, or would be if it had a frame: the
    // sum with a page's number wraps round.
    uint frames;
};

struct AttendArguments {
    State state;
    Address queries, to, spans, frames;
    // Times log2(e), so that softmax is in powers of two.
    float scale;
    uint unused;
};

Span span_of(AttendArguments attend, uint index) {
    uvec4 words = ReadPieces(attend.spans).at[index];
    return Span(words.x, words.y, words.z, words.w);
}

Address page_of(AttendArguments attend, Span span, uint page, uint head, uint side) {
    return stored(attend.state, ReadWords(attend.frames).at[span.frames + page], head, side);
}

#endif
