// RWKV's recurrences: the twins of backends/recurrences.py. A task runs one head over all steps.
#pragma once

#include "functions.h"

namespace runner {
namespace {

constexpr float kHeadNormEps = 64e-5f, kMaxDecayRate = 0.60653066f;

void wkv4(Pool& pool, Sequences in, const Wkv& op) {
  const Size width = in.width, parts = divide_up(width, kLanes);
  pool.run_chunked(in.batch * parts, divide_up(128, in.time + 1), [&](Size task) {
    const Size item = task / parts, first = task % parts * kLanes, n = min(kLanes, width - first);
    const Size own = item * 3 * width + first;
    const Floats log_decay = -exp(load(op.w + first, n)), bonus = load(op.bonus + first, n);
    Floats total = load(op.state + own, n), weight = load(op.state + own + width, n);
    Floats exponent = load(op.state + own + 2 * width, n);
    for (Size t = 0; t < in.time; ++t) {
      const Size at = (item * in.time + t) * width + first;
      const Floats key = load(op.k + at, n), value = load(op.v + at, n);
      Floats top = max(exponent, bonus + key);
      Floats past = exp(exponent - top), now = exp(bonus + key - top);
      const Floats average = (past * total + now * value) / (past * weight + now);
      store(op.y + at, load(op.r + at, n) * average, n);
      top = max(exponent + log_decay, key);
      past = exp(exponent + log_decay - top), now = exp(key - top);
      total = past * total + now * value, weight = past * weight + now, exponent = top;
    }
    store(op.next_state + own, total, n);
    store(op.next_state + own + width, weight, n);
    store(op.next_state + own + 2 * width, exponent, n);
  });
}

// One token of one head. Its state is [key][value], so a vector spans values and no sum has to
// cross lanes.
struct HeadStep {
  Size size;
  Size channel, at;  // the head's offset in a weight, and in a sequence
  const float* state;
  float* next_state;
};

template <class Step>
void each_head_step(Pool& pool, Sequences in, const Wkv& op, const Step& step) {
  const Size size = in.width / op.heads;
  pool.run(in.batch * op.heads, [&](Size head) {
    const float* state = op.state + head * size * size;
    float* next = op.next_state + head * size * size;
    for (Size at = 0; at < size * size * Size{sizeof(float)}; at += 64) {
      prefetch<64>(state, at), prefetch<64>(next, at);  // decoding has pushed both out of the cache
    }
    if (in.time == 0) std::memcpy(next, state, size * size * sizeof(float));
    const Size channel = head % op.heads * size;
    for (Size t = 0; t < in.time; ++t, state = next) {
      step({size, channel, (head / op.heads * in.time + t) * in.width + channel, state, next});
    }
  });
}

// Calls visit.operator()<vectors>(first value, lanes) across a head's values. Several vectors at
// a time hide the FMA's latency.
template <class Visit>
[[gnu::flatten]] inline void each_strip(Size size, const Visit& visit) {
  Size at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) visit.template operator()<4>(at, kLanes);
  for (; at < size; at += kLanes) visit.template operator()<1>(at, min(kLanes, size - at));
}

// The head norm, plus `extra` times the values, times the gate.
inline void finish_head(const Wkv& op, const HeadStep& head, float* y, Floats extra,
                        const float* v) {
  normalize(y, head.size, op.norm_weight + head.channel, op.norm_bias + head.channel, kHeadNormEps,
            y);
  each_vector(head.size, [&](Size i, Size n) {
    const Floats value = fma(extra, load(v + i, n), load(y + i, n));
    store(op.y + head.at + i, op.gate ? value * load(op.gate + head.at + i, n) : value, n);
  });
}

void wkv6(Pool& pool, Sequences in, const Wkv& op) {
  each_head_step(pool, in, op, [&](const HeadStep head) {
    const float *r = op.r + head.at, *k = op.k + head.at, *v = op.v + head.at;
    const float* w = op.w + (op.w_varies ? head.at : head.channel);
    alignas(64) float decay[kMaxHead], y[kMaxHead];
    const Floats bonus = sum_over(head.size, [&](Size i, Size n) {
      store(decay + i, exp(-exp(load(w + i, n))));
      return load(r + i, n) * load(k + i, n) * load(op.bonus + head.channel + i, n);
    });
    each_strip(head.size, [&]<int Vectors>(Size first, Size n) {
      Floats values[Vectors], sums[Vectors];
      UNROLL for (int j = 0; j < Vectors; ++j) {
        values[j] = load(v + first + j * kLanes, n);
        sums[j] = bonus * values[j];
      }
      for (Size i = 0; i < head.size; ++i) {
        const Floats receptance = splat(r[i]), decay_i = splat(decay[i]), key = splat(k[i]);
        UNROLL for (int j = 0; j < Vectors; ++j) {
          const Size at = i * head.size + first + j * kLanes;
          const Floats cell = load(head.state + at, n);
          sums[j] = fma(receptance, cell, sums[j]);
          store(head.next_state + at, fma(cell, decay_i, key * values[j]), n);
        }
      }
      UNROLL for (int j = 0; j < Vectors; ++j) store(y + first + j * kLanes, sums[j]);
    });
    finish_head(op, head, y, Floats{}, v);
  });
}

void wkv7(Pool& pool, Sequences in, const Wkv& op) {
  each_head_step(pool, in, op, [&](const HeadStep head) {
    alignas(64) float decay[kMaxHead], erase[kMaxHead], replace[kMaxHead];
    alignas(64) float k[kMaxHead], v[kMaxHead], y[kMaxHead];
    const Floats squares = sum_over(head.size, [&](Size i, Size n) {
      const Floats scaled = load(op.k + head.at + i, n) * load(op.k_k + head.channel + i, n);
      store(erase + i, scaled);
      return scaled * scaled;
    });
    const float length = __builtin_sqrtf(squares[0]),
                unit = 1 / (length < 1e-12f ? 1e-12f : length);
    const Floats bonus = sum_over(head.size, [&](Size i, Size n) {
      const Size at = head.at + i, channel = head.channel + i;
      const Floats a = load(op.a + at, n);
      const Floats key = load(op.k + at, n) * fma(a - 1.0f, load(op.k_a + channel, n), splat(1));
      Floats value = load(op.v + at, n);
      if (op.v_first) value = fma(load(op.v_first + at, n) - value, load(op.v_mix + at, n), value);
      store(k + i, key);
      store(v + i, value);
      store(decay + i, exp(-kMaxDecayRate * load(op.w + at, n)));
      store(erase + i, load(erase + i) * unit);
      store(replace + i, load(erase + i) * -a);
      return load(op.r + at, n) * key * load(op.bonus + channel, n);
    });
    const float* r = op.r + head.at;
    each_strip(head.size, [&]<int Vectors>(Size first, Size n) {
      Floats values[Vectors], old[Vectors] = {}, sums[Vectors] = {};
      UNROLL for (int j = 0; j < Vectors; ++j) values[j] = load(v + first + j * kLanes);
      for (Size i = 0; i < head.size; ++i) {
        UNROLL for (int j = 0; j < Vectors; ++j) {
          const Floats cell = load(head.state + i * head.size + first + j * kLanes, n);
          old[j] = fma(splat(erase[i]), cell, old[j]);
        }
      }
      for (Size i = 0; i < head.size; ++i) {
        const Floats receptance = splat(r[i]), decay_i = splat(decay[i]);
        const Floats key = splat(k[i]), replace_i = splat(replace[i]);
        UNROLL for (int j = 0; j < Vectors; ++j) {
          const Size at = i * head.size + first + j * kLanes;
          const Floats cell =
              fma(load(head.state + at, n), decay_i, fma(replace_i, old[j], key * values[j]));
          store(head.next_state + at, cell, n);
          sums[j] = fma(receptance, cell, sums[j]);
        }
      }
      UNROLL for (int j = 0; j < Vectors; ++j) store(y + first + j * kLanes, sums[j]);
    });
    finish_head(op, head, y, bonus, v);
  });
}

}  // namespace
}  // namespace runner
