// Hopper's instructions for flash_attention.h. They come after cuda.h.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TILE_MEMORY __shared__ __align__(1024)

FUNCTION uint shared_address(const void* address) { return __cvta_generic_to_shared(address); }

// Sixteen bytes from global to shared memory, which arrive later.
FUNCTION void start_copy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
FUNCTION void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
FUNCTION void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
FUNCTION void wait_for_all_but_last_copy_group() {
  asm volatile("cp.async.wait_group 1; fence.proxy.async.shared::cta;" ::: "memory");
}

FUNCTION float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#define EIGHT(d, n) \
  "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3]), "+f"(d[n + 4]), "+f"(d[n + 5]), "+f"(d[n + 6]), "+f"(d[n + 7])
#define SUMS(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)

// Sixteen of the 64 terms of the product below.
#define PRODUCT_PART(TYPE, k)                                                              \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"                              \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE                 \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"   \
               " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29,"    \
               " %30, %31}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38; }"                 \
               : SUMS(d)                                                                   \
               : "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]),   \
                 "l"(layout + k * (VALUES ? 128 : 2)), "r"(int(VALUES || k)), "n"(int(VALUES)))

// Starts four warps' (64 x 64) product of `a`, in registers, and a swizzled tile in shared memory.
// For VALUES, d += a @ tile; and otherwise, d = a @ tile.T.
#define DEFINE_PRODUCT(TAG, TYPE)                                                                \
  template <bool VALUES>                                                                         \
  FUNCTION void start_product(float (&d)[32], const uint (&a)[16], const void* tile, TAG) {      \
    /* The 128-byte swizzle, 1,024 bytes between groups of 8 rows, and the address. */           \
    const auto layout = 1ul << 62 | 64ul << 32 | 64ul << 16 | shared_address(tile) / 16 % 16384; \
    asm volatile("wgmma.fence.sync.aligned;" : SUMS(d)::"memory");                               \
    PRODUCT_PART(TYPE, 0); PRODUCT_PART(TYPE, 1); PRODUCT_PART(TYPE, 2); PRODUCT_PART(TYPE, 3);  \
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");                               \
  }                                                                                              \
  FUNCTION uint pack_pair(float low, float high, TAG) {                                          \
    uint pair;                                                                                   \
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));                 \
    return pair;                                                                                 \
  }
DEFINE_PRODUCT(float16_t, "f16")
DEFINE_PRODUCT(bfloat16_t, "bf16")

// For the product into `d`, after which this many more were started.
template <int RUNNING>
FUNCTION void wait_for_product(float (&d)[32]) {
  asm volatile("wgmma.wait_group.sync.aligned %32;" : SUMS(d) : "n"(RUNNING) : "memory");
}

// The compiler may not put off the work on `d` until after the next wait.
FUNCTION void finish(float (&d)[32]) { asm volatile("" : SUMS(d)::"memory"); }
#endif
