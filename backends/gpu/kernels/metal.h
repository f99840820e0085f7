// Metal's spelling of the words that the kernels are written in. cuda.h is its twin.
// MLX puts its own preamble first, which defines float16_t and bfloat16_t.

#define FUNCTION inline
#define DEVICE device
#define GROUP_MEMORY threadgroup
#define SHARED threadgroup
#define UNROLL _Pragma("clang loop unroll(full)")

FUNCTION void barrier() { threadgroup_barrier(mem_flags::mem_threadgroup); }
FUNCTION float swap_lanes(float x, int mask) { return simd_shuffle_xor(x, ushort(mask)); }

// Inputs are then read an element at a time, which is right at any address.
template <typename T>
FUNCTION bool is_aligned(const device T*) { return false; }
