// What follows a large matrix product, in one pass. A thread takes one vector.

const long at = (long(block) * THREADS + thread_id) * VECTOR;
const int column = at % WIDTH;

if (at < long(rows) * WIDTH) {
  Eight<float> values = load_vector(product, at);
  const Eight<float> biases = BIAS, gates = GATE, residuals = RESIDUAL;
  UNROLL for (int i = 0; i < VECTOR; i++) {
    const float value = activate(values.at[i] * SCALE + biases.at[i], ACTIVATION);
    values.at[i] = value * gates.at[i] + residuals.at[i];
  }
  store_vector(y, at, values);
}
