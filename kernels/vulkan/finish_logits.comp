#version 460
// The scale and the cap of logits. A thread has one.

#include "block.glsl"
#include "numbers.glsl"

struct LogitsArguments {
    Address logits;
    uint values;
    float scale;
    // Zero if there is none.
    float cap;
    uint unused;
};
ARGUMENTS(LogitsArguments);

void main() {
    uint index = BLOCK.x * THREADS + THREAD;
    if (index >= a.values) return;
    float x = Floats(a.logits).at[index] * a.scale;
    // An infinity must not pass as the cap.
    if (a.cap != 0.0 && is_finite(x)) x = times_sigmoid(2.0 * a.cap, 2.0 * x / a.cap) - a.cap;
    Floats(a.logits).at[index] = x;
}
