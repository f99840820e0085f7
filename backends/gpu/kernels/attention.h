// A block answers one query of one head. A team of lanes takes a key at a time, eight channels
// each, and keeps a running softmax; the teams' answers are merged at the end.
//
// If CACHED, `keys` and `values` are the new tokens', and earlier ones are in `storage`, which is
// (slots, 2, width). Each block stores its own token there, and none reads a slot being written.

#define WIDTH (HEADS * SIZE)
#define LANES (SIZE / 8)
#define TEAMS (THREADS / LANES)
SHARED float tops[TEAMS];
SHARED float totals[TEAMS];
SHARED float answers[TEAMS][SIZE];

const int token = block / HEADS, row = token / time;
const int team = thread_id / LANES, part = thread_id % LANES * 8;
const int head = block % HEADS * SIZE, column = head + part;

#if CACHED
const int past = start[row], count = past + token % time + 1;
const long first_key = long(row) * time - past;
if (thread_id < SIZE) {
  DEVICE STORED* own = (DEVICE STORED*)storage + long(slots[row * length + count - 1]) * 2 * WIDTH;
  const int channel = head + thread_id;
  store(own + channel, float(keys[long(token) * WIDTH + channel]));
  store(own + WIDTH + channel, float(values[long(token) * WIDTH + channel]));
}
if (block == 0 && thread_id == 0) next_ticket[0] = 0;
#else
const int count = length;
const long first_key = long(ITEM) * length;
#endif

const Eight<float> query = widen(load8(queries + long(token) * WIDTH + column));
float top = -1e30f, total = 0.0f, answer[8];
UNROLL for (int i = 0; i < 8; i++) answer[i] = 0.0f;

for (int first = 0; first < count; first += TEAMS) {
  const int position = min(first + team, count - 1);
  Eight<float> key, value;
#if CACHED
  if (position < past) {
    const long at = long(slots[row * length + position]) * 2 * WIDTH + column;
    const auto k = load8(storage + at), v = load8(storage + at + WIDTH);
    key = widen(k), value = widen(v);
  } else
#endif
  {
    const long at = (first_key + position) * WIDTH + column;
    const auto k = load8(keys + at);
    const auto v = load8(values + at);
    key = widen(k), value = widen(v);
  }
  float score = 0.0f;
  UNROLL for (int i = 0; i < 8; i++) score += query.at[i] * key.at[i];
  score = lanes_sum<LANES>(score) * rsqrt(float(SIZE));
  if (first + team < count) {
    const float higher = max(top, score), kept = exp(top - higher), share = exp(score - higher);
    top = higher, total = total * kept + share;
    UNROLL for (int i = 0; i < 8; i++) answer[i] = answer[i] * kept + share * value.at[i];
  }
}

if (part == 0) tops[team] = top, totals[team] = total;
UNROLL for (int i = 0; i < 8; i++) answers[team][part + i] = answer[i];
barrier();
if (thread_id < SIZE) {
  const int used = min(count, TEAMS);
  float sum = 0.0f, weight = 0.0f;
  for (int i = 0; i < used; i++) top = max(top, tops[i]);
  for (int i = 0; i < used; i++) {
    const float share = exp(tops[i] - top);
    sum += share * answers[i][thread_id], weight += share * totals[i];
  }
  store(y + long(token) * WIDTH + head + thread_id, sum / weight);
}
