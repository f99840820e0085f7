// Attention from many queries, on Hopper's warpgroup tensor cores. The head size is 64.
//
// Each four warps take 64 queries of one head, and keep a running softmax over tiles of 64 keys.
// The block copies a tile's keys and values to shared memory two tiles before they are needed.

#define WIDTH (HEADS * 64)
#define QUERIES (THREADS / 2)
#define STAGES 3
TILE_MEMORY Eight<y_type> tiles[STAGES][2][64][8];

const int spans = (time + QUERIES - 1) / QUERIES;
const int item = block / spans / HEADS, head = block / spans % HEADS * 64;
const int first_query = block % spans * QUERIES + warp * 16 + lane / 4, pair = lane % 4 * 2;

// A row's chunks are swizzled as the tensor cores expect. Past the end, the last row is repeated.
const auto start_tile = [&](int tile) {
  UNROLL for (int n = 0; n < 512 / THREADS; n++) {
    const int row = (thread_id + n * THREADS) / 8, chunk = thread_id % 8;
    const long at = (long(item) * length + min(tile * 64 + row, length - 1)) * WIDTH + head + chunk * 8;
    start_copy(&tiles[tile % STAGES][0][row][chunk ^ row % 8], keys + at);
    start_copy(&tiles[tile % STAGES][1][row][chunk ^ row % 8], values + at);
  }
  end_copy_group();
};
start_tile(0), start_tile(1);

// A lane has two rows, 8 apart, and of each 8 columns a pair.
uint own_queries[16];
UNROLL for (int i = 0; i < 16; i++) {
  const long row = long(item) * time + min(first_query + i % 2 * 8, time - 1);
  own_queries[i] = *(const uint*)(queries + row * WIDTH + head + i / 2 * 8 + pair);
}

const float scale = 0.125f * 1.44269504f;  // over the root of the head size, and for exp2
float answers[32] = {}, scores[32] = {}, tops[2] = {-1e30f, -1e30f}, totals[2] = {};
for (int tile = 0; tile * 64 < length; tile++) {
  wait_for_all_but_last_copy_group();
  barrier();
  start_tile(tile + 2);
  // A copy that the compiler cannot see through. CUDA 13.0's overwrites the registers of an operand
  // that stays the same from one round to the next.
  uint copied[16];
  UNROLL for (int i = 0; i < 16; i++) copied[i] = own_queries[i] ^ (tile & zero);
  warpgroup_product<false>(scores, copied, tiles[tile % STAGES][0], y_type());
  if (tile * 64 + 64 > length) {
    UNROLL for (int i = 0; i < 32; i++) {
      if (tile * 64 + i / 4 * 8 + pair + i % 2 >= length) scores[i] = -INFINITY;
    }
  }
  float higher[2] = {tops[0], tops[1]}, kept[2];
  UNROLL for (int i = 0; i < 32; i++) higher[i / 2 % 2] = max(higher[i / 2 % 2], scores[i]);
  UNROLL for (int r = 0; r < 2; r++) {
    UNROLL for (int mask = 1; mask < 4; mask *= 2) higher[r] = max(higher[r], swap_lanes(higher[r], mask));
    kept[r] = fast_exp2((tops[r] - higher[r]) * scale);
    tops[r] = higher[r], totals[r] *= kept[r];
  }
  uint shares[16];
  UNROLL for (int i = 0; i < 16; i++) {
    const float shift = tops[i % 2] * scale;
    const float a = fast_exp2(scores[2 * i] * scale - shift), b = fast_exp2(scores[2 * i + 1] * scale - shift);
    shares[i] = pack_pair(a, b, y_type()), totals[i % 2] += a + b;
    answers[2 * i] *= kept[i % 2], answers[2 * i + 1] *= kept[i % 2];
  }
  warpgroup_product<true>(answers, shares, tiles[tile % STAGES][1], y_type());
}
wait_for_all_copies();

UNROLL for (int r = 0; r < 2; r++) totals[r] = 1.0f / lanes_sum<4>(totals[r]);
UNROLL for (int i = 0; i < 16; i++) {
  const int query = first_query + i % 2 * 8;
  const uint both = pack_pair(answers[2 * i] * totals[i % 2], answers[2 * i + 1] * totals[i % 2], y_type());
  if (query < time) *(uint*)(y + (long(item) * time + query) * WIDTH + head + i / 2 * 8 + pair) = both;
}
