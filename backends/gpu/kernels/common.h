// Helpers for every kernel, in the language that CUDA and Metal share.
//
// A kernel's file is the body of a function. It sees its arrays and sizes by name, THREADS, and
// `block`, `thread_id`, `warp` and `lane`. Arrays are row-contiguous; arithmetic is float32.
// Metal keeps an array of under 8 elements in another address space: index it, never point to it.

#define WARP 32
#define WARPS (THREADS / WARP)

// The sum over each run of LANES neighbouring lanes, in all of them.
template <int LANES>
FUNCTION float lanes_sum(float x) {
  UNROLL for (int mask = LANES / 2; mask > 0; mask /= 2) x += swap_lanes(x, mask);
  return x;
}

// The sum over the block, in every thread. `partial` is WARPS floats, used once.
FUNCTION float block_sum(float x, GROUP_MEMORY float* partial, int warp, int lane) {
  x = lanes_sum<WARP>(x);
  if (lane == 0) partial[warp] = x;
  barrier();
  return lanes_sum<WARP>(lane < WARPS ? partial[lane] : 0.0f);
}

// The mean of a row's distances from `centre`, or of their squares, in every lane of a warp.
template <int LENGTH, bool SQUARED>
FUNCTION float warp_moment(const DEVICE float* row, float centre, int lane) {
  float sum = 0.0f;
  for (int first = lane; first < LENGTH; first += 16 * WARP) {
    UNROLL for (int i = 0; i < 16; i++) {
      const float distance = row[min(first + i * WARP, LENGTH - 1)] - centre;
      if (first + i * WARP < LENGTH) sum += SQUARED ? distance * distance : distance;
    }
  }
  return lanes_sum<WARP>(sum) / LENGTH;
}

// Eight neighbours, which one instruction or two can fetch.
template <typename T>
struct alignas(16) Eight {
  T at[8];
};

// From a weight or a kernel's output, at a multiple of eight.
template <typename T>
FUNCTION Eight<T> load8_aligned(const DEVICE T* from) { return *(const DEVICE Eight<T>*)from; }

// Any other input may be a slice that starts at any address.
template <typename T>
FUNCTION Eight<T> load8(const DEVICE T* from) {
  if (is_aligned(from)) return load8_aligned(from);
  Eight<T> values;
  UNROLL for (int i = 0; i < 8; i++) values.at[i] = from[i];
  return values;
}

template <typename T>
FUNCTION Eight<float> widen(Eight<T> narrow) {
  Eight<float> wide;
  UNROLL for (int i = 0; i < 8; i++) wide.at[i] = float(narrow.at[i]);
  return wide;
}

// A short, aligned dot product, which LANES neighbouring lanes share and all receive.
template <int LENGTH, int LANES, typename T>
FUNCTION float shared_dot(const DEVICE float* x, const DEVICE T* weights, int part) {
  float sum = 0.0f;
  UNROLL for (int lap = 0; lap < LENGTH; lap += 8 * LANES) {
    const int from = min(lap + 8 * part, LENGTH - 8);
    const Eight<float> values = load8_aligned(x + from), w = widen(load8_aligned(weights + from));
    if (lap + 8 * part < LENGTH) {
      UNROLL for (int i = 0; i < 8; i++) sum += values.at[i] * w.at[i];
    }
  }
  return lanes_sum<LANES>(sum);
}

FUNCTION void store(DEVICE float* to, float x) { *to = x; }
FUNCTION void store(DEVICE bfloat16_t* to, float x) { *to = bfloat16_t(x); }
// Saturates instead of overflowing. A NaN stays one.
FUNCTION void store(DEVICE float16_t* to, float x) {
  *to = float16_t(x > 65504.0f ? 65504.0f : x < -65504.0f ? -65504.0f : x);
}

FUNCTION float logistic(float x) { return 1.0f / (1.0f + exp(x < -80.0f ? 80.0f : -x)); }

// The normal distribution's integral. Metal has no erf: this is Abramowitz and Stegun's 7.1.26.
FUNCTION float normal_cdf(float x) {
  const float z = fabs(x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  const float series =
      0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float tail = 0.5f * t * series * exp(-z * z);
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
