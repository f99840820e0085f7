// A block chooses one row's token, and if LOGPROBS gives its log-probability.
// See backends/sampling.py.
//
// Nothing is sorted. Top-p and top-k keep the logits from some value up, which bisection finds;
// the draw narrows a range of ids, WARPS parts at a time. Whatever the logits, the id is in range.

SHARED float partial[3][WARPS];
const auto row = logits + long(block) * WIDTH;
const float temperature = options[block * 6], top_p = options[block * 6 + 1];
const float top_k = options[block * 6 + 2], min_p = options[block * 6 + 3];
const float uniform = options[block * 6 + 4], forced = options[block * 6 + 5];

// Runs the statements for every STEP-th logit `x` of `id`, with many loads in flight.
#define FOR_LOGITS(BEGIN, END, STEP, ...)                                                    \
  for (int first = BEGIN; first < END; first += 16 * STEP) {                                 \
    float fetched[16];                                                                       \
    UNROLL for (int i = 0; i < 16; i++) fetched[i] = row[min(first + i * STEP, WIDTH - 1)];  \
    UNROLL for (int i = 0; i < 16; i++) {                                                    \
      const int id = first + i * STEP;                                                       \
      const float x = fetched[i];                                                            \
      if (id < END) { __VA_ARGS__ }                                                          \
    }                                                                                        \
  }

float top = -INFINITY;
int chosen = 0;
FOR_LOGITS(thread_id, WIDTH, THREADS, if (x > top) top = x, chosen = id;)
const float own_top = top;
top = block_max(top, partial[0], warp, lane);
chosen = int(-block_max(own_top == top ? -float(chosen) : -float(WIDTH), partial[1], warp, lane));

float total = 0.0f;
if (LOGPROBS || (temperature > 0.0f && top_p < 1.0f)) {
  FOR_LOGITS(thread_id, WIDTH, THREADS, total += fast_exp(x - top);)
  total = block_sum(total, partial[2], warp, lane);
}

if (forced >= 0.0f) {
  chosen = int(forced);
} else if (temperature > 0.0f) {
  float cut = -INFINITY;
  if (top_p < 1.0f || top_k > 0.0f) {
    // The cut is from `cut` to `high`. Lower logits than the first have a probability of zero.
    float high = top;
    cut = top - 104.0f;
    while (cut < high) {
      const float halfway = cut + (high - cut) / 2, middle = halfway > cut ? halfway : high;
      float mass = 0.0f, count = 0.0f, least_kept = INFINITY, best_dropped = -INFINITY;
      FOR_LOGITS(thread_id, WIDTH, THREADS,
        const bool kept = x >= middle;
        mass += kept ? fast_exp(x - top) : 0.0f, count += kept ? 1.0f : 0.0f;
        least_kept = kept ? min(least_kept, x) : least_kept;
        best_dropped = kept ? best_dropped : max(best_dropped, x);
      )
      barrier();
      mass = block_sum(mass, partial[0], warp, lane);
      count = block_sum(count, partial[1], warp, lane);
      if ((top_p < 1.0f && mass >= top_p * total) || (top_k > 0.0f && count >= top_k)) {
        cut = -block_max(-least_kept, partial[2], warp, lane);
      } else {
        high = block_max(best_dropped, partial[2], warp, lane);
      }
    }
  }

  int begin = 0, end = WIDTH;
  float goal = -1.0f;
  while (end - begin > 1) {
    const int size = (end - begin + WARPS - 1) / WARPS, own_end = min(begin + (warp + 1) * size, end);
    float weight = 0.0f;
    FOR_LOGITS(begin + warp * size + lane, own_end, WARP,
      const bool kept = x >= cut && fast_exp(x - top) >= min_p;
      weight += kept ? fast_exp(fast_divide(x - top, temperature)) : 0.0f;
    )
    weight = lanes_sum<WARP>(weight);
    barrier();
    if (lane == 0) partial[0][warp] = weight;
    barrier();
    if (goal < 0.0f) goal = uniform * lanes_sum<WARP>(lane < WARPS ? partial[0][lane] : 0.0f);
    // The first part to reach the goal, or else the last; but never one of no weight.
    int part = 0;
    float before = 0.0f, reached = 0.0f;
    for (int w = 0; w < WARPS; w++) {
      if (!(partial[0][w] > 0.0f)) continue;
      part = w, before = reached, reached += partial[0][w];
      if (reached >= goal) break;
    }
    goal = max(goal - before, 0.0f), begin += part * size, end = min(begin + size, end);
  }
  chosen = begin;
}

if (thread_id == 0) ids[block] = chosen, logprobs[block] = row[chosen] - top - log(total);
