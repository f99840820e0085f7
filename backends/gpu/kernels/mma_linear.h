// Several independent linear layers on tensor cores, with their epilogues. CUDA only.
//
// SPLIT warps make OUTPUT_TILES * 16 outputs for ROW_TILES * 8 rows. They take turns at spans of 64
// inputs, and add up their sums at the end. Weights go from memory straight to registers: a sum has
// no order, so each lane takes whichever inputs of a span it can load 16 bytes at a time.

#define OUTS (WARPS / SPLIT * OUTPUT_TILES * 16)
#define ROWS (ROW_TILES * 8)
#if BITS
#define INPUT(chunk) (16 * quarter + 8 * (chunk))
struct alignas(2 * BITS) Levels {
  uint words[BITS / 2];
};
struct Fetched {
  Levels levels;
  float16_t scale, offset;
};
auto scales = scales0;
auto offsets = offsets0;
#define CHOOSE_LEVELS(n) scales = scales##n, offsets = offsets##n
#else
#define INPUT(chunk) (8 * quarter + 32 * (chunk))
struct Fetched {
  Four<uint> pairs[2];
};
#define CHOOSE_LEVELS(n)
#endif

const int row_blocks = (rows + ROWS - 1) / ROWS;
const int first_row = block % row_blocks * ROWS, run = block / row_blocks;
const int line = lane / 4, quarter = lane % 4;  // the weights' line, and also the input's row
const int turn = warp % SPLIT, first_line = warp / SPLIT * OUTPUT_TILES * 16 + line;

// Each layer has a range of runs, and all share the one loop below.
auto x = x0;
auto weights = weights0;
auto y = y0;
const float* bias = nullptr;
int inputs = 0, outputs = 0, first_output = 0;
Activation activation = ACT_none;
#define LAYER(n, FIRST_RUN, X, INPUTS, OUTPUTS, BIAS, ACTIVATION, MIX) \
  if (run >= FIRST_RUN) {                                              \
    x = X, weights = weights##n, y = y##n, bias = BIAS;                \
    CHOOSE_LEVELS(n);                                                  \
    inputs = INPUTS, outputs = OUTPUTS, activation = ACTIVATION;       \
    first_output = (run - FIRST_RUN) * OUTS;                           \
  }
LAYERS

// Past the end of a line the last weights are read again, and meet inputs of zero.
Fetched fetched[AHEAD][OUTPUT_TILES * 2];
const auto fetch = [&](int a, int span) {
  UNROLL for (int o = 0; o < OUTPUT_TILES * 2; o++) {
    const long start = long(min(first_output + first_line + o * 8, outputs - 1)) * inputs;
#if BITS
    const long from = start + min(span + INPUT(0), inputs - 16);
    fetched[a][o] = {load_once((const Levels*)weights + from / 16), scales[from / GROUP],
                     offsets[from / GROUP]};
#else
    UNROLL for (int c = 0; c < 2; c++) {
      const long from = start + min(span + INPUT(c), inputs - 8);
      fetched[a][o].pairs[c] = load_once((const Four<uint>*)(weights + from));
    }
#endif
  }
};
UNROLL for (int a = 0; a < AHEAD; a++) fetch(a, (a * SPLIT + turn) * 64);
const int own_output = first_output + thread_id % OUTS;
const float own_bias = bias != nullptr && own_output < outputs ? bias[own_output] : 0.0f;
wait_for_inputs();

float sums[OUTPUT_TILES][ROW_TILES][4] = {};
for (int first = turn * 64; first < inputs; first += AHEAD * SPLIT * 64) {
  Four<uint> pairs[AHEAD][2][ROW_TILES] = {};
  UNROLL for (int a = 0; a < AHEAD; a++) {
    UNROLL for (int c = 0; c < 2; c++) {
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
        const int column = first + a * SPLIT * 64 + INPUT(c), row = first_row + r * 8 + line;
        if (row < rows && (WHOLE_ROUNDS || column < inputs)) {
          pairs[a][c][r] = load_pairs(x + long(row) * inputs + column, OPERAND());
        }
      }
    }
  }
  issue_loads();
  UNROLL for (int a = 0; a < AHEAD; a++) {
    UNROLL for (int c = 0; c < 2; c++) {
      Four<uint> w[OUTPUT_TILES * 2];
      UNROLL for (int o = 0; o < OUTPUT_TILES * 2; o++) {
#if BITS
        const Fetched own = fetched[a][o];
        UNROLL for (int i = 0; i < 4; i++) {
#if BITS == 8
          const uint bytes = own.levels.words[2 * c + i / 2];
#else
          const uint word = own.levels.words[c];
          const uint bytes =
              pick_bytes(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, i / 2 ? 0x7362 : 0x5140);
#endif
          w[o].at[i] = dequantize_pair(bytes, i % 2, own.scale, own.offset);
        }
#else
        w[o] = fetched[a][o].pairs[c];
#endif
      }
      UNROLL for (int r = 0; r < ROW_TILES; r++) {
        const Four<uint> b = pairs[a][c][r];
        UNROLL for (int o = 0; o < OUTPUT_TILES; o++) {
          const Four<uint> upper = w[2 * o], lower = w[2 * o + 1];
          UNROLL for (int i = 0; i < 4; i += 2) {
            mma(sums[o][r], upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1], b.at[i],
                b.at[i + 1], OPERAND());
          }
        }
      }
    }
    if (!ONE_ROUND) fetch(a, first + (a + AHEAD) * SPLIT * 64);
  }
  if (ONE_ROUND) break;
}

// The warps' sums meet in shared memory, LAP tiles of rows at a time.
SHARED float partial[SPLIT][LAP * 8][OUTS + 4];
#define RESULTS ((LAP * 8 * OUTS + THREADS - 1) / THREADS)
UNROLL for (int lap = 0; lap < ROW_TILES; lap += LAP) {
  if (lap) barrier();
  UNROLL for (int o = 0; o < OUTPUT_TILES; o++) {
    UNROLL for (int r = 0; r < LAP; r++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const int output = first_line + o * 16 + i / 2 * 8;
        partial[turn][r * 8 + quarter * 2 + i % 2][output] = sums[o][lap + r][i];
      }
    }
  }
  float gates[RESULTS], residuals[RESULTS];
  UNROLL for (int n = 0; n < RESULTS; n++) {
    const int row = first_row + lap * 8 + (thread_id + n * THREADS) / OUTS;
    const long at = long(min(row, rows - 1)) * outputs + min(own_output, outputs - 1);
    gates[n] = GATE, residuals[n] = RESIDUAL;
  }
  barrier();
  UNROLL for (int n = 0; n < RESULTS; n++) {
    const int r = (thread_id + n * THREADS) / OUTS, row = first_row + lap * 8 + r;
    if (r < LAP * 8 && row < rows && own_output < outputs) {
      float sum = own_bias;
      UNROLL for (int w = 0; w < SPLIT; w++) sum += partial[w][r][thread_id % OUTS];
      store(y + long(row) * outputs + own_output, activate(sum, activation) * gates[n] + residuals[n]);
    }
  }
}
