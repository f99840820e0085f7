// A block folds WIDTH elements of VALUE, which expressions.py wrote, into one float32.

SHARED float partial[WARPS];
float result = IDENTITY;
for (int first = thread_id; first < WIDTH; first += 16 * THREADS) {
  float values[16];
  UNROLL for (int i = 0; i < 16; i++) {
    const int column = min(first + i * THREADS, WIDTH - 1);
    values[i] = VALUE;
  }
  UNROLL for (int i = 0; i < 16; i++) {
    if (first + i * THREADS < WIDTH) result = FOLD(result, values[i]);
  }
}
UNROLL for (int mask = WARP / 2; mask > 0; mask /= 2) {
  const float other = swap_lanes(result, mask);
  result = FOLD(result, other);
}
if (lane == 0) partial[warp] = result;
barrier();
if (thread_id == 0) {
  UNROLL for (int w = 1; w < WARPS; w++) result = FOLD(result, partial[w]);
  y[block] = result;
}
