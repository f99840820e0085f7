// One token of the recurrence of RWKV 5 and 6, or of 7, with the head norm and the gate.
//
// The time goes in moving the (key, value) state, which a block reads and writes once for its head.
// A thread holds four values of every PARTS-th key, and a warp holds whole columns.
//
// With EXPANSIONS, the block first makes its head's w, a, gate and v_mix from their low ranks.

#define WIDTH (HEADS * SIZE)
#define PARTS (THREADS * 4 / SIZE)
#define KEYS (SIZE / PARTS)
#define QUADS (WARP / PARTS)
#define LAPS (SIZE / WARP)

SHARED float rs[SIZE];
SHARED float keeps[SIZE];
SHARED float ks[SIZE];
SHARED float vs[SIZE];
SHARED float ys[SIZE];
#if VERSION == 7
SHARED float erases[SIZE];
SHARED float overwrites[SIZE];
#endif

const int item = block / HEADS, head = block % HEADS * SIZE;
const int part = lane / QUADS, column = (warp * QUADS + lane % QUADS) * 4;
const long own = long(block) * SIZE * SIZE + part * SIZE + column;

// Blocks start roughly in order, so each asks for the state that a later one will read.
#define PREFETCH_STATE(of) prefetch(state + long(of) * SIZE * SIZE, SIZE * SIZE * 4)
if (thread_id == 0) {
  if (block < AHEAD) PREFETCH_STATE(block);
  if (block + AHEAD < blocks) PREFETCH_STATE(block + AHEAD);
  PREFETCH_PARAMETERS
}
#ifdef EXPANSIONS
#define EXPAND(n, RANK, BIAS, ACTIVATION) prefetch(weights##n + head * RANK, SIZE * RANK * sizeof(*weights##n));
if (thread_id == 0) { EXPANSIONS }
#undef EXPAND
#endif
wait_for_inputs();

Four<float> held[KEYS];
UNROLL for (int i = 0; i < KEYS; i++) held[i] = load4_once(state + own + i * PARTS * SIZE);

// The first warp prepares the token, and finishes it.
float reads[LAPS], keys[LAPS], values[LAPS], gains[LAPS], biases[LAPS], gates[LAPS], shares[LAPS];
#if VERSION == 7
float firsts[LAPS], erase_weights[LAPS], rate_weights[LAPS];
#endif
if (warp == 0) {
  UNROLL for (int lap = 0; lap < LAPS; lap++) {
    const int channel = head + lap * WARP + lane, at = item * WIDTH + channel;
    reads[lap] = float(r[at]), keys[lap] = float(k[at]), values[lap] = float(v[at]);
    gains[lap] = norm_weight[channel], biases[lap] = norm_bias[channel];
#if VERSION == 7
    shares[lap] = r_k[channel], erase_weights[lap] = k_k[channel], rate_weights[lap] = k_a[channel];
#if MIXES_VALUES
    firsts[lap] = float(v_first[at]);
#endif
#else
    shares[lap] = bonus[channel];
#endif
  }
}

