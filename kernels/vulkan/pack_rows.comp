#version 460
// The input of a prompt's product. In generation, whatever makes the input packs it.

#include "pack_rows.glsl"

ARGUMENTS(PackArguments);

void main() { pack_run(a); }
