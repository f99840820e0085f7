// Several independent linear layers on a few float32 rows, with their epilogues.
// A warp makes OUTS outputs for TILE rows; its lanes take turns at chunks of eight weights.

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
int chunks = 0, outputs = 0, first_output = 0;
Activation activation = ACT_none;
#define LAYER(n, FIRST_RUN, INPUTS, OUTPUTS, BIAS, ACTIVATION)   \
  if (run >= FIRST_RUN) {                                        \
    x = x##n, weights = weights##n, y = y##n, bias = BIAS;       \
    CHOOSE_LEVELS(n);                                            \
    chunks = INPUTS / 8, outputs = OUTPUTS;                      \
    first_output = ((run - FIRST_RUN) * WARPS + warp) * OUTS;    \
    activation = ACTIVATION;                                     \
  }
LAYERS

// The one result that this lane will finish. Its extras are asked for now, to arrive in time.
const int row = first_row + lane / OUTS, output = first_output + lane % OUTS;
const bool finishes = lane < TILE * OUTS && row < rows && output < outputs;
const int at = finishes ? row * outputs + output : 0;
const float shift = finishes && bias != nullptr ? bias[output] : 0.0f;
const float times = GATE, plus = RESIDUAL;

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
      UNROLL for (int r = 0; r < TILE; r++) {
        const Eight<float> values = load8(x + (min(first_row + r, rows - 1) * chunks + chunk) * 8);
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
