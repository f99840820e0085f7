// Attention from many queries, on Hopper's warpgroup tensor cores. The head size is 64.
//
// Each four warps take 64 queries of one head, and keep a running softmax over tiles of 64 keys.
// While they take one tile's exponentials, the tensor cores weigh the values of the tile before.
// The block copies those keys and values to shared memory two rounds before they are needed.

#define WIDTH (HEADS * 64)
#define QUERIES (THREADS / 2)
#define STAGES 3
TILE_MEMORY Eight<y_type> tiles[STAGES][2][64][8];

const int spans = (time + QUERIES - 1) / QUERIES;
const int item = block / spans / HEADS, head = block / spans % HEADS * 64;
const int first_query = block % spans * QUERIES + warp * 16 + lane / 4, pair = lane % 4 * 2;

// A row's chunks are swizzled as the tensor cores expect. Past an end, the row there is repeated.
const long first = long(item) * length * WIDTH + head + thread_id % 8 * 8;
const auto start_tile = [&](int tile) {
  UNROLL for (int n = 0; n < 512 / THREADS; n++) {
    const int row = (thread_id + n * THREADS) / 8, chunk = thread_id % 8 ^ row % 8;
    const int key = min(tile * 64 + row, length - 1), value = min(max(tile - 1, 0) * 64 + row, length - 1);
    start_copy(&tiles[tile % STAGES][0][row][chunk], keys + first + key * WIDTH);
    start_copy(&tiles[tile % STAGES][1][row][chunk], values + first + value * WIDTH);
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
uint shares[16] = {};
int tile = 0;
for (; tile * 64 < length; tile++) {
  wait_for_all_but_last_copy_group();
  barrier();
  // A change that the compiler cannot see through. CUDA 13.0's overwrites the registers of an
  // operand that stays the same from one round to the next.
  UNROLL for (int i = 0; i < 16; i++) own_queries[i] ^= tile & zero;
  start_product<false>(scores, own_queries, tiles[tile % STAGES][0], y_type());
  start_product<true>(answers, shares, tiles[tile % STAGES][1], y_type());
  start_tile(tile + 2);
  wait_for_product<1>(scores);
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
  UNROLL for (int i = 0; i < 32; i++) {
    totals[i / 2 % 2] += scores[i] = fast_exp2(scores[i] * scale - tops[i / 2 % 2] * scale);
  }
  finish(scores);
  wait_for_product<0>(answers);
  UNROLL for (int i = 0; i < 32; i++) answers[i] *= kept[i / 2 % 2];
  UNROLL for (int i = 0; i < 16; i++) shares[i] = pack_pair(scores[2 * i], scores[2 * i + 1], y_type());
}
wait_for_all_but_last_copy_group();
barrier();
start_product<true>(answers, shares, tiles[tile % STAGES][1], y_type());
wait_for_product<0>(answers);
wait_for_all_copies();

UNROLL for (int r = 0; r < 2; r++) totals[r] = 1.0f / lanes_sum<4>(totals[r]);
UNROLL for (int i = 0; i < 16; i++) {
  const int query = first_query + i % 2 * 8;
  const uint both = pack_pair(answers[2 * i] * totals[i % 2], answers[2 * i + 1] * totals[i % 2], y_type());
  if (query < time) *(uint*)(y + (long(item) * time + query) * WIDTH + head + i / 2 * 8 + pair) = both;
}
