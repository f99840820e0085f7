// Copies bytes from an address, given in halves, into a new array. CUDA only.

const auto from = (const uchar*)(long(high) << 32 | uint(low));
const long at = (long(block) * THREADS + thread_id) * 16, count = long(rows) * row_bytes;
if (is_aligned(from) && at + 16 <= count) {
  *(Four<uint>*)(y + at) = *(const Four<uint>*)(from + at);
} else {
  for (long i = at; i < count && i < at + 16; i++) y[i] = from[i];
}
if (at == 0) ticket[0] = 0;