#ifdef EXPANSIONS
#define SHARERS (THREADS / SIZE)
SHARED float expanded[4][SIZE];
float products[4];
const int own_channel = head + thread_id / SHARERS, own_chunk = thread_id % SHARERS * 8;
#define EXPAND(n, RANK, BIAS, ACTIVATION)                                                  \
  products[n] = own_chunk ? 0.0f : BIAS;                                                   \
  UNROLL for (int lap = 0; lap < RANK; lap += 8 * SHARERS) {                               \
    const int from = min(lap + own_chunk, RANK - 8);                                       \
    const Eight<float> low = widen(load8(low##n + item * RANK + from));            \
    const Eight<float> row = widen(load8_aligned(weights##n + own_channel * RANK + from)); \
    float sum = 0.0f;                                                                      \
    UNROLL for (int i = 0; i < 8; i++) sum += low.at[i] * row.at[i];                       \
    products[n] += lap + own_chunk < RANK ? sum : 0.0f;                                    \
  }
EXPANSIONS
#undef EXPAND
#define EXPAND(n, RANK, BIAS, ACTIVATION)        \
  products[n] = lanes_sum<SHARERS>(products[n]); \
  if (own_chunk == 0) expanded[n][own_channel - head] = activate(products[n], ACTIVATION);
EXPANSIONS
barrier();
#define LOW_RANK(n, name) expanded[n][c]
#else
#define LOW_RANK(n, name) float(name[at])
#endif

float own_share = 0.0f;  // how much of its own value the token reads
if (warp == 0) {
  float decays[LAPS];
#if VERSION == 7
  float erased[LAPS], rates[LAPS], erase_square = 0.0f;
#endif
  UNROLL for (int lap = 0; lap < LAPS; lap++) {
    const int c = lap * WARP + lane, channel = head + c, at = item * WIDTH + channel;
#if GATED
    gates[lap] = LOW_RANK(2, gate);
#else
    gates[lap] = 1.0f;
#endif
#if VERSION == 7
    decays[lap] = exp(-MAX_DECAY_RATE * LOW_RANK(0, w)), rates[lap] = LOW_RANK(1, a);
#if MIXES_VALUES
    values[lap] += (firsts[lap] - values[lap]) * LOW_RANK(3, v_mix);
#endif
    erased[lap] = keys[lap] * erase_weights[lap], erase_square += erased[lap] * erased[lap];
    keys[lap] *= 1.0f + (rates[lap] - 1.0f) * rate_weights[lap];
#else
    decays[lap] = exp(-exp(float(w[DECAY_INDEX])));
#endif
    own_share += reads[lap] * keys[lap] * shares[lap];
  }
  own_share = lanes_sum<WARP>(own_share);
#if VERSION == 7
  const float unit = rsqrt(max(lanes_sum<WARP>(erase_square), 1e-24f));
#endif
  UNROLL for (int lap = 0; lap < LAPS; lap++) {
    const int c = lap * WARP + lane;
    rs[c] = reads[lap], ks[c] = keys[lap], vs[c] = values[lap], keeps[c] = decays[lap];
#if VERSION == 7
    erases[c] = erased[lap] * unit, overwrites[c] = erased[lap] * unit * rates[lap];
#endif
  }
}
barrier();

UNROLL for (int j = 0; j < 4; j++) {
  const float value = vs[column + j];
  float read = 0.0f;
#if VERSION == 7
  float old = 0.0f;
  UNROLL for (int i = 0; i < KEYS; i++) old += erases[i * PARTS + part] * held[i].at[j];
  old = lanes_sum<PARTS, QUADS>(old);
#endif
  UNROLL for (int i = 0; i < KEYS; i++) {
    const int key = i * PARTS + part;
#if VERSION == 7
    held[i].at[j] = held[i].at[j] * keeps[key] + ks[key] * value - overwrites[key] * old;
    read += rs[key] * held[i].at[j];
#else
    read += rs[key] * held[i].at[j];
    held[i].at[j] = held[i].at[j] * keeps[key] + ks[key] * value;
#endif
  }
  read = lanes_sum<PARTS, QUADS>(read);
  if (part == 0) ys[column + j] = read;
}
UNROLL for (int i = 0; i < KEYS; i++) {
  const Four<float> four = held[i];
  store4_once(next_state + own + i * PARTS * SIZE, four.at[0], four.at[1], four.at[2], four.at[3]);
}
barrier();

if (warp == 0) {
  float results[LAPS], sum = 0.0f, square = 0.0f;
  UNROLL for (int lap = 0; lap < LAPS; lap++) {
    sum += results[lap] = ys[lap * WARP + lane] + (VERSION == 7 ? 0.0f : own_share * values[lap]);
  }
  const float mean = lanes_sum<WARP>(sum) / SIZE;
  UNROLL for (int lap = 0; lap < LAPS; lap++) {
    results[lap] -= mean, square += results[lap] * results[lap];
  }
  const float scale = rsqrt(lanes_sum<WARP>(square) / SIZE + HEAD_NORM_EPS);
  UNROLL for (int lap = 0; lap < LAPS; lap++) {
    const float normed = results[lap] * scale * gains[lap] + biases[lap];
    const float result = normed + (VERSION == 7 ? own_share * values[lap] : 0.0f);
    store(y + item * WIDTH + head + lap * WARP + lane, result * gates[lap]);
  }
}
