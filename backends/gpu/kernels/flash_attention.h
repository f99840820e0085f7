// Attention from many queries, on Hopper's warpgroup tensor cores. The head size is 64.
//
// A block takes one job after another: 192 queries of one head, 64 for each of three warpgroups.
// While one takes the exponentials of its scores for 128 keys, another has the tensor cores.
//
// The softmax is a running one, against the first keys' best score. That is raised only if a later
// share would not fit float16, which spares most steps a maximum and a rescaling.

#define WIDTH (HEADS * 64)
#define GROUPS 3
#define KEYS 128
struct Queries {
  y_type of_group[GROUPS][64 * 64];
};
struct Source {
  y_type keys[KEYS * 64], values[KEYS * 64];
};
struct Memory {
  Ring<Queries, 2> asking;
  Ring<Source, 4> sources;
};
auto& asking = ((Memory*)tile_memory)->asking;
auto& sources = ((Memory*)tile_memory)->sources;
if (thread_id == 0) asking.open(4 * GROUPS), sources.open(4 * GROUPS);
barrier();
wait_for_inputs();

const int group = warpgroup(warp), spans = (time + GROUPS * 64 - 1) / (GROUPS * 64);
#define FOR_JOBS for (uint job = block, done = 0, step = 0; job < items * HEADS * spans; job += blocks, done++)
#define ITEM (job / spans / HEADS)
#define HEAD (job / spans % HEADS * 64)
#define FIRST_QUERY (job % spans * GROUPS * 64)

if (group == GROUPS) {
  keep_registers<32>();
  if (thread_id == GROUPS * 128) FOR_JOBS {
    asking.fill(done, [&](Queries& to, Gate& gate) { start_copy(&to, queries, HEAD, FIRST_QUERY, ITEM, gate); });
    for (int first = 0; first < length; first += KEYS) {
      sources.fill(step++, [&](Source& to, Gate& gate) {
        start_copy(to.keys, keys, HEAD, first, ITEM, gate);
        start_copy(to.values, values, HEAD, first, ITEM, gate);
      });
    }
  }
} else {
  take_registers<160>();
  const float scale = 0.125f * 1.44269504f;  // over the root of the head size, and for exp2
  const int pair = lane % 4 * 2;
  FOR_JOBS {
    float scores[KEYS / 2], answers[32] = {}, tops[2] = {-1e30f, -1e30f}, totals[2] = {};
    const y_type* own_queries = asking.take(done).of_group[group];
    const Source* source = &sources.take(step);
    begin_products();
    start_product(scores, own_queries, source->keys, false);
    end_products<0>();

    for (int first = 0; first < length; first += KEYS, step++) {
      hand_over(scores), hand_over(answers);
      if (first + KEYS > length) {
        UNROLL for (int i = 0; i < KEYS / 2; i++) {
          if (i / 4 * 8 + i % 2 >= length - first - pair) scores[i] = -INFINITY;
        }
      }
      uint shares[KEYS / 4];
      float sums[2];
      for (bool raises = first == 0;; raises = true) {
        if (raises) {
          float best[2] = {-1e30f, -1e30f}, kept[2];
          UNROLL for (int i = 0; i < KEYS / 2; i++) best[i / 2 % 2] = max(best[i / 2 % 2], scores[i]);
          UNROLL for (int r = 0; r < 2; r++) {
            UNROLL for (int mask = 1; mask < 4; mask *= 2) best[r] = max(best[r], swap_lanes(best[r], mask));
            const float top = max(best[r] * scale, tops[r]);
            kept[r] = fast_exp2(tops[r] - top), tops[r] = top, totals[r] *= kept[r];
          }
          UNROLL for (int i = 0; i < 32; i++) answers[i] *= kept[i / 2 % 2];
        }
        UNROLL for (int i = 0; i < KEYS / 4; i++) {
          const float low = fast_exp2(scores[2 * i] * scale - tops[i % 2]);
          const float high = fast_exp2(scores[2 * i + 1] * scale - tops[i % 2]);
          sums[i % 2] = i < 2 ? low + high : sums[i % 2] + (low + high);
          shares[i] = pack_pair(low, high, y_type());
        }
        if (raises || !ballot(max(sums[0], sums[1]) > 32768.0f)) break;
      }
      totals[0] += sums[0], totals[1] += sums[1];

      // Each branch waits for its own products, or the compiler would run all of them in turn.
      const y_type* own_values = source->values;
      hand_over(answers);
      if (first + KEYS < length) {
        source = &sources.take(step + 1);
        begin_products();
        start_weighing(answers, shares, own_values);
        start_product(scores, own_queries, source->keys, false);
        end_products<0>();
      } else {
        begin_products();
        start_weighing(answers, shares, own_values);
        end_products<0>();
      }
      sources.release(step, lane);
    }
    asking.release(done, lane);

    hand_over(answers);
    UNROLL for (int r = 0; r < 2; r++) totals[r] = fast_divide(1.0f, lanes_sum<4>(totals[r]));
    UNROLL for (int i = 0; i < 16; i++) {
      const int query = FIRST_QUERY + warp * 16 + i % 2 * 8 + lane / 4;
      const uint both = pack_pair(answers[2 * i] * totals[i % 2], answers[2 * i + 1] * totals[i % 2], y_type());
      if (query < time) *(uint*)(y + (long(ITEM) * time + query) * WIDTH + HEAD + i / 2 * 8 + pair) = both;
    }
  }
}
