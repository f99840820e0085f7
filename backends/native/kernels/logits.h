// Whisper's timestamp rules and the likeliest token: the twins of those in backends/sampling.py.
#pragma once

#include "functions.h"

namespace runner {
namespace {

constexpr float kBanned = -__builtin_inff();

// Spare lanes hold minus infinity.
INLINE Floats load_logits(const float* x, Size count) {
  Floats values = splat(kBanned);
  std::memcpy(&values, x, count * sizeof(float));
  return values;
}

inline float highest_of(const float* x, Size size) {
  Floats top = splat(kBanned);
  each_vector(size, [&](Size at, Size n) { top = max(top, load_logits(x + at, n)); });
  return max_lanes(top)[0];
}

// Of exp(x - shift). A banned logit adds exactly nothing.
inline float sum_of_exponentials(const float* x, Size size, float shift) {
  return sum_over(size, [&](Size at, Size n) {
    const Floats values = load_logits(x + at, n);
    return values == kBanned ? Floats{} : exp(values - shift);
  })[0];
}

inline void ban(float* x, Size first, Size end) {
  each_vector(max(end - first, 0),
              [&](Size at, Size n) { store(x + first + at, splat(kBanned), n); });
}

void timestamp_rules(Pool& pool, Size rows, Size size, const float* logits, const float* suppress,
                     Size eot, Size begin, const TimestampBans* bans, float* y) {
  pool.run(rows, [&](Size row) {
    const TimestampBans& own = bans[row];
    const float* x = logits + row * size;
    float* to = y + row * size;
    if (!own.active) return void(std::memcpy(to, x, size * sizeof(float)));
    each_vector(size, [&](Size at, Size n) {
      store(to + at, load(x + at, n) + load(suppress + at, n), n);
    });
    ban(to, begin, min(own.earliest, size));
    ban(to, max(Size{own.latest} + 1, begin), size);
    if (own.text) ban(to, 0, eot);
    if (own.markers) ban(to, eot, begin);
    if (sum_of_exponentials(to + begin, size - begin, highest_of(to, begin)) > 1) ban(to, 0, begin);
  });
}

void likeliest(Pool& pool, Size rows, Size size, const float* logits, int32_t* ids,
               float* log_totals) {
  pool.run(rows, [&](Size row) {
    constexpr Size kPart = 1024;  // only the first part that has the highest is searched
    const float* x = logits + row * size;
    Size id = 0;
    float top = kBanned;
    for (Size at = 0; at < size; at += kPart) {
      const float own = highest_of(x + at, min(kPart, size - at));
      if (own > top) id = at, top = own;
    }
    while (id + 1 < size && x[id] != top) ++id;
    ids[row] = id;
    if (log_totals) log_totals[row] = __builtin_logf(sum_of_exponentials(x, size, top));
  });
}

}  // namespace
}  // namespace runner
