// Sums across threads. Every thread of the block must call them, and a shader calls only one, once.
#ifndef SUMS_GLSL
#define SUMS_GLSL

#include "block.glsl"

shared float terms[THREADS], subtotals[16];

float team_sum(float value) {
    terms[THREAD] = value;
    barrier();
    float sum = 0.0;
    UNROLL for (uint lane = 0; lane < 32; lane++) sum += terms[TEAM * 32 + lane];
    return sum;
}

float block_sum(float value) {
    terms[THREAD] = value;
    barrier();
    if (THREAD < 16) {
        float subtotal = 0.0;
        UNROLL for (uint i = 0; i < THREADS; i += 16) subtotal += terms[i + THREAD];
        subtotals[THREAD] = subtotal;
    }
    barrier();
    float sum = 0.0;
    UNROLL for (uint i = 0; i < 16; i++) sum += subtotals[i];
    return sum;
}

#endif
