// Copies between addresses. CUDA only. `table` has a (from, to, bytes) for every `pieces` blocks, and
// to copy from address 0 is to write zeros.

const long* entry = table + block / pieces * 3;
const char* from = (const char*)entry[0];
char* to = (char*)entry[1];
const long bytes = entry[2], first = block % pieces * THREADS + thread_id;

if ((entry[0] | entry[1] | bytes) % 16 == 0) {
  for (long at = first * 16; at < bytes; at += pieces * THREADS * 16) {
    *(Four<uint>*)(to + at) = from ? *(const Four<uint>*)(from + at) : Four<uint>();
  }
} else {
  for (long at = first; at < bytes; at += pieces * THREADS) to[at] = from ? from[at] : 0;
}
