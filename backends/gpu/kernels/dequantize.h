// Expands quantised weights for cuBLAS. A thread takes eight.

const long chunk = long(block) * THREADS + thread_id;
if (chunk < CHUNKS) {
  const float scale = float(scales[chunk / (GROUP / 8)]), offset = float(offsets[chunk / (GROUP / 8)]);
  Eight<float> values;
  UNROLL for (int i = 0; i < 8; i++) {
    const uint level = words[chunk * (BITS / 4) + i * BITS / 32] >> (i * BITS % 32);
    values.at[i] = scale * float(level & ((1 << BITS) - 1)) + offset;
  }
  store8(y + chunk * 8, values);
}
