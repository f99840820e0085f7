// Operations that take a row at a time.
#pragma once

#include "functions.h"

namespace runner {
namespace {

// Less work than this is not worth handing to another thread.
INLINE Size rows_per_task(Size width) { return divide_up(8192, max(width, 1)); }

void layer_norm(Pool& pool, Size rows, Size width, const float* x, const float* weight,
                const float* bias, float eps, float* y) {
  pool.run_chunked(rows, rows_per_task(width), [&](Size row) {
    normalize(x + row * width, width, weight, bias, eps, y + row * width);
  });
}

void unfold(Pool& pool, Sequences in, const float* x, Size taps, Size stride, float* y) {
  const Size frames = divide_up(in.time, stride);
  pool.run_chunked(in.batch * frames, rows_per_task(taps * in.width), [&](Size row) {
    for (Size tap = 0; tap < taps; ++tap) {
      const Size t = row % frames * stride + tap - taps / 2;
      float* to = y + (row * taps + tap) * in.width;
      if (t < 0 || t >= in.time) {
        std::memset(to, 0, in.width * sizeof(float));
      } else {
        std::memcpy(to, x + (row / frames * in.time + t) * in.width, in.width * sizeof(float));
      }
    }
  });
}

void token_shift(Pool& pool, Sequences in, const float* x, const float* previous, const Mix* mixes,
                 Size count, float* last) {
  const Size width = in.width;
  const auto before = [&](Size item, Size t) {
    return t == 0 ? previous + item * width : x + (item * in.time + t - 1) * width;
  };
  pool.run_chunked(in.rows(), rows_per_task(count * width), [&](Size row) {
    const float *now = x + row * width, *then = before(row / in.time, row % in.time);
    for (const Mix* mix = mixes; mix < mixes + count; ++mix) {
      const float* weight = mix->weight + (mix->varies ? row * width : 0);
      float* y = mix->y + row * width;
      each_vector(width, [&](Size at, Size n) {
        const Floats value = load(now + at, n);
        store(y + at, fma(load(then + at, n) - value, load(weight + at, n), value), n);
      });
    }
  });
  for (Size item = 0; item < in.batch; ++item) {
    std::memcpy(last + item * width, before(item, in.time), width * sizeof(float));
  }
}

}  // namespace
}  // namespace runner
