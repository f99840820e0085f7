// Normalises each head of what wkv_scan.h gave, adds RWKV-7's share of each token's own value, and
// gates the sum. A thread takes eight channels.

#define LANES (SIZE / 8)
const long wanted = (long(block) * THREADS + thread_id) * 8, count = long(rows) * WIDTH;
const long at = wanted < count ? wanted : count - 8;
const int column = at % WIDTH;

Eight<float> values = load_vector(x, at);
const Eight<float> gains = load_vector(norm_weight, column), biases = load_vector(norm_bias, column);
const Eight<float> added = OWN_VALUES, gates = GATE;
float sum = 0.0f, square = 0.0f;
UNROLL for (int i = 0; i < 8; i++) sum += values.at[i];
const float mean = lanes_sum<LANES>(sum) / SIZE;
UNROLL for (int i = 0; i < 8; i++) values.at[i] -= mean, square += values.at[i] * values.at[i];
const float scale = rsqrt(lanes_sum<LANES>(square) / SIZE + HEAD_NORM_EPS);
UNROLL for (int i = 0; i < 8; i++) {
  values.at[i] = (values.at[i] * scale * gains.at[i] + biases.at[i] + added.at[i]) * gates.at[i];
}
if (wanted < count) store_vector(y, at, values);
