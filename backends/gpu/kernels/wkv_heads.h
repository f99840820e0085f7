// The recurrence of RWKV 5 and 6, or of 7, with the head norm and the gate.
// A block walks one head through the whole sequence, with its (key, value) state in registers:
// PARTS neighbouring threads share a value's column. It goes TOKENS at a time, so that only the
// middle one of its three stages is serial.

#define WIDTH (HEADS * SIZE)
#define PARTS (THREADS / SIZE)
#define KEYS (SIZE / PARTS)
// A thread's keys come in runs that one load can fetch, and that lie in different banks.
#define RUN (KEYS % 4 == 0 ? 4 : 1)
#define KEY(i) (((i) / RUN * PARTS + part) * RUN + (i) % RUN)

SHARED float rs[TOKENS][SIZE];
SHARED float keeps[TOKENS][SIZE];
SHARED float ks[TOKENS][SIZE];
SHARED float vs[TOKENS][SIZE];
SHARED float ys[TOKENS][SIZE];
SHARED float bonuses[TOKENS];  // how much of its own value a token reads
#if VERSION == 7
SHARED float erases[TOKENS][SIZE];
SHARED float overwrites[TOKENS][SIZE];
SHARED float erase_scales[TOKENS];  // makes a unit key of the two above
#endif

const int head = block % HEADS * SIZE, column = thread_id / PARTS, part = thread_id % PARTS;
const long own = long(block) * SIZE * SIZE + column;
float held[KEYS];
UNROLL for (int i = 0; i < KEYS; i++) held[i] = state[own + KEY(i) * SIZE];

#ifdef EXPANSIONS
// One token, whose w, a, gate and v_mix are first made from their low ranks, for this head alone.
const int time = 1;
const auto r = wide + rows * R_START, k = wide + rows * K_START, v = wide + rows * V_START;
const auto k_k = table, k_a = table + WIDTH, r_k = table + 2 * WIDTH;
const auto norm_weight = table + 3 * WIDTH, norm_bias = table + 4 * WIDTH;
SHARED float expanded[4][SIZE];
#define EXPAND(n, START, RANK, BIAS, ACTIVATION)                                            \
  {                                                                                         \
    const float sum = shared_dot<RANK, PARTS>(narrow + rows * START + block / HEADS * RANK, \
                                              weights##n + (head + column) * RANK, part);   \
    if (part == n) expanded[n][column] = activate(sum + BIAS, ACTIVATION);                  \
  }
EXPANSIONS
barrier();
#define LOW_RANK(n, name) expanded[n][c]
#else
#define LOW_RANK(n, name) float(name[at])
#endif

for (int first = 0; first < time; first += TOKENS) {
  const int count = min(TOKENS, time - first);
  const long origin = (long(block / HEADS) * time + first) * WIDTH;

  // A warp prepares a token.
  for (int t = warp; t < count; t += WARPS) {
    float own_share = 0.0f, erase_square = 0.0f;
    UNROLL for (int lap = 0; lap < SIZE; lap += WARP) {
      const int c = lap + lane, channel = head + c;
      const long at = origin + t * WIDTH + channel;
      if (c < SIZE) {
        const float read = float(r[at]);
        float key = float(k[at]), value = float(v[at]);
#if VERSION == 7
        const float rate = LOW_RANK(1, a), erase = key * k_k[channel];
#if MIXES_VALUES
        value += (float(v_first[at]) - value) * LOW_RANK(3, v_mix);
#endif
        key *= 1.0f + (rate - 1.0f) * k_a[channel];
        keeps[t][c] = exp(-MAX_DECAY_RATE * LOW_RANK(0, w));
        erases[t][c] = erase, overwrites[t][c] = erase * rate;
        erase_square += erase * erase, own_share += read * key * r_k[channel];
#else
        keeps[t][c] = exp(-exp(float(w[DECAY_INDEX])));
        own_share += read * key * bonus[channel];
#endif
        rs[t][c] = read, ks[t][c] = key, vs[t][c] = value;
      }
    }
    own_share = lanes_sum<WARP>(own_share);
    if (lane == 0) bonuses[t] = own_share;
#if VERSION == 7
    erase_square = lanes_sum<WARP>(erase_square);
    if (lane == 0) erase_scales[t] = 1.0f / max(erase_square, 1e-24f);
#endif
  }
  barrier();

  for (int t = 0; t < count; t++) {
    const float value = vs[t][column];
    float read = 0.0f;
#if VERSION == 7
    float old = 0.0f;
    UNROLL for (int i = 0; i < KEYS; i++) old += erases[t][KEY(i)] * held[i];
    old = lanes_sum<PARTS>(old) * erase_scales[t];
    UNROLL for (int i = 0; i < KEYS; i++) {
      held[i] = held[i] * keeps[t][KEY(i)] + ks[t][KEY(i)] * value - overwrites[t][KEY(i)] * old;
      read += rs[t][KEY(i)] * held[i];
    }
    read = lanes_sum<PARTS>(read);
#else
    UNROLL for (int i = 0; i < KEYS; i++) {
      read += rs[t][KEY(i)] * held[i];
      held[i] = held[i] * keeps[t][KEY(i)] + ks[t][KEY(i)] * value;
    }
    read = lanes_sum<PARTS>(read) + bonuses[t] * value;
#endif
    if (part == 0) ys[t][column] = read;
  }
  barrier();

  // The warp that prepared a token finishes it.
  for (int t = warp; t < count; t += WARPS) {
    float sum = 0.0f, square = 0.0f;
    for (int c = lane; c < SIZE; c += WARP) sum += ys[t][c];
    const float mean = lanes_sum<WARP>(sum) / SIZE;
    for (int c = lane; c < SIZE; c += WARP) square += (ys[t][c] - mean) * (ys[t][c] - mean);
    const float scale = rsqrt(lanes_sum<WARP>(square) / SIZE + HEAD_NORM_EPS);
    UNROLL for (int lap = 0; lap < SIZE; lap += WARP) {
      const int c = lap + lane, channel = head + c;
      const long at = origin + t * WIDTH + channel;
      if (c < SIZE) {
        float result = (ys[t][c] - mean) * scale * norm_weight[channel] + norm_bias[channel];
#if VERSION == 7
        result += bonuses[t] * vs[t][c];
#endif
#if GATED
        result *= LOW_RANK(2, gate);
#endif
        store(y + at, result);
      }
    }
  }
}

UNROLL for (int i = 0; i < KEYS; i++) next_state[own + KEY(i) * SIZE] = held[i];
