// Hopper's instructions, for flash_attention.h and tiled_linear.h. They come after cuda.h.
// A tile is rows of 64 16-bit values in shared memory, swizzled as the tensor cores expect.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
struct alignas(64) TensorMap {
  char opaque[128];
};
#define MAPPED const __grid_constant__ TensorMap
extern __shared__ __align__(1024) char tile_memory[];

FUNCTION uint shared_address(const void* address) { return __cvta_generic_to_shared(address); }

// A round of a gate ends when enough threads have arrived, and the bytes that they expect.
typedef unsigned long Gate;
FUNCTION void open_gate(Gate& gate, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_address(&gate)), "r"(arrivals) : "memory");
}
FUNCTION void arrive(Gate& gate) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&gate)) : "memory");
}
FUNCTION void arrive_expecting(Gate& gate, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               ::"r"(shared_address(&gate)), "r"(bytes) : "memory");
}
// For the end of the round under way or the one before: a gate knows only which rounds are odd.
FUNCTION void wait_for_round(Gate& gate, uint round) {
  asm volatile("{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;"
               " @!over bra AGAIN; }" ::"r"(shared_address(&gate)), "r"(round % 2) : "memory");
}

// The tile at these coordinates on a `TensorMap`'s first, fourth and fifth axes.
FUNCTION void start_copy(void* to, const TensorMap& from, int first, int fourth, int fifth, Gate& gate) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, 0, 0, %3, %4}], [%5];"
               ::"r"(shared_address(to)), "l"(&from), "r"(first), "r"(fourth), "r"(fifth),
                 "r"(shared_address(&gate)) : "memory");
}

// A warpgroup is four warps. The one that copies leaves its registers to those that multiply.
FUNCTION int warpgroup(int warp) { return __shfl_sync(0xffffffff, warp / 4, 0); }  // known to be uniform
template <int COUNT>
FUNCTION void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
FUNCTION void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

FUNCTION float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FUNCTION float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The 128-byte swizzle, 1,024 bytes between groups of 8 rows, and the address in units of 16 bytes.
FUNCTION unsigned long layout_of(const void* tile) {
  return 1ul << 62 | 64ul << 32 | 64ul << 16 | shared_address(tile) / 16 % 16384;
}

#define SUMS8(n) \
  "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3]), "+f"(d[n + 4]), "+f"(d[n + 5]), "+f"(d[n + 6]), "+f"(d[n + 7])
#define SUMS32(n) SUMS8(n), SUMS8(n + 8), SUMS8(n + 16), SUMS8(n + 24)
#define FIRST32                                                                               \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19," \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND32                                                                              \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49," \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// A warpgroup's products have 64 rows. A warp has 16 of them; a lane has two, 8 apart, and of each
// 8 columns a pair. `start_product` is d = a @ b.T, for tiles of 64 and 128 rows, plus d if it
// `adds`. `start_weighing` is d += a @ b, for packed pairs and a tile of 128 rows.
#define DEFINE_PRODUCTS(TAG, TYPE, SATURATES)                                                     \
  FUNCTION void start_product(float (&d)[64], const TAG* a, const TAG* b, bool adds) {            \
    UNROLL for (int k = 0; k < 4; k++) {                                                          \
      asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0;"                                 \
                   "wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPE "." TYPE                   \
                   " {" FIRST32 "," SECOND32 "}, %64, %65, adds, 1, 1, 0, 0; }"                   \
                   : SUMS32(0), SUMS32(32)                                                        \
                   : "l"(layout_of(a) + 2 * k), "l"(layout_of(b) + 2 * k), "r"(int(adds || k)));  \
    }                                                                                             \
  }                                                                                               \
  FUNCTION void start_weighing(float (&d)[32], const uint (&a)[32], const TAG* b) {               \
    UNROLL for (int k = 0; k < 8; k++) {                                                          \
      asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE                    \
                   " {" FIRST32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"                       \
                   : SUMS32(0)                                                                    \
                   : "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]),      \
                     "l"(layout_of(b) + 128 * k));                                                \
    }                                                                                             \
  }                                                                                               \
  FUNCTION uint pack_pair(float low, float high, TAG) {                                           \
    uint pair;                                                                                    \
    asm("cvt.rn" SATURATES "." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));     \
    return pair;                                                                                  \
  }
DEFINE_PRODUCTS(float16_t, "f16", ".satfinite")
DEFINE_PRODUCTS(bfloat16_t, "bf16", "")

// Products are started between these two. Some such groups may still be RUNNING after the second.
FUNCTION void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
template <int RUNNING>
FUNCTION void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// The compiler may not move work on these sums past here, where the tensor cores may have them.
template <int COUNT>
FUNCTION void hand_over(float (&d)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}
#endif
