// Helpers for every kernel, in the language that CUDA and Metal share.
//
// A kernel's file is the body of a function. It sees its arrays and sizes by name, an array's
// element type as NAME_type, THREADS, and `block`, `thread_id`, `warp` and `lane`. Arrays are
// row-contiguous; arithmetic is float32.
// A kernel that has weights to fetch early calls `wait_for_inputs` itself: see cuda.h.
// Metal keeps an array of under 8 elements in another address space: index it, never point to it.

#define WARP 32
#define WARPS (THREADS / WARP)

// The sum over each COUNT lanes that are STRIDE apart, in all of them.
template <int COUNT, int STRIDE = 1>
FUNCTION float lanes_sum(float x) {
  UNROLL for (int mask = COUNT / 2; mask > 0; mask /= 2) x += swap_lanes(x, mask * STRIDE);
  return x;
}

// The sum over the block, in every thread. `partial` is WARPS floats, used once.
FUNCTION float block_sum(float x, GROUP_MEMORY float* partial, int warp, int lane) {
  x = lanes_sum<WARP>(x);
  if (lane == 0) partial[warp] = x;
  barrier();
  return lanes_sum<WARP>(lane < WARPS ? partial[lane] : 0.0f);
}

// The same for the greatest, which a NaN never is.
FUNCTION float block_max(float x, GROUP_MEMORY float* partial, int warp, int lane) {
  UNROLL for (int mask = WARP / 2; mask > 0; mask /= 2) x = max(x, swap_lanes(x, mask));
  if (lane == 0) partial[warp] = x;
  barrier();
  UNROLL for (int w = 0; w < WARPS; w++) x = max(x, partial[w]);
  return x;
}

// Eight neighbours, which one instruction or two can fetch.
template <typename T>
struct alignas(16) Eight {
  T at[8];
};

template <typename T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

// From a weight, at a multiple of eight.
template <typename T>
FUNCTION Eight<T> load8_aligned(const DEVICE T* from) { return *(const DEVICE Eight<T>*)from; }

// Any other input may be a slice that starts at any address, unless the launch is ALIGNED.
template <typename T>
FUNCTION Eight<T> load8(const DEVICE T* from) {
  if (ALIGNED || is_aligned(from)) return load8_aligned(from);
  Eight<T> values;
  UNROLL for (int i = 0; i < 8; i++) values.at[i] = from[i];
  return values;
}

template <typename T>
FUNCTION Four<T> load4_once(const DEVICE T* from) {
  if (ALIGNED || is_aligned(from)) return load_once((const DEVICE Four<T>*)from);
  Four<T> values;
  UNROLL for (int i = 0; i < 4; i++) values.at[i] = from[i];
  return values;
}

template <typename T>
FUNCTION Eight<float> widen(Eight<T> values) {
  Eight<float> wide;
  UNROLL for (int i = 0; i < 8; i++) wide.at[i] = float(values.at[i]);
  return wide;
}

// Rounds to the type of the second argument. float16 saturates, and a NaN stays one.
FUNCTION float narrow(float x, float) { return x; }
FUNCTION bfloat16_t narrow(float x, bfloat16_t) { return bfloat16_t(x); }
FUNCTION float16_t narrow(float x, float16_t) {
  return float16_t(x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x);
}

template <typename T>
FUNCTION void store(DEVICE T* to, float x) { *to = narrow(x, T()); }

// To an output, at a multiple of eight.
template <typename T>
FUNCTION void store8(DEVICE T* to, Eight<float> wide) {
  Eight<T> values;
  UNROLL for (int i = 0; i < 8; i++) values.at[i] = narrow(wide.at[i], T());
  *(DEVICE Eight<T>*)to = values;
}

FUNCTION Eight<float> repeat8(float x) {
  Eight<float> values;
  UNROLL for (int i = 0; i < 8; i++) values.at[i] = x;
  return values;
}

