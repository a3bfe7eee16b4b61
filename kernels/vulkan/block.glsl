// What every shader stands on: its place in the grid, and memory by address.
//
// A block is a workgroup. A team is 32 neighbouring threads of one, whatever the width of the card's
// subgroups: threads meet only in shared memory, at barriers. So no result depends on that width,
// which is 32 or 64 on AMD's cards, and 8, 16 or 32 on Intel's.
#ifndef BLOCK_GLSL
#define BLOCK_GLSL

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

#ifndef THREADS
#define THREADS 256u
#endif
layout(local_size_x = THREADS) in;

#define UNROLL [[unroll]]
#define ROLLED [[dont_unroll]]

// A long launch is dispatched in parts, so the built-in numbers are those of a part.
layout(push_constant) uniform Launch {
    uvec3 first_block;
    uint arguments_low;
    uvec3 grid;
    uint arguments_high;
} launch;

#define BLOCK (gl_WorkGroupID + launch.first_block)
#define GRID launch.grid
#define THREAD gl_LocalInvocationID.x
#define LANE (THREAD % 32u)
#define TEAM (THREAD / 32u)
const uint TEAMS = THREADS / 32u;

// The struct of src/gpu/arguments.rs that a shader takes, which it then knows as `a`.
#define ARGUMENTS(Type)                                                \
    REFERENCE(16) restrict readonly buffer Arguments { Type given; }; \
    Type a = Arguments(Address(launch.arguments_low, launch.arguments_high)).given

// The low and the high word, since not every card has 64-bit integers. Zero is none.
#define Address uvec2

#define REFERENCE(bytes) layout(buffer_reference, std430, buffer_reference_align = bytes)
REFERENCE(4) buffer Floats { float at[]; };
REFERENCE(4) buffer Words { uint at[]; };
REFERENCE(8) buffer Duos { uvec2 at[]; };
REFERENCE(8) buffer FloatDuos { vec2 at[]; };
REFERENCE(16) buffer Pieces { uvec4 at[]; };
REFERENCE(16) buffer FloatPieces { vec4 at[]; };
// For what no thread of the launch writes.
REFERENCE(4) restrict readonly buffer ReadFloats { float at[]; };
REFERENCE(4) restrict readonly buffer ReadWords { uint at[]; };
REFERENCE(8) restrict readonly buffer ReadDuos { uvec2 at[]; };
REFERENCE(8) restrict readonly buffer ReadFloatDuos { vec2 at[]; };
REFERENCE(16) restrict readonly buffer ReadPieces { uvec4 at[]; };
REFERENCE(16) restrict readonly buffer ReadFloatPieces { vec4 at[]; };

bool given(Address address) { return (address.x | address.y) != 0u; }

// `count` things of `bytes` each further on, which may be more than 32 bits can say.
Address past(Address address, uint count, uint bytes) {
    uint high, low, carry;
    umulExtended(count, bytes, high, low);
    low = uaddCarry(address.x, low, carry);
    return Address(low, address.y + high + carry);
}

uint ceil_div(uint count, uint each) { return (count + each - 1u) / each; }

#endif
