// What follows a large matrix product, in one pass. A block takes EACH * THREADS columns of a row.

const int spans = (WIDTH + EACH * THREADS - 1) / (EACH * THREADS);
const int first = block % spans * EACH * THREADS + thread_id;
const long row = long(block / spans) * WIDTH;

float values[EACH];
UNROLL for (int i = 0; i < EACH; i++) {
  const int column = min(first + i * THREADS, WIDTH - 1);
  const long at = row + column;
  values[i] = activate(float(product[at]) * SCALE + BIAS, ACTIVATION) * GATE + RESIDUAL;
}
UNROLL for (int i = 0; i < EACH; i++) {
  if (first + i * THREADS < WIDTH) store(y + row + first + i * THREADS, values[i]);
}
