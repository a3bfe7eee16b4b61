// The gated delta rule of `Op::Recur` takes two launches: `convolve.comp` does all that needs no
// matrix, for many tokens at once, and `recur.comp` carries the matrices through them one by one.
//
// A sequence's state lies in its seat as it does in a snapshot (src/pages.rs), and changes in place:
//
//   cell = matrices[value heads][key][value], recent[taps - 1][channels]
#ifndef CELLS_GLSL
#define CELLS_GLSL

#include "block.glsl"
#include "numbers.glsl"

const uint MAX_SAVES = 4;

struct RecurArguments {
    // This layer's cell in the first seat.
    Address seats;
    // A cell for each save.
    Address saves;
    Address passages, mixed, alpha, beta, weights, decay, bias;
    // What the first kernel leaves for the second: rows like those of `mixed`, and for each token and
    // value head the share of its matrix that lasts and the rate at which it learns.
    Address convolved, gates;
    Address to;
    // Set if any state is not finite.
    Address alarm;
    uint seat_values, cell_values, key_heads, value_heads, size, taps;
    float epsilon;
    uint unused;
};
ARGUMENTS(RecurArguments);

// A run of the batch.
struct Passage {
    uint first_token, tokens;
    Address seat;
    // For each save of the batch: the tokens of this run after which it is made, or 0.
    uvec4 saves;
};

Passage passage_of(uint run) {
    uvec4 words = ReadPieces(a.passages).at[2 * run];
    return Passage(words.x, words.y, past(a.seats, words.z, 4 * a.seat_values), ReadPieces(a.passages).at[2 * run + 1]);
}

uint channels() { return (2 * a.key_heads + a.value_heads) * a.size; }
Address save_at(uint save) { return past(a.saves, save, 4 * a.cell_values); }

#endif