// A kernel for rows of any width takes VECTOR elements at a time: eight, or else one.
#if VECTOR == 8
#define load_vector(array, index) widen(load8(array + (index)))
#define store_vector(array, index, values) store8(array + (index), values)
#else
#define load_vector(array, index) repeat8(float(array[index]))
#define store_vector(array, index, values) store(array + (index), values.at[0])
#endif

// As MLX's, these pass a NaN on.
FUNCTION float maximum(float a, float b) { return a > b || a != a ? a : b; }
FUNCTION float minimum(float a, float b) { return a < b || a != a ? a : b; }

FUNCTION float logistic(float x) { return fast_divide(1.0f, 1.0f + fast_exp(x < -80.0f ? 80.0f : -x)); }

// The normal distribution's integral. Metal has no erf: this is Abramowitz and Stegun's 7.1.26.
FUNCTION float normal_cdf(float x) {
  const float z = fabs(x) * 0.70710678f, t = fast_divide(1.0f, 1.0f + 0.3275911f * z);
  const float series =
      0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float tail = 0.5f * t * series * fast_exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

enum Activation { ACT_none, ACT_gelu, ACT_relu2, ACT_sigmoid, ACT_silu, ACT_tanh };

FUNCTION float activate(float x, Activation activation) {
  switch (activation) {
    case ACT_gelu: return x * normal_cdf(x);
    case ACT_relu2: return x < 0.0f ? 0.0f : x * x;
    case ACT_sigmoid: return logistic(x);
    case ACT_silu: return x * logistic(x);
    case ACT_tanh: return 2.0f * logistic(2.0f * x) - 1.0f;
    default: return x;
  }
}

#ifdef OPERAND
// Eight inputs for the tensor cores, as pairs of the tag's type.
template <typename T, typename Tag>
FUNCTION Four<uint> load_pairs(const T* from, Tag tag) {
  union {
    Eight<Tag> values;
    Four<uint> pairs;
  } to;
  if constexpr (sizeof(T) == sizeof(Tag)) {
    to.values = load8(from);
  } else {
    const Eight<T> wide = load8(from);
    UNROLL for (int i = 0; i < 8; i++) to.values.at[i] = narrow(wide.at[i], tag);
  }
  return to.pairs;
}
#endif

#ifdef HOPPER
// Stages of shared memory, which one thread fills and some warps read, a step at a time.
template <typename Stage, int STAGES>
struct alignas(1024) Ring {
  Stage stages[STAGES];
  Gate filled[STAGES], emptied[STAGES];

  METHOD void open(int warps) {
    for (int s = 0; s < STAGES; s++) open_gate(filled[s], 1), open_gate(emptied[s], warps);
  }
  // `start_copies` is given the stage, once it is free, and its gate.
  template <typename Copier>
  METHOD void fill(uint step, Copier start_copies) {
    wait_for_round(emptied[step % STAGES], step / STAGES - 1);
    arrive_expecting(filled[step % STAGES], sizeof(Stage));
    start_copies(stages[step % STAGES], filled[step % STAGES]);
  }
  METHOD Stage& take(uint step) {
    wait_for_round(filled[step % STAGES], step / STAGES);
    return stages[step % STAGES];
  }
  METHOD void release(uint step, int lane) {
    if (lane == 0) arrive(emptied[step % STAGES]);
  }
};

// For a 16-bit result. GELU is a fit within 0.00003, and the card's tanh is about as near.
FUNCTION float activate_quickly(float x, Activation activation) {
  if (activation != ACT_gelu) return activate(x, activation);
  const float square = min(x * x, 50.0f), half = 0.5f * x;
  return half + half * fast_tanh(x * (0.79750788f + square * (0.037005646f - square * 0.00035151684f)));
}

FUNCTION void store4(float* to, float a, float b, float c, float d) { *(Four<float>*)to = {a, b, c, d}; }
template <typename T>
FUNCTION void store4(T* to, float a, float b, float c, float d) {
  *(unsigned long*)to = pack_pair(a, b, T()) | (unsigned long)pack_pair(c, d, T()) << 32;
}
#endif
