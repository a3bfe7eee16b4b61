#version 460
// A matrix's columns do not depend on each other, so a block keeps 32 of them in registers for the
// whole run: a lane has a column, and a team an eighth of the rows.
//
// What the changed matrix recalls for the query follows from what the old one does, and from the
// product of query and key. So the teams meet only once for each token.
//
// Grid: (size / 32, value heads, runs).

#include "cells.glsl"

layout(constant_id = 0) const uint SIZE = 128;
// In pieces of four.
const uint ROWS = SIZE / 32;

// For two tokens in turn: key · M, query · M, and query · key, over each team's rows.
shared vec3 recalled[2 * THREADS];

vec4 matrix[ROWS];

uint place_of(uint piece, uint i) {
    return (BLOCK.y * SIZE + (TEAM * ROWS + piece) * 4 + i) * SIZE + BLOCK.x * 32 + LANE;
}

void store(Address cell) {
    UNROLL for (uint piece = 0; piece < ROWS; piece++)
        UNROLL for (uint i = 0; i < 4; i++) Floats(cell).at[place_of(piece, i)] = matrix[piece][i];
}

void main() {
    Passage passage = passage_of(BLOCK.z);
    uint head = BLOCK.y, column = BLOCK.x * 32 + LANE;
    uint first_query = head % a.key_heads * SIZE / 4 + TEAM * ROWS, first_key = first_query + a.key_heads * SIZE / 4;
    UNROLL for (uint piece = 0; piece < ROWS; piece++)
        UNROLL for (uint i = 0; i < 4; i++) matrix[piece][i] = Floats(passage.seat).at[place_of(piece, i)];

    ROLLED for (uint done = 1; done <= passage.tokens; done++) {
        uint token = passage.first_token + done - 1;
        Address row = past(a.convolved, token, 4 * channels());
        float value = ReadFloats(row).at[(2 * a.key_heads + head) * SIZE + column];
        vec2 gate = ReadFloatDuos(a.gates).at[token * a.value_heads + head];
        vec4 key[ROWS];
        vec3 sums = vec3(0.0);
        UNROLL for (uint piece = 0; piece < ROWS; piece++) {
            vec4 query = ReadFloatPieces(row).at[first_query + piece];
            key[piece] = ReadFloatPieces(row).at[first_key + piece];
            sums += vec3(dot(key[piece], matrix[piece]), dot(query, matrix[piece]), dot(query, key[piece]));
        }
        recalled[done % 2 * THREADS + THREAD] = sums;
        barrier();
        sums = vec3(0.0);
        UNROLL for (uint team = 0; team < TEAMS; team++) sums += recalled[done % 2 * THREADS + team * 32 + LANE];

        float change = gate.y * fma(-gate.x, sums.x, value);
        UNROLL for (uint piece = 0; piece < ROWS; piece++) matrix[piece] = key[piece] * change + gate.x * matrix[piece];
        if (TEAM == 0)
            Floats(a.to).at[(token * a.value_heads + head) * SIZE + column] =
                fma(sums.z, change, gate.x * sums.y) * inversesqrt(float(SIZE));

        uint due = MAX_SAVES;
        UNROLL for (uint save = 0; save < MAX_SAVES; save++) due = passage.saves[save] == done ? save : due;
        if (due < MAX_SAVES) store(save_at(due));
    }
    store(passage.seat);

    // A value that is not finite stays so, and so is still there at the end.
    bool finite = true;
    UNROLL for (uint piece = 0; piece < ROWS; piece++)
        UNROLL for (uint i = 0; i < 4; i++) finite = finite && is_finite(matrix[piece][i]);
    if (!finite) Words(a.alarm).at[0] = 1;
}
