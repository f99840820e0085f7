// RWKV-4's recurrence. A thread walks one channel through the whole sequence.

const int spans = (WIDTH + THREADS - 1) / THREADS;
const int item = block / spans, column = block % spans * THREADS + thread_id;

if (column < WIDTH) {
  const int own = item * 3 * WIDTH + column;
  const float log_decay = -exp(decay[column]), boost = bonus[column];
  float total = state[own], weight = state[own + WIDTH], exponent = state[own + 2 * WIDTH];
  for (int t = 0; t < time; t++) {
    const long at = (long(item) * time + t) * WIDTH + column;
    const float key = float(k[at]), value = float(v[at]);
    float top = max(exponent, boost + key);
    float past = exp(exponent - top), now = exp(boost + key - top);
    store(y + at, float(r[at]) * (past * total + now * value) / (past * weight + now));
    top = max(exponent + log_decay, key);
    past = exp(exponent + log_decay - top), now = exp(key - top);
    total = past * total + now * value, weight = past * weight + now, exponent = top;
  }
  next_state[own] = total;
  next_state[own + WIDTH] = weight;
  next_state[own + 2 * WIDTH] = exponent;
}
