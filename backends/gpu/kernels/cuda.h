// CUDA's spelling of the words that the kernels are written in. metal.h is its twin.
// It includes nothing, which is why a kernel compiles in a fraction of a second.

#define FUNCTION __device__ __forceinline__
#define DEVICE
#define GROUP_MEMORY
#define SHARED __shared__ __align__(16)
#define UNROLL _Pragma("unroll")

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

template <typename T>
FUNCTION bool is_aligned(const T* address) { return (unsigned long)address % 16 == 0; }
