// A block normalises one token, which it reads once and holds in registers.
//
// With MIXES, a token shift follows: the block also needs the token before, which it normalises
// too, unless that is `previous`.

#define EACH ((WIDTH / VECTOR + THREADS - 1) / THREADS)
#define COLUMN(e) min((thread_id + (e) * THREADS) * VECTOR, WIDTH - VECTOR)
#define OWNS(e) ((thread_id + (e) * THREADS) * VECTOR < WIDTH)
#ifdef MIXES
#define TOKENS 2
const int item = block / time, t = block % time;
#define MIX(n) prefetch(&mix##n[0], WIDTH * 4);
if (block == 0 && thread_id == 0) { MIXES }
#undef MIX
if (t == 0 && thread_id == 0) { prefetch(&previous[item * WIDTH], WIDTH * 4); }
#else
#define TOKENS 1
const int t = 0;
#endif
if (block == 0 && thread_id == 0) { PREFETCH_PARAMETERS }
wait_for_inputs();

SHARED float sums[TOKENS][WARPS];
SHARED float squares[TOKENS][WARPS];
const long row = long(block) * WIDTH;
Eight<float> normed[TOKENS][EACH], gains[EACH], biases[EACH];
UNROLL for (int e = 0; e < EACH; e++) {
  const int column = COLUMN(e);
  normed[0][e] = load_vector(x, row + column), gains[e] = WEIGHT, biases[e] = BIAS;
#ifdef MIXES
  normed[1][e] = t ? load_vector(x, row - WIDTH + column) : load_vector(previous, item * WIDTH + column);
#endif
}

UNROLL for (int back = 0; back < TOKENS; back++) {
  if (back > t) break;
  float sum = 0.0f, square = 0.0f;
  UNROLL for (int e = 0; e < EACH; e++) {
    UNROLL for (int i = 0; i < VECTOR; i++) sum += OWNS(e) ? normed[back][e].at[i] : 0.0f;
  }
  const float mean = block_sum(sum, sums[back], warp, lane) / WIDTH;
  UNROLL for (int e = 0; e < EACH; e++) {
    UNROLL for (int i = 0; i < VECTOR; i++) {
      const float distance = normed[back][e].at[i] -= mean;
      square += OWNS(e) ? distance * distance : 0.0f;
    }
  }
  const float scale = rsqrt(block_sum(square, squares[back], warp, lane) / WIDTH + EPS);
  UNROLL for (int e = 0; e < EACH; e++) {
    UNROLL for (int i = 0; i < VECTOR; i++) {
      normed[back][e].at[i] = normed[back][e].at[i] * scale * gains[e].at[i] + biases[e].at[i];
    }
  }
}

UNROLL for (int e = 0; e < EACH; e++) {
  if (!OWNS(e)) break;
  const int column = COLUMN(e);
  const Eight<float> now = normed[0][e];
#ifdef MIXES
  // Every load comes before the first store, which they could not pass.
#define MIX(n) Eight<float> mixed##n = load_vector(mix##n, column);
  MIXES
#undef MIX
#define MIX(n)                                                                        \
  UNROLL for (int i = 0; i < VECTOR; i++) {                                           \
    mixed##n.at[i] = now.at[i] + (normed[1][e].at[i] - now.at[i]) * mixed##n.at[i];   \
  }                                                                                   \
  store_vector(y##n, row + column, mixed##n);
  MIXES
  if (t == time - 1) store_vector(last, item * WIDTH + column, now);
#else
  store_vector(y, row + column, now);
#endif
}
