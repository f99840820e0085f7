// CUDA's spelling of the words that the kernels are written in. metal.h is its twin.
// It includes nothing, which is why a kernel compiles in a fraction of a second.

#define FUNCTION __device__ __forceinline__
#define METHOD FUNCTION
#define DEVICE
#define GROUP_MEMORY
#define SHARED __shared__ __align__(16)
#define UNROLL _Pragma("unroll")
#define INFINITY __uint_as_float(0x7f800000)

typedef unsigned char uchar;
typedef unsigned int uint;

struct float16_t {
  unsigned short bits;
  float16_t() = default;
  FUNCTION explicit float16_t(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  FUNCTION explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct bfloat16_t {
  unsigned short bits;
  bfloat16_t() = default;
  FUNCTION explicit bfloat16_t(float x) {  // to nearest even; older cards have no instruction
    const uint wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  FUNCTION explicit operator float() const { return __uint_as_float(uint(bits) << 16); }
};

FUNCTION void barrier() { __syncthreads(); }
FUNCTION float swap_lanes(float x, int mask) { return __shfl_xor_sync(0xffffffff, x, mask); }
FUNCTION float fast_exp(float x) { return __expf(x); }
FUNCTION float fast_divide(float x, float y) { return __fdividef(x, y); }

template <typename T>
FUNCTION bool is_aligned(const T* address) { return (unsigned long)address % 16 == 0; }

// Programmatic dependent launch. From Hopper on, a replayed kernel starts while the one before it
// still runs, and may read weights. It touches nothing else until `wait_for_inputs`.
#if __CUDA_ARCH__ >= 900
FUNCTION void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
FUNCTION void wait_for_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Into the L2 cache, which is harmless even if the bytes are yet to be written.
FUNCTION void prefetch(const void* from, int bytes) {
  if ((unsigned long)from % 16 == 0 && bytes >= 16) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes / 16 * 16));
  }
}
#else
FUNCTION void start_next_kernel() {}
FUNCTION void wait_for_inputs() {}
FUNCTION void prefetch(const void*, int) {}
#endif

// What is read or written once, such as weights, is the first to leave the caches. The compiler
// would put a read-only (`nc`) load after the wait.
template <typename T>
FUNCTION T load_once(const T* from) {
  union {
    T value;
    uint words[sizeof(T) / 4];
  } to;
  uint* w = to.words;
  if constexpr (sizeof(T) == 16) {
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.global.cs.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  } else {
    to.value = *from;
  }
  return to.value;
}

FUNCTION void store4_once(float* to, float a, float b, float c, float d) {
  asm volatile("st.global.cs.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(a), "f"(b), "f"(c), "f"(d));
}

// The rest is for the kernels that only CUDA runs.

#if __CUDA_ARCH__ >= 800
// The tensor cores' sums += a (16 x 16) times b (16 x 8). Each word is a pair of the tag's type.
#define DEFINE_MMA(TAG, TYPE)                                                                    \
  FUNCTION void mma(float (&sums)[4], uint a0, uint a1, uint a2, uint a3, uint b0, uint b1, TAG) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                           \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                             \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                 \
  }
DEFINE_MMA(float16_t, "f16")
DEFINE_MMA(bfloat16_t, "bf16")
#endif

// The compiler keeps loads above it, so that they are all in flight at once.
FUNCTION void issue_loads() { __syncwarp(); }

// Each nibble of `order` picks one of the eight bytes.
FUNCTION uint pick_bytes(uint low, uint high, uint order) { return __byte_perm(low, high, order); }

// level * scale + offset, for bytes 2 * pair and 2 * pair + 1 of `levels`, as two float16s.
FUNCTION uint dequantize_pair(uint levels, int pair, float16_t scale, float16_t offset) {
  uint x = pick_bytes(levels, 0x64, pair ? 0x4342 : 0x4140);  // 1024 + level
  asm("sub.f16x2 %0, %0, %1;" : "+r"(x) : "r"(0x64006400));
  asm("fma.rn.f16x2 %0, %0, %1, %2;"
      : "+r"(x)
      : "r"(scale.bits * 0x10001u), "r"(offset.bits * 0x10001u));
  return x;
}

// A bit for each lane whose condition holds.
FUNCTION uint ballot(bool condition) { return __ballot_sync(0xffffffff, condition); }
FUNCTION int count_bits(uint x) { return __popc(x); }
