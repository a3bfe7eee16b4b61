#version 460
// The last touches to queries, keys and values, and the writing of attention state, in one launch.
//
// A team has one head of one token, and a lane has pairs of its values: those that turn together.
// New state goes to its frame, and to an outbox from which the host fills its own pages. Keys lie
// there with tokens side by side, as in a page, so that the host copies runs.
//
// Grid: (tokens, sets of four heads). Query heads come first, then any keys, then any values.

#extension GL_EXT_shader_16bit_storage : require
#define THREADS 128u
#include "pages.glsl"
#include "sums.glsl"

REFERENCE(2) writeonly buffer Halves { uint16_t at[]; };

// A row of heads for each token, and what is done to each head. What is not done is zero.
struct Projection {
    Address rows, bias, gain;
    // For each token: the cosine and sine of each pair that turns.
    Address turns;
    uint turned_pairs;
    // Whether a pair that turns lies `turned_pairs` apart.
    uint halves;
    uint normalised;
    float epsilon;
};

struct AppendArguments {
    State state;
    // A layer that reads an earlier layer's state has no rows of keys or values.
    Projection queries, keys, values;
    // For each token: its frame times 32, plus its place in the page.
    Address places;
    // keys[key width][tokens], values[tokens][key width]
    Address outbox;
    // Set if any state is not finite.
    Address alarm;
};
ARGUMENTS(AppendArguments);

// Where the two values of a pair lie in their head.
uvec2 places_of(Projection p, uint pair) {
    return p.halves != 0 && pair < p.turned_pairs ? uvec2(pair, pair + p.turned_pairs) : uvec2(2 * pair, 2 * pair + 1);
}

vec2 both(Address values, uvec2 at) { return vec2(Floats(values).at[at.x], Floats(values).at[at.y]); }

vec2 biased(Projection p, uint row, uint head, uvec2 at) {
    vec2 pair = both(p.rows, row + head * a.state.size + at);
    return given(p.bias) ? pair + both(p.bias, head * a.state.size + at) : pair;
}

void store(uint side, uint head, uvec2 at, vec2 pair) {
    uint token = BLOCK.x, tokens = GRID.x, size = a.state.size, place = ReadWords(a.places).at[token];
    Halves frame = Halves(stored(a.state, place / PAGE, head, side));
    UNROLL for (uint i = 0; i < 2; i++) {
        uint bits = to_half(pair[i]), position = place % PAGE, column = head * size + at[i];
        frame.at[side == KEYS ? at[i] * PAGE + position : position * padded(a.state) + at[i]] = uint16_t(bits);
        uint sent = side == KEYS ? column * tokens + token : (tokens + token) * a.state.heads * size + column;
        Halves(a.outbox).at[sent] = uint16_t(bits);
        if ((bits & 0x7c00u) == 0x7c00u) Words(a.alarm).at[0] = 1;
    }
}

void main() {
    uint head = BLOCK.y * TEAMS + TEAM, heads = a.state.heads * a.state.group, size = a.state.size, side = KEYS;
    bool query = head < heads;
    Projection p = a.queries;
    if (!query) {
        head -= heads, heads = a.state.heads, p = a.keys;
        if (head >= heads) head -= heads, side = VALUES, p = a.values;
    }
    uint row = BLOCK.x * heads * size, pairs = given(p.rows) && head < heads ? size / 2 : 0;

    float factor = 1.0;
    if ((a.queries.normalised | a.keys.normalised | a.values.normalised) != 0) {
        float square = 0.0;
        ROLLED for (uint pair = LANE; pair < pairs; pair += 32) {
            vec2 v = biased(p, row, head, places_of(p, pair));
            square += dot(v, v);
        }
        square = team_sum(square);
        if (p.normalised != 0) factor = inversesqrt(square / float(size) + p.epsilon);
    }
    ROLLED for (uint pair = LANE; pair < pairs; pair += 32) {
        uvec2 at = places_of(p, pair);
        vec2 v = biased(p, row, head, at) * factor;
        if (given(p.gain)) v *= both(p.gain, at);
        if (pair < p.turned_pairs) {
            vec2 turn = ReadFloatDuos(p.turns).at[BLOCK.x * p.turned_pairs + pair];
            v = vec2(v.x * turn.x - v.y * turn.y, v.x * turn.y + v.y * turn.x);
        }
        if (query) {
            UNROLL for (uint i = 0; i < 2; i++) Floats(p.rows).at[row + head * size + at[i]] = v[i];
        } else {
            store(side, head, at, v);
        }
    }
}
