// The kernels' prelude for a CPU. A block's threads are coroutines, which take turns at barriers.

#include <math.h>
#include <ucontext.h>

#define FUNCTION static inline
#define DEVICE
#define GROUP_MEMORY
#define SHARED static
#define UNROLL

typedef unsigned int uint;
typedef _Float16 float16_t;

struct bfloat16_t {
  unsigned short bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float x) {
    const uint wide = __builtin_bit_cast(uint, x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __builtin_bit_cast(float, uint(bits) << 16); }
};

FUNCTION int min(int a, int b) { return a < b ? a : b; }
FUNCTION float max(float a, float b) { return fmaxf(a, b); }
FUNCTION float rsqrt(float x) { return 1 / sqrtf(x); }

template <typename T>
FUNCTION bool is_aligned(const T* address) { return (unsigned long)address % 16 == 0; }

enum { MAX_THREADS = 512 };
static int this_block, this_thread, block_size;
static ucontext_t scheduler, contexts[MAX_THREADS];

struct Meeting {
  int arrived, round;
  void wait(int count) {
    const int joined = round;
    if (++arrived == count) arrived = 0, round++;
    while (round == joined) swapcontext(&contexts[this_thread], &scheduler);
  }
};

FUNCTION void barrier() {
  static Meeting block;
  block.wait(block_size);
}

FUNCTION float swap_lanes(float x, int mask) {
  static Meeting warps[MAX_THREADS / 32];
  static float offered[2][MAX_THREADS];
  Meeting& warp = warps[this_thread / 32];
  float* offers = offered[warp.round % 2];
  offers[this_thread] = x;
  warp.wait(32);
  return offers[this_thread ^ mask];
}

template <typename Kernel>
static void run_blocks(int blocks, int threads, Kernel kernel) {
  static char stacks[MAX_THREADS][1 << 15];
  static bool done[MAX_THREADS];
  static Kernel* current;
  current = &kernel, block_size = threads;
  for (this_block = 0; this_block < blocks; this_block++) {
    for (int i = 0; i < threads; i++) {
      getcontext(&contexts[i]);
      contexts[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
      contexts[i].uc_link = &scheduler;
      makecontext(&contexts[i], [] { (*current)(), done[this_thread] = true; }, 0);
      done[i] = false;
    }
    for (int left = threads; left;) {
      for (this_thread = 0; this_thread < threads; this_thread++) {
        if (done[this_thread]) continue;
        swapcontext(&scheduler, &contexts[this_thread]);
        left -= done[this_thread];
      }
    }
  }
}
