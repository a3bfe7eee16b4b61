#version 460
// A team has one head for a tile of tokens, and a lane four of its channels. Only a run's first tile
// reaches back into the seat, so it can also replace what is there. Grid: (heads / 4, tiles, runs).

#define THREADS 128u
#include "cells.glsl"

const int TILE = 16, MAX_TAPS = 4;

// [token][thread]
shared float squares[TILE * THREADS];

Passage passage;
// In pieces of four: the lane's place in a row, the length of one, and where a cell's recent rows start.
uint own, row, recent;

// Tokens before the run's first are those that the seat remembers.
vec4 mixed(int token) {
    int remembered = int(a.taps) - 1;
    if (token >= 0) return ReadFloatPieces(a.mixed).at[(passage.first_token + token) * row + own];
    if (token < -remembered) return vec4(0.0);
    return FloatPieces(passage.seat).at[recent + (remembered + token) * row + own];
}

void convolve(int first, int end) {
    // Fewer taps are the last of four, after zeros.
    vec4 weights[MAX_TAPS], window[MAX_TAPS];
    UNROLL for (int tap = 0; tap < MAX_TAPS; tap++) {
        int place = tap + int(a.taps) - MAX_TAPS;
        UNROLL for (uint i = 0; i < 4; i++)
            weights[tap][i] = place >= 0 ? ReadFloats(a.weights).at[(4 * own + i) * a.taps + place] : 0.0;
        if (tap > 0) window[tap] = mixed(first + tap - MAX_TAPS);
    }
    ROLLED for (int token = first; token < end; token++) {
        vec4 sum = vec4(0.0);
        UNROLL for (int tap = 0; tap < MAX_TAPS; tap++) {
            window[tap] = tap + 1 < MAX_TAPS ? window[(tap + 1) % MAX_TAPS] : mixed(token);
            sum = fma(window[tap], weights[tap], sum);
        }
        UNROLL for (uint i = 0; i < 4; i++) sum[i] = times_sigmoid(sum[i], sum[i]);
        FloatPieces(a.convolved).at[(passage.first_token + token) * row + own] = sum;
        squares[(token - first) * THREADS + THREAD] = dot(sum, sum);
    }
}

void normalise(int first, int end) {
    ROLLED for (int token = first; token < end; token++) {
        float square = a.epsilon;
        ROLLED for (uint lane = 0; lane < a.size / 4; lane += 8)
            UNROLL for (uint i = 0; i < 8; i++) square += squares[(token - first) * THREADS + TEAM * 32 + lane + i];
        FloatPieces(a.convolved).at[(passage.first_token + token) * row + own] *= inversesqrt(square);
    }
}

// ln(1 + x) for x from 0 to 1, by the series of 2 atanh(x / (2 + x)). A head with a long memory has a
// tiny softplus, which `log` would not resolve.
float log_of_one_plus(float x) {
    float z = x / (2.0 + x), series = 0.0;
    UNROLL for (int power = 15; power > 0; power -= 2) series = fma(series, z * z, 2.0 / float(power));
    return z * series;
}

void open_gates(uint head, uint token) {
    uint at = (passage.first_token + token) * a.value_heads + head;
    float time = ReadFloats(a.alpha).at[at] + ReadFloats(a.bias).at[head];
    float softplus = max(time, 0.0) + log_of_one_plus(exp2(-LOG2_E * abs(time)));
    float lasting = exp2(LOG2_E * ReadFloats(a.decay).at[head] * softplus);
    FloatDuos(a.gates).at[at] = vec2(lasting, times_sigmoid(1.0, ReadFloats(a.beta).at[at]));
}

// Oldest first, so that in the seat no row is replaced before it has been moved.
void remember(Address cell, uint tokens) {
    ROLLED for (uint age = 0; age + 1 < a.taps; age++)
        FloatPieces(cell).at[recent + age * row + own] = mixed(int(tokens + 1 + age) - int(a.taps));
}

void main() {
    passage = passage_of(BLOCK.z);
    int first = int(BLOCK.y) * TILE, end = min(first + TILE, int(passage.tokens));
    if (first >= end) return;
    uint head = BLOCK.x * TEAMS + TEAM;
    own = head * a.size / 4 + LANE, row = channels() / 4, recent = a.value_heads * a.size * a.size / 4;
    bool has_head = head * a.size < channels(), has_channels = has_head && 4 * LANE < a.size;

    if (has_channels) convolve(first, end);
    barrier();
    if (has_channels && head < 2 * a.key_heads) normalise(first, end);
    if (has_head && head >= 2 * a.key_heads && first + LANE < end) open_gates(head - 2 * a.key_heads, first + LANE);

    if (first > 0 || !has_channels) return;
    UNROLL for (uint save = 0; save < MAX_SAVES; save++)
        if (passage.saves[save] != 0) remember(save_at(save), passage.saves[save]);
    remember(passage.seat, passage.tokens);
}
