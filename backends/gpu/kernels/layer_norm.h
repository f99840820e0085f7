// A block normalises a row, which it reads once and holds in registers.

#define EACH ((WIDTH + THREADS - 1) / THREADS)
SHARED float sums[WARPS];
SHARED float squares[WARPS];
const long row = long(block) * WIDTH;

float values[EACH], gains[EACH], shifts[EACH], sum = 0.0f, square = 0.0f;
UNROLL for (int i = 0; i < EACH; i++) {
  const int column = min(thread_id + i * THREADS, WIDTH - 1);
  values[i] = float(x[row + column]), gains[i] = WEIGHT, shifts[i] = BIAS;
  if (thread_id + i * THREADS < WIDTH) sum += values[i];
}
const float mean = block_sum(sum, sums, warp, lane) / WIDTH;
UNROLL for (int i = 0; i < EACH; i++) {
  values[i] -= mean;
  if (thread_id + i * THREADS < WIDTH) square += values[i] * values[i];
}
const float scale = rsqrt(block_sum(square, squares, warp, lane) / WIDTH + EPS);
UNROLL for (int i = 0; i < EACH; i++) {
  const int column = thread_id + i * THREADS;
  if (column < WIDTH) store(y + row + column, values[i] * scale * gains[i] + shifts[i]);
}
