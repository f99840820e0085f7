// Metal's spelling of the words that the kernels are written in. cuda.h is its twin.
// MLX puts its own preamble first, which defines float16_t and bfloat16_t.

#define FUNCTION inline
#define DEVICE device
#define GROUP_MEMORY threadgroup
#define SHARED threadgroup
#define UNROLL _Pragma("clang loop unroll(full)")

FUNCTION void barrier() { threadgroup_barrier(mem_flags::mem_threadgroup); }
FUNCTION float swap_lanes(float x, int mask) { return simd_shuffle_xor(x, ushort(mask)); }
FUNCTION float fast_exp(float x) { return precise::exp(x); }
FUNCTION float fast_divide(float x, float y) { return x / y; }

// From macOS 15 a plain `exp` is the fast one, whose error a decay would compound at every token.
#define exp(x) precise::exp(x)
#define log(x) precise::log(x)

// Inputs are then read an element at a time, which is right at any address.
template <typename T>
FUNCTION bool is_aligned(const device T*) { return false; }

// Here a kernel never starts before the last one has ended.
FUNCTION void start_next_kernel() {}
FUNCTION void wait_for_inputs() {}
#define prefetch(from, bytes)

template <typename T>
FUNCTION T load_once(const device T* from) { return *from; }

FUNCTION void store4_once(device float* to, float a, float b, float c, float d) {
  to[0] = a, to[1] = b, to[2] = c, to[3] = d;
}
