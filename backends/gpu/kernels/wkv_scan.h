// The recurrence of RWKV 5 and 6, or of 7, over a sequence. head_norm.h finishes its output.
//
// The columns of a head's (key, value) state never meet, so each block takes COLUMNS of them, and
// one prompt fills the card. It holds them in registers, four keys to a thread. Tokens go TOKENS
// at a time: the threads prepare them side by side, and fetch the next while they scan these.

#define WIDTH (HEADS * SIZE)
#define PARTS (SIZE / 4)
#define TOKENS (THREADS / PARTS)
#define SPLITS (SIZE / COLUMNS)

SHARED Four<float> rs[TOKENS][PARTS];
SHARED Four<float> keeps[TOKENS][PARTS];
SHARED Four<float> ks[TOKENS][PARTS];
SHARED float vs[TOKENS][COLUMNS];
SHARED float ys[TOKENS][COLUMNS];
#if VERSION == 7
SHARED Four<float> erases[TOKENS][PARTS];
SHARED Four<float> overwrites[TOKENS][PARTS];
#endif

// A team of PARTS threads prepares one token, and scans one column. Spare teams repeat a column.
const int team = thread_id / PARTS, part = thread_id % PARTS, column = team % COLUMNS;
const int item = block / SPLITS / HEADS, head = block / SPLITS % HEADS * SIZE;
const int first_column = block % SPLITS * COLUMNS, channel = head + part * 4;
const long own = long(block / SPLITS) * SIZE * SIZE + part * 4 * SIZE + first_column + column;
#define VALUES ((COLUMNS + PARTS - 1) / PARTS)
#define VALUE_COLUMN(n) ((part + (n) * PARTS) % COLUMNS)

float held[4], shares[4];
#if VERSION == 7
float erase_weights[4], rate_weights[4];
#endif
UNROLL for (int i = 0; i < 4; i++) {
  held[i] = state[own + i * SIZE];
#if VERSION == 7
  shares[i] = r_k[channel + i], erase_weights[i] = k_k[channel + i], rate_weights[i] = k_a[channel + i];
#else
  shares[i] = bonus[channel + i];
#endif
}

// Fetched inputs keep their types: to convert one is to wait for it.
r_type next_r[4];
k_type next_k[4];
w_type next_w[4];
v_type next_v[VALUES];
#if VERSION == 7
a_type next_a[4];
#endif
#if MIXES_VALUES
v_first_type next_first[VALUES];
v_mix_type next_mix[VALUES];
#endif

for (int first = -TOKENS; first < time; first += TOKENS) {
  float own_share = 0.0f;  // how much of its own value the token reads
  if (first >= 0) {
    Four<float> read, key, keep;
    UNROLL for (int i = 0; i < 4; i++) read.at[i] = float(next_r[i]), key.at[i] = float(next_k[i]);
#if VERSION == 7
    Four<float> erase, overwrite;
    float erase_square = 0.0f;
    UNROLL for (int i = 0; i < 4; i++) {
      erase.at[i] = key.at[i] * erase_weights[i], erase_square += erase.at[i] * erase.at[i];
      key.at[i] *= 1.0f + (float(next_a[i]) - 1.0f) * rate_weights[i];
      keep.at[i] = exp(-MAX_DECAY_RATE * float(next_w[i]));
    }
    const float unit = rsqrt(max(lanes_sum<PARTS>(erase_square), 1e-24f));
    UNROLL for (int i = 0; i < 4; i++) {
      erase.at[i] *= unit, overwrite.at[i] = erase.at[i] * float(next_a[i]);
    }
    erases[team][part] = erase, overwrites[team][part] = overwrite;
#else
    UNROLL for (int i = 0; i < 4; i++) keep.at[i] = exp(-exp(float(next_w[i])));
#endif
    rs[team][part] = read, ks[team][part] = key, keeps[team][part] = keep;
    UNROLL for (int i = 0; i < 4; i++) own_share += read.at[i] * key.at[i] * shares[i];
    own_share = lanes_sum<PARTS>(own_share);
    UNROLL for (int n = 0; n < VALUES; n++) {
      float value = float(next_v[n]);
#if MIXES_VALUES
      value += (float(next_first[n]) - value) * float(next_mix[n]);
#endif
      if (part < COLUMNS) vs[team][VALUE_COLUMN(n)] = value;
    }
  }

  const long next = (long(item) * time + min(first + TOKENS + team, time - 1)) * WIDTH;
  UNROLL for (int i = 0; i < 4; i++) {
    const long at = next + channel;
    next_r[i] = r[at + i], next_k[i] = k[at + i], next_w[i] = w[DECAY_INDEX + i];
#if VERSION == 7
    next_a[i] = a[at + i];
#endif
  }
  UNROLL for (int n = 0; n < VALUES; n++) {
    const long at = next + head + first_column + VALUE_COLUMN(n);
    next_v[n] = v[at];
#if MIXES_VALUES
    next_first[n] = v_first[at], next_mix[n] = v_mix[at];
#endif
  }
  if (first < 0) continue;
  barrier();

  // The sums over a team wait until after the serial part, where they can overlap.
  float partial[TOKENS];
  UNROLL for (int t = 0; t < TOKENS; t++) {
    const Four<float> read = rs[t][part], keep = keeps[t][part], key = ks[t][part];
    const float value = vs[t][column];
    const bool real = first + t < time;
    partial[t] = 0.0f;
#if VERSION == 7
    const Four<float> erase = erases[t][part], overwrite = overwrites[t][part];
    float old = 0.0f;
    UNROLL for (int i = 0; i < 4; i++) old += erase.at[i] * held[i];
    old = lanes_sum<PARTS>(old);
#endif
    UNROLL for (int i = 0; i < 4; i++) {
#if VERSION == 7
      const float after = held[i] * keep.at[i] + key.at[i] * value - overwrite.at[i] * old;
      partial[t] += read.at[i] * after;
#else
      const float after = held[i] * keep.at[i] + key.at[i] * value;
      partial[t] += read.at[i] * held[i];
#endif
      held[i] = real ? after : held[i];
    }
  }
  UNROLL for (int t = 0; t < TOKENS; t++) {
    const float sum = lanes_sum<PARTS>(partial[t]);
    if (part == 0) ys[t][column] = sum;
  }
  barrier();

  if (first + team < time && part < COLUMNS) {
    UNROLL for (int n = 0; n < VALUES; n++) {
      const int c = VALUE_COLUMN(n);
      const long at = (long(item) * time + first + team) * WIDTH + head + first_column + c;
#if VERSION == 7
      y[at] = ys[team][c], own_values[at] = own_share * vs[team][c];
#else
      y[at] = ys[team][c] + own_share * vs[team][c];
#endif
    }
  }
}

UNROLL for (int i = 0; i < 4; i++) next_state[own + i * SIZE] = held[i];
