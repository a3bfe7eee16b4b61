#version 460
// Joins the splits, and packs the result for the next product. A lane has one column, and the teams
// take the splits in turn. Grid: (runs of 32 columns, spans).

#include "pack.glsl"
#include "splits.glsl"

// Each is the highest score, the sum of weights relative to it, and the weighted sum of values.
shared vec3 merged_by[THREADS];

vec3 merge(vec3 ours, vec3 theirs) {
    float higher = max(ours.x, theirs.x);
    return vec3(higher, ours.yz * exp2(ours.x - higher) + theirs.yz * exp2(theirs.x - higher));
}

void main() {
    State state = a.attend.state;
    Span span = span_of(a.attend, BLOCK.y);
    Shares shares = shares_of(span);
    uint column = BLOCK.x * 32 + LANE, used = ceil_div(shares.pages, shares.each);
    uint first = (BLOCK.y * state.heads * state.group + column / state.size) * a.splits;

    vec3 merged = vec3(NO_SCORE, 0.0, 0.0);
    for (uint result = first + TEAM; result < first + used; result += TEAMS) {
        float sum = ReadFloats(a.sums).at[result * padded(state) + column % state.size];
        merged = merge(merged, vec3(ReadFloatDuos(a.weights).at[result], sum));
    }
    merged_by[THREAD] = merged;
    barrier();
    float value = 0.0;
    if (TEAM == 0) {
        ROLLED for (uint team = 1; team < min(used, TEAMS); team++) merged = merge(merged, merged_by[team * 32 + LANE]);
        value = merged.z / merged.y;
        Floats(a.attend.to).at[span.first_token * query_width(state) + column] = value;
    }
    pack(a.next, GRID.y, TEAM == 0 ? BLOCK.x : NO_GROUP, span.first_token, value);
}
