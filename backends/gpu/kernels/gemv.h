// Several independent linear layers on one row, with their epilogues, in float32.
// A warp makes OUTS outputs; its lanes take turns at chunks of eight weights.
//
// With a NORM_WIDTH, each block first normalises their one input, and if SHIFTS, mixes it with
// `previous` by its own layer's mix.

#if BITS
struct alignas(BITS) Chunk {
  uint words[BITS / 4];
};
auto scales = scales0;
auto offsets = offsets0;
#define CHOOSE_LEVELS(n) scales = scales##n, offsets = offsets##n
float scale[AHEAD][OUTS], offset[AHEAD][OUTS];
#else
typedef Eight<weights0_type> Chunk;
#define CHOOSE_LEVELS(n)
#endif

// Each layer has a range of blocks, and all share the one loop below.
auto x = x0;
auto weights = weights0;
auto y = y0;
const DEVICE float* bias = nullptr;
const DEVICE float* mix = nullptr;
int chunks = 0, outputs = 0, first_output = 0;
Activation activation = ACT_none;
#define LAYER(n, FIRST_BLOCK, X, INPUTS, OUTPUTS, BIAS, ACTIVATION, MIX) \
  if (block >= FIRST_BLOCK) {                                            \
    x = X, weights = weights##n, y = y##n, bias = BIAS, mix = MIX;       \
    CHOOSE_LEVELS(n);                                                    \
    chunks = INPUTS / 8, outputs = OUTPUTS, activation = ACTIVATION;     \
    first_output = ((block - FIRST_BLOCK) * WARPS + warp) * OUTS;        \
  }
LAYERS

const int at = min(first_output + lane, outputs - 1);
const float own_bias = bias != nullptr ? bias[at] : 0.0f;
float own_gate = 1.0f, own_residual = 0.0f, sums[OUTS];
UNROLL for (int o = 0; o < OUTS; o++) sums[o] = 0.0f;
#ifdef NORM_WIDTH
#define EACH ((NORM_WIDTH + THREADS - 1) / THREADS)
SHARED float normed[NORM_WIDTH];
SHARED float partial_sums[WARPS];
SHARED float partial_squares[WARPS];
#endif

for (int first = 0; first < chunks; first += AHEAD * WARP) {
  // Many loads are in flight before any is needed: that is what fills the memory bus.
  Chunk fetched[AHEAD][OUTS];
  UNROLL for (int a = 0; a < AHEAD; a++) {
    UNROLL for (int o = 0; o < OUTS; o++) {
      const int from =
          min(first_output + o, outputs - 1) * chunks + min(first + a * WARP + lane, chunks - 1);
      fetched[a][o] = load_once((const DEVICE Chunk*)weights + from);
#if BITS
      scale[a][o] = float(scales[from / (GROUP / 8)]);
      offset[a][o] = float(offsets[from / (GROUP / 8)]);
#endif
    }
  }

  if (first == 0) {
    wait_for_inputs();
    own_gate = GATE, own_residual = RESIDUAL;
#ifdef NORM_WIDTH
    float values[EACH], sum = 0.0f, square = 0.0f;
    UNROLL for (int e = 0; e < EACH; e++) {
      const int column = thread_id + e * THREADS;
      sum += values[e] = column < NORM_WIDTH ? float(x[column]) : 0.0f;
    }
    const float mean = block_sum(sum, partial_sums, warp, lane) / NORM_WIDTH;
    UNROLL for (int e = 0; e < EACH; e++) {
      values[e] -= mean;
      if (thread_id + e * THREADS < NORM_WIDTH) square += values[e] * values[e];
    }
    const float spread = rsqrt(block_sum(square, partial_squares, warp, lane) / NORM_WIDTH + EPS);
    UNROLL for (int e = 0; e < EACH; e++) {
      const int column = min(thread_id + e * THREADS, NORM_WIDTH - 1);
      float value = values[e] * spread * norm_weight[column] + norm_bias[column];
      values[e] = value;
#ifdef SHIFTS
      value += (previous[column] - value) * mix[column];
#endif
      if (thread_id + e * THREADS < NORM_WIDTH) normed[column] = value;
    }
#ifdef SHIFTS
    UNROLL for (int e = 0; e < EACH; e++) {
      const int column = thread_id + e * THREADS;
      if (block == 0 && column < NORM_WIDTH) last[column] = values[e];
    }
#endif
    barrier();
#endif
  }

  UNROLL for (int a = 0; a < AHEAD; a++) {
    const int chunk = first + a * WARP + lane;
    if (chunk < chunks) {
#ifdef NORM_WIDTH
      Eight<float> values;
      UNROLL for (int i = 0; i < 8; i++) values.at[i] = normed[chunk * 8 + i];
#else
      const Eight<float> values = widen(load8(x + chunk * 8));
#endif
      UNROLL for (int o = 0; o < OUTS; o++) {
        UNROLL for (int i = 0; i < 8; i++) {
#if BITS
          const uint level = fetched[a][o].words[i * BITS / 32] >> (i * BITS % 32);
          sums[o] += values.at[i] * (scale[a][o] * float(level & ((1 << BITS) - 1)) + offset[a][o]);
#else
          sums[o] += values.at[i] * float(fetched[a][o].at[i]);
#endif
        }
      }
    }
  }
}

float own = 0.0f;
UNROLL for (int o = 0; o < OUTS; o++) {
  const float sum = lanes_sum<WARP>(sums[o]);
  if (lane == o) own = sum;
}
if (lane < OUTS && first_output + lane < outputs) {
  store(y + at, activate(own + own_bias, activation) * own_gate + own_residual);
}
