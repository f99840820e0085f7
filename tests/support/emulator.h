// The kernels' prelude for a CPU. A block's threads are coroutines, which take turns at barriers.
// It does without <math.h>, which takes longer to parse than a kernel does to compile.

#include <setjmp.h>
#include <ucontext.h>

#define FUNCTION static inline
#define METHOD
#define DEVICE
#define GROUP_MEMORY
#define SHARED static
#define UNROLL
#define INFINITY __builtin_inff()

typedef unsigned char uchar;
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
FUNCTION int max(int a, int b) { return a > b ? a : b; }
FUNCTION float min(float a, float b) { return __builtin_fminf(a, b); }
FUNCTION float max(float a, float b) { return __builtin_fmaxf(a, b); }
FUNCTION float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
FUNCTION float fabs(float x) { return __builtin_fabsf(x); }
FUNCTION float log(float x) { return __builtin_logf(x); }
FUNCTION float exp(float x) { return __builtin_expf(x); }
FUNCTION float fast_exp(float x) { return exp(x); }
FUNCTION float fast_divide(float x, float y) { return x / y; }
FUNCTION int count_bits(uint x) { return __builtin_popcount(x); }

FUNCTION void start_next_kernel() {}
FUNCTION void wait_for_inputs() {}
FUNCTION void issue_loads() {}
FUNCTION void prefetch(const void*, int) {}

template <typename T>
FUNCTION T load_once(const T* from) { return *from; }

FUNCTION void store4_once(float* to, float a, float b, float c, float d) {
  to[0] = a, to[1] = b, to[2] = c, to[3] = d;
}

FUNCTION uint pick_bytes(uint low, uint high, uint order) {
  const unsigned long bytes = (unsigned long)high << 32 | low;
  uint picked = 0;
  for (int i = 0; i < 4; i++) picked |= (bytes >> (order >> 4 * i & 7) * 8 & 255) << 8 * i;
  return picked;
}

template <typename T>
struct Pair {
  T at[2];
};

FUNCTION uint dequantize_pair(uint levels, int pair, float16_t scale, float16_t offset) {
  Pair<float16_t> values;
  for (int i = 0; i < 2; i++) {
    values.at[i] = (levels >> 8 * (2 * pair + i) & 255) * float(scale) + float(offset);
  }
  return __builtin_bit_cast(uint, values);
}

template <typename T>
FUNCTION bool is_aligned(const T* address) { return (unsigned long)address % 16 == 0; }

enum { MAX_THREADS = 1024 };
static int this_block, this_thread, block_size;
static jmp_buf scheduler, threads[MAX_THREADS];  // swapcontext would make a system call each time

FUNCTION void yield() {
  if (!_setjmp(threads[this_thread])) _longjmp(scheduler, 1);
}

struct Meeting {
  int arrived, round;
  void wait(int count) {
    const int joined = round;
    if (++arrived == count) arrived = 0, round++;
    while (round == joined) yield();
  }
};

FUNCTION void barrier() {
  static Meeting block;
  block.wait(block_size);
}

// What each lane of this warp offered.
template <typename T>
FUNCTION const T* offer(T x) {
  static Meeting warps[MAX_THREADS / 32];
  static T offered[2][MAX_THREADS];
  Meeting& warp = warps[this_thread / 32];
  T* offers = offered[warp.round % 2];
  offers[this_thread] = x;
  warp.wait(32);
  return offers + this_thread / 32 * 32;
}

FUNCTION float swap_lanes(float x, int mask) { return offer(x)[this_thread % 32 ^ mask]; }

FUNCTION uint ballot(bool condition) {
  const bool* conditions = offer(condition);
  uint lanes = 0;
  for (int lane = 0; lane < 32; lane++) lanes |= uint(conditions[lane]) << lane;
  return lanes;
}

// The fragments of PTX's mma.m16n8k16: four lanes hold a row of `a`, and a column of `b`.
template <typename T>
FUNCTION void mma(float (&sums)[4], uint a0, uint a1, uint a2, uint a3, uint b0, uint b1, T) {
  struct Fragments {
    Pair<T> a[4], b[2];
  };
  const uint words[] = {a0, a1, a2, a3, b0, b1};
  const Fragments* lanes = offer(__builtin_bit_cast(Fragments, words));
  for (int i = 0; i < 4; i++) {
    const int row = this_thread % 32 / 4, column = this_thread % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k++) {
      sums[i] += float(lanes[row * 4 + k % 8 / 2].a[i / 2 + k / 8 * 2].at[k % 2]) *
                 float(lanes[column * 4 + k % 8 / 2].b[k / 8].at[k % 2]);
    }
  }
}

