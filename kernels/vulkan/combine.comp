#version 460
// `Op::Combine`. Every block that shares a run finds its norm for itself, so a run that is
// normalised in place must have only one. Grid: (runs, tokens, blocks for each run).

#include "pack.glsl"
#include "sums.glsl"

// Some values of each token's row, as in src/op.rs.
struct View {
    Address first;
    uint width, run, stride, unused;
};

struct CombineArguments {
    View from;
    // It has no address if there is none.
    View factor;
    // If given, each run is normalised.
    Address gain;
    Address to;
    // Only if runs are whole groups.
    Packing next;
    Activation activation;
    // Whether the factor is the activation of its view, or the sigmoid alone.
    uint activated;
    uint width, run;
    float epsilon, scale, kept;
};
ARGUMENTS(CombineArguments);

// The view may be of the buffer that is being written.
float seen(View view, uint column) {
    return Floats(view.first).at[BLOCK.y * view.width + column / view.run * view.stride + column % view.run];
}

void main() {
    uint token = BLOCK.y, first = BLOCK.x * a.run, count = min(a.run, a.width - first);
    float scale = a.scale;
    if (given(a.gain)) {
        float square = 0.0;
        for (uint i = THREAD; i < count; i += THREADS) {
            float value = seen(a.from, first + i);
            square = fma(value, value, square);
        }
        scale *= inversesqrt(block_sum(square) / float(count) + a.epsilon);
    }
    ROLLED for (uint done = BLOCK.z * THREADS; done < count; done += GRID.z * THREADS) {
        uint i = done + THREAD, column = first + i;
        float value = 0.0;
        if (i < count) {
            value = seen(a.from, column) * scale;
            if (given(a.gain)) value *= ReadFloats(a.gain).at[i];
            if (given(a.factor.first)) {
                float x = seen(a.factor, column);
                value *= a.activated != 0 ? activate(a.activation, x) : times_sigmoid(1.0, x);
            }
            if (a.kept != 0.0) value = fma(a.kept, Floats(a.to).at[token * a.width + column], value);
            Floats(a.to).at[token * a.width + column] = value;
        }
        pack(a.next, GRID.y, i < count ? column / 32 : NO_GROUP, token, value);
    }
}
