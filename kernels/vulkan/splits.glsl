// How the context of a single token is dealt out among blocks. The grid does not depend on its length
// or on where the window is, so one recording serves a whole answer.
#ifndef SPLITS_GLSL
#define SPLITS_GLSL

#include "packed.glsl"
#include "pages.glsl"

// Each span is one token.
struct SplitArguments {
    AttendArguments attend;
    // [span][query head][split][padded size]: weighted sums of values.
    Address sums;
    // [span][query head][split]: the highest score, and the sum of weights relative to it.
    Address weights;
    Packing next;
    uint splits, unused;
};
ARGUMENTS(SplitArguments);

const uint ROUND_PAGES = 4;

// A short context leaves the last splits with no pages.
struct Shares {
    uint first, pages, each;
};

Shares shares_of(Span span) {
    uint first = first_seen(a.attend.state, span.start) / PAGE, pages = span.start / PAGE + 1 - first;
    return Shares(first, pages, ceil_div(pages, a.splits * ROUND_PAGES) * ROUND_PAGES);
}

#endif