// Hopper's words. A copy arrives at once, and so does a product.
struct TensorMap {
  const short* address;
  long shape[5], strides[4], tile[5];
};
#define MAPPED const TensorMap&
alignas(1024) static char tile_memory[227 << 10];

struct Gate {
  short arrivals, awaited, round;
  int bytes;
  void settle() {
    if (!awaited && !bytes) awaited = arrivals, round++;
  }
};
FUNCTION void open_gate(Gate& gate, short arrivals) { gate = {arrivals, arrivals}; }
FUNCTION void arrive(Gate& gate) { gate.awaited--, gate.settle(); }
FUNCTION void arrive_expecting(Gate& gate, int bytes) { gate.bytes += bytes, arrive(gate); }
FUNCTION void wait_for_round(Gate& gate, uint round) {
  while (gate.round % 2 == round % 2) yield();
}

// Nothing is swizzled, since nothing but a product reads a tile.
FUNCTION void start_copy(void* to, const TensorMap& from, int first, int fourth, int fifth, Gate& gate) {
  const long corner[] = {first, 0, 0, fourth, fifth}, *tile = from.tile;
  const int count = tile[0] * tile[1] * tile[2] * tile[3] * tile[4];
  for (int n = 0; n < count; n++) {
    long at = 0;
    bool inside = true;
    for (int axis = 0, rest = n; axis < 5; rest /= tile[axis++]) {
      const long index = corner[axis] + rest % tile[axis];
      inside &= index < from.shape[axis], at += index * (axis ? from.strides[axis - 1] : 1);
    }
    ((short*)to)[n] = inside ? from.address[at] : 0;
  }
  gate.bytes -= 2 * count, gate.settle();
}

FUNCTION int warpgroup(int warp) { return warp / 4; }
template <int COUNT>
FUNCTION void keep_registers() {}
template <int COUNT>
FUNCTION void take_registers() {}
FUNCTION float fast_exp2(float x) { return __builtin_exp2f(x); }
FUNCTION float fast_tanh(float x) { return __builtin_tanhf(x); }

template <typename T>
FUNCTION uint pack_pair(float low, float high, T) {
  return __builtin_bit_cast(uint, Pair<T>{T(low), T(high)});
}
FUNCTION uint pack_pair(float low, float high, float16_t) {
  const auto held = [](float x) { return x != x ? x : min(max(x, -65504.0f), 65504.0f); };
  return pack_pair<float16_t>(held(low), held(high), 0);
}

FUNCTION int column_of_sum(int i) { return i / 4 * 8 + this_thread % 4 * 2 + i % 2; }

template <typename T>
FUNCTION void start_product(float (&d)[64], const T* a, const T* b, bool adds) {
  for (int i = 0; i < 64; i++) {
    const int row = this_thread / 32 % 4 * 16 + i / 2 % 2 * 8 + this_thread % 32 / 4, n = column_of_sum(i);
    if (!adds) d[i] = 0;
    for (int k = 0; k < 64; k++) d[i] += float(a[row * 64 + k]) * float(b[n * 64 + k]);
  }
}

template <typename T>
FUNCTION void start_weighing(float (&d)[32], const uint (&a)[32], const T* b) {
  struct Fragments {
    Pair<T> a[32];
  };
  const Fragments* row = offer(__builtin_bit_cast(Fragments, a)) + this_thread % 32 / 4 * 4;
  for (int i = 0; i < 32; i++) {
    for (int k = 0, n = column_of_sum(i); k < 128; k++) {
      d[i] += float(row[k % 8 / 2].a[k / 8 * 2 + i / 2 % 2].at[k % 2]) * float(b[k * 64 + n]);
    }
  }
}

FUNCTION void begin_products() {}
template <int RUNNING>
FUNCTION void end_products() { offer(0); }  // a warp's lanes are in step
template <int COUNT>
FUNCTION void hand_over(float (&)[COUNT]) {}

template <typename Kernel>
static void run_blocks(int blocks, int count, Kernel kernel) {
  static char stacks[MAX_THREADS][1 << 15];
  static bool done[MAX_THREADS];
  static Kernel* current;
  current = &kernel;
  for (this_thread = block_size; this_thread < count; this_thread++) {  // on the first run only
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[this_thread], 0, sizeof stacks[0]};
    makecontext(&context, [] { for (;;) yield(), (*current)(), done[this_thread] = true; }, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  block_size = count;
  for (this_block = 0; this_block < blocks; this_block++) {
    for (int i = 0; i < count; i++) done[i] = false;
    for (int left = count; left;) {
      for (this_thread = 0; this_thread < count; this_thread++) {
        if (done[this_thread]) continue;
        if (!_setjmp(scheduler)) _longjmp(threads[this_thread], 1);
        left -= done[this_thread];
      }
    }
  }
}
