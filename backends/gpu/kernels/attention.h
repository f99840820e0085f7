// A block answers one query of one head. A team of lanes takes AHEAD keys at a time, eight
// channels each, and keeps a running softmax; the teams' answers are merged at the end.
//
// If CACHED, `keys` and `values` are the new tokens', and earlier ones are in `storage`, which is
// (slots, 2, width). Each block stores its own token there, and none reads a slot being written.

#define WIDTH (HEADS * SIZE)
#define LANES (SIZE / 8)
#define TEAMS (THREADS / LANES)
SHARED float tops[WARPS];
SHARED float totals[WARPS];
SHARED float answers[WARPS][SIZE];

const int token = block / HEADS, row = token / time;
const int team = thread_id / LANES, part = thread_id % LANES * 8;
const int head = block % HEADS * SIZE, column = head + part;
const Eight<float> query = widen(load8(queries + long(token) * WIDTH + column));

#if CACHED
const int past = start[row], begin = 0, end = past + token % time + 1;
const long first_key = long(row) * time - past;
#else
const int begin = BEGIN, end = END;
const long first_key = long(ITEM) * length;
#endif

float top = -1e30f, total = 0.0f, answer[8];
UNROLL for (int i = 0; i < 8; i++) answer[i] = 0.0f;

for (int first = begin; first < end; first += AHEAD * TEAMS) {
  Eight<STORED> own_keys[AHEAD], own_values[AHEAD];
  UNROLL for (int a = 0; a < AHEAD; a++) {
    const int position = min(first + a * TEAMS + team, end - 1);
    const long at = (first_key + position) * WIDTH + column;
#if CACHED
    if (position < past) {
      const long stored = long(slots[row * length + position]) * 2 * WIDTH + column;
      own_keys[a] = load8_aligned(storage + stored);
      own_values[a] = load8_aligned(storage + stored + WIDTH);
    } else {
      const Eight<float> key = widen(load8(keys + at)), value = widen(load8(values + at));
      UNROLL for (int i = 0; i < 8; i++) {
        own_keys[a].at[i] = narrow(key.at[i], STORED());
        own_values[a].at[i] = narrow(value.at[i], STORED());
      }
    }
#else
    own_keys[a] = load8(keys + at), own_values[a] = load8(values + at);
#endif
  }
  float scores[AHEAD], higher = top;
  UNROLL for (int a = 0; a < AHEAD; a++) {
    float score = 0.0f;
    UNROLL for (int i = 0; i < 8; i++) score += query.at[i] * float(own_keys[a].at[i]);
    scores[a] = lanes_sum<LANES>(score) * rsqrt(float(SIZE));
    higher = max(higher, scores[a]);
  }
  const float kept = fast_exp(top - higher);
  top = higher, total *= kept;
  UNROLL for (int i = 0; i < 8; i++) answer[i] *= kept;
  UNROLL for (int a = 0; a < AHEAD; a++) {
    const float share = first + a * TEAMS + team < end ? fast_exp(scores[a] - top) : 0.0f;
    total += share;
    UNROLL for (int i = 0; i < 8; i++) answer[i] += share * float(own_values[a].at[i]);
  }
}

float warp_top = top;
UNROLL for (int mask = LANES; mask < WARP; mask *= 2) {
  warp_top = max(warp_top, swap_lanes(warp_top, mask));
}
const float kept = fast_exp(top - warp_top);
total = lanes_sum<WARP / LANES, LANES>(total * kept);
if (lane == 0) tops[warp] = warp_top, totals[warp] = total;
UNROLL for (int i = 0; i < 8; i++) {
  const float sum = lanes_sum<WARP / LANES, LANES>(answer[i] * kept);
  if (lane < LANES) answers[warp][part + i] = sum;
}
barrier();

if (thread_id < SIZE) {
  const long at = long(token) * WIDTH + head + thread_id;
#if CACHED
  DEVICE STORED* own = (DEVICE STORED*)storage + long(slots[row * length + end - 1]) * 2 * WIDTH;
  const float key = float(keys[at]), value = float(values[at]);
  store(own + head + thread_id, key);
  store(own + WIDTH + head + thread_id, value);
  if (block == 0 && thread_id == 0) next_ticket[0] = 0;
#endif
  float sum = 0.0f, weight = 0.0f;
  UNROLL for (int w = 0; w < WARPS; w++) top = max(top, tops[w]);
  UNROLL for (int w = 0; w < WARPS; w++) {
    const float share = fast_exp(tops[w] - top);
    sum += share * answers[w][thread_id], weight += share * totals[w];
  }
  store(y + at, sum / weight);
}
