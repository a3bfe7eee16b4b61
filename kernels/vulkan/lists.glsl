// Each expert's picks. No row is moved to be sorted: a tile gathers its rows by their numbers. Lists
// and shares come in any order, which changes no result, since every pick has a row of its own.
#ifndef LISTS_GLSL
#define LISTS_GLSL

#include "block.glsl"

struct ListArguments {
    // For each pick.
    Address experts;
    // For each expert: room for a pick of every token, and how many there are.
    Address lists, lengths;
    // Each is up to a tile of one expert's picks: the expert, where in the lists they start, how many
    // they are, and a word of padding.
    Address shares;
    uint count, tokens, picks, most_shares;
};
ARGUMENTS(ListArguments);

shared uint filled;

#endif
