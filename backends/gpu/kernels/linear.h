// Several independent linear layers on a few float32 rows, with their epilogues.
// A warp makes OUTS outputs for TILE rows; its lanes take turns at chunks of eight weights.
//
// With a NORM_WIDTH, their one input is normalised as it is read, and if SHIFTS, mixed with
// `previous`. `table` holds the norm's weight and bias, then each layer's mix.

#if BITS
struct alignas(BITS) Chunk {
  uint words[BITS / 4];
};
auto scales = scales0;
auto offsets = offsets0;
#define CHOOSE_LEVELS(n) scales = scales##n, offsets = offsets##n
#else
typedef Eight<WEIGHT> Chunk;
#define CHOOSE_LEVELS(n)
#endif

const int tiles = (rows + TILE - 1) / TILE;
const int first_row = block % tiles * TILE;
const int run = block / tiles;

// Each layer has a range of runs, and all share the one loop below.
auto x = x0;
auto weights = weights0;
auto y = y0;
const DEVICE float* bias = nullptr;
int layer = 0, chunks = 0, outputs = 0, first_output = 0;
Activation activation = ACT_none;
#define LAYER(n, FIRST_RUN, X, INPUTS, Y, OUTPUTS, BIAS, ACTIVATION) \
  if (run >= FIRST_RUN) {                                            \
    layer = n, x = X, weights = weights##n, y = Y, bias = BIAS;      \
    CHOOSE_LEVELS(n);                                                \
    chunks = INPUTS / 8, outputs = OUTPUTS;                          \
    first_output = ((run - FIRST_RUN) * WARPS + warp) * OUTS;        \
    activation = ACTIVATION;                                         \
  }
LAYERS

// The one result that this lane will finish. Its extras are asked for now, to arrive in time.
const int row = first_row + lane / OUTS, output = first_output + lane % OUTS;
const bool finishes = lane < TILE * OUTS && row < rows && output < outputs;
const int at = finishes ? row * outputs + output : 0;
const float shift = finishes && bias != nullptr ? bias[output] : 0.0f;
const float times = GATE, plus = RESIDUAL;

#ifdef NORM_WIDTH
SHARED float means[TILE];
SHARED float spreads[TILE];  // one over the standard deviation
for (int r = warp; r < TILE; r += WARPS) {
  const auto own_row = x + min(first_row + r, rows - 1) * NORM_WIDTH;
  const float mean = warp_moment<NORM_WIDTH, false>(own_row, 0.0f, lane);
  const float variance = warp_moment<NORM_WIDTH, true>(own_row, mean, lane);
  if (lane == 0) means[r] = mean, spreads[r] = rsqrt(variance + EPS);
}
barrier();
#endif

float sums[TILE][OUTS];
UNROLL for (int r = 0; r < TILE; r++) {
  UNROLL for (int o = 0; o < OUTS; o++) sums[r][o] = 0.0f;
}

for (int first = lane; first < chunks; first += AHEAD * WARP) {
  // Many loads are in flight before any is needed: that is what fills the memory bus.
  Chunk fetched[AHEAD][OUTS];
#if BITS
  float scale[AHEAD][OUTS], offset[AHEAD][OUTS];
#endif
  UNROLL for (int a = 0; a < AHEAD; a++) {
    UNROLL for (int o = 0; o < OUTS; o++) {
      const int from =
          min(first_output + o, outputs - 1) * chunks + min(first + a * WARP, chunks - 1);
      fetched[a][o] = ((const DEVICE Chunk*)weights)[from];
#if BITS
      scale[a][o] = float(scales[from / (GROUP / 8)]);
      offset[a][o] = float(offsets[from / (GROUP / 8)]);
#endif
    }
  }
  UNROLL for (int a = 0; a < AHEAD; a++) {
    const int chunk = first + a * WARP;
    if (chunk < chunks) {
      Eight<float> w[OUTS];
      UNROLL for (int o = 0; o < OUTS; o++) {
#if BITS
        UNROLL for (int i = 0; i < 8; i++) {
          const uint level = fetched[a][o].words[i * BITS / 32] >> (i * BITS % 32);
          w[o].at[i] = scale[a][o] * float(level & ((1 << BITS) - 1)) + offset[a][o];
        }
#else
        w[o] = widen(fetched[a][o]);
#endif
      }
#ifdef NORM_WIDTH
      const Eight<float> gains = load8_aligned(table + chunk * 8);
      const Eight<float> shifts = load8_aligned(table + NORM_WIDTH + chunk * 8);
#endif
#ifdef SHIFTS
      const Eight<float> shares = load8_aligned(table + (2 + layer) * NORM_WIDTH + chunk * 8);
#endif
      UNROLL for (int r = 0; r < TILE; r++) {
        const int from = (min(first_row + r, rows - 1) * chunks + chunk) * 8;
        Eight<float> values = load8(x + from);
#ifdef SHIFTS
        const Eight<float> before = load8(previous + from);
#endif
#ifdef NORM_WIDTH
        UNROLL for (int i = 0; i < 8; i++) {
          values.at[i] = (values.at[i] - means[r]) * spreads[r] * gains.at[i] + shifts.at[i];
        }
#endif
#ifdef SHIFTS
        if (run == 0 && warp == 0) {
          UNROLL for (int i = 0; i < 8; i++) last[from + i] = values.at[i];
        }
        UNROLL for (int i = 0; i < 8; i++) {
          values.at[i] += (before.at[i] - values.at[i]) * shares.at[i];
        }
#endif
        UNROLL for (int o = 0; o < OUTS; o++) {
          UNROLL for (int i = 0; i < 8; i++) sums[r][o] += values.at[i] * w[o].at[i];
        }
      }
    }
  }
}

float own = 0.0f;
UNROLL for (int r = 0; r < TILE; r++) {
  UNROLL for (int o = 0; o < OUTS; o++) {
    const float sum = lanes_sum<WARP>(sums[r][o]);
    if (lane == r * OUTS + o) own = sum;
  }
}
if (finishes) y[at] = activate(own + shift, activation) * times + plus;
