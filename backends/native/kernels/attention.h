// Attention. Scores exist for only a tile of queries at a time, so they stay in cache.
#pragma once

#include "integer_attention.h"
#include "linear.h"
#include "pack.h"

namespace runner {
namespace {

// Replaces scores by the numerators of their softmax, and returns 1 / its denominator.
// `scores` must be padded to whole vectors.
inline Floats softmax_numerators(float* scores, Size count, float scale) {
  const Size padded = round_up(count, kLanes);
  for (Size at = count; at < padded; ++at) scores[at] = -__builtin_inff();
  Floats top = load(scores), total = {};
  for (Size at = kLanes; at < padded; at += kLanes) top = max(top, load(scores + at));
  top = max_lanes(top);
  for (Size at = 0; at < padded; at += kLanes) {
    const Floats weight = exp((load(scores + at) - top) * scale);
    store(scores + at, weight);
    total += weight;
  }
  return 1.0f / sum_lanes(total);
}

void keys_values(Pool& pool, Size batch, const float* keys, const float* values,
                 const KeysValues& to) {
  const Size size = to.head_size, width = to.heads * size;
  pool.run(batch * to.heads, [&](Size head) {
    const Size offset = head / to.heads * to.time * width + head % to.heads * size;
    if (is_quantized(to.format)) {
      return round_keys_values(keys + offset, values + offset, width, to.time,
                               to.keys_of(head).data, to.values_of(head).data);
    }
    for (Size block = 0; block * kBlock < to.time; ++block) {
      pack_block(keys + offset, width, to.keys_of(head), block);
    }
    // Values already have a block's order: the outputs of one input side by side.
    auto* blocks = reinterpret_cast<float*>(to.values_of(head).data);
    for (Size t = 0; t < to.time; ++t) {
      const float* from = values + offset + t * width;
      for (Size at = 0; at < round_up(size, kBlock); at += kLanes) {
        const Floats value = at + kLanes <= size ? load(from + at)
                             : at < size         ? load(from + at, size - at)
                                                 : Floats{};
        store(blocks + (at / kBlock * to.time + t) * kBlock + at % kBlock, value);
      }
    }
  });
}

// Up to kRows queries of one head; `stride` is that of both `queries` and `y`.
inline void attend(const float* queries, Size stride, Size rows, const Matrix& keys,
                   const Matrix& values, Span span, Pass pass, float* y) {
  // Keys are packed in blocks, so scores are computed from the start of the span's first block.
  const Size size = keys.inputs, length = span.end - span.start, skipped = span.start % kBlock;
  // 16 more is room for a last whole vector, and puts the rows in different cache sets.
  const Size pitch = round_up(skipped + length, kBlock) + 16;
  auto* scores = reinterpret_cast<float*>(scratch(Scratch::kTask, rows * pitch * sizeof(float)));
  for (Size at = 0; at < skipped + length; at += kBlock) {
    multiply(queries, stride, rows, keys, (span.start + at) / kBlock, pass, scores + at, pitch);
  }
  scores += skipped;
  Floats inverse_sums[kRows];
  for (Size row = 0; row < rows; ++row) {
    inverse_sums[row] = softmax_numerators(scores + row * pitch, length, 1 / __builtin_sqrtf(size));
  }
  for (Size first = 0; first < size; first += kBlock) {
    alignas(kLine) float sums[kRows * kBlock];
    const Matrix visible = values.slice(first / kBlock, span.start, length);
    multiply(scores, pitch, rows, visible, 0, pass, sums, kBlock);
    for (Size row = 0; row < rows; ++row) {
      each_vector(min(kBlock, size - first), [&](Size at, Size n) {
        store(y + row * stride + first + at, load(sums + row * kBlock + at) * inverse_sums[row], n);
      });
    }
  }
}

// How many times in a row the first item comes, if that divides the count; otherwise 1.
inline Size count_repeats(const int32_t* items, Size count) {
  Size repeats = 1;
  while (repeats < count && items[repeats] == items[0]) ++repeats;
  return count % repeats == 0 ? repeats : 1;
}

void attention(Pool& pool, Sequences in, const float* queries, const KeysValues& source,
               const int32_t* items, const Span* spans, float* y) {
  const bool quantized = is_quantized(source.format);
  const Size tile = quantized ? kInt8Rows : kRows,
             task_rows = quantized ? kInt8TaskRows : kTaskRows;
  const Size parts = divide_up(in.time, task_rows);
  const Pass pass{0, in.time <= tile};  // a single tile streams its keys, so prefetch
  // Neighbouring tasks read neighbouring heads, or the same one if they are beams of one window.
  const Size beams = items ? count_repeats(items, in.batch) : 1;
  pool.run(in.batch * source.heads * parts, [&](Size task) {
    const Size unit = task / parts, head = unit / beams % source.heads;
    const Size row = unit / beams / source.heads * beams + unit % beams;
    const Size from = (items ? items[row] : row) * source.heads + head;
    const Span span = spans ? spans[row] : Span{0, int32_t(source.time)};
    const Matrix keys = source.keys_of(from), values = source.values_of(from);
    const Size start = task % parts * task_rows, end = min(start + task_rows, in.time);
    for (Size t = start; t < end; t += tile) {
      const Size at = (row * in.time + t) * in.width + head * source.head_size;
      const Size rows = min(tile, end - t);
      if (quantized) {
        attend_in_integers(queries + at, in.width, rows, keys.data, values.data, span, pass,
                           y + at);
      } else {
        attend(queries + at, in.width, rows, keys, values, span, pass, y + at);
      }
    }
  });
}

void cached_attention(Pool& pool, Sequences in, const float* queries, const float* keys,
                      const float* values, const KvCache& cache, float* y) {
  const Size width = in.width, size = width / cache.heads;
  const auto slots_of = [&](Size row) { return cache.slots + row / in.time * cache.slots_per_row; };
  const auto position = [&](Size row) { return cache.start[row / in.time] + row % in.time; };
  for (Size row = 0; row < in.rows(); ++row) {
    const Size to = slots_of(row)[position(row)] * width;
    std::memcpy(cache.keys + to, keys + row * width, width * sizeof(float));
    std::memcpy(cache.values + to, values + row * width, width * sizeof(float));
  }
  // A task takes several heads, to read long runs of each slot.
  const Size heads = divide_up(cache.heads, in.rows() < 2 * pool.threads() ? pool.threads() : 1);
  const Size parts = divide_up(cache.heads, heads);
  pool.run(in.rows() * parts, [&](Size task) {
    const Size row = task / parts, first = task % parts * heads * size;
    const Size count = min(heads, cache.heads - first / size);
    const Size time = position(row) + 1, pitch = round_up(time, kLanes);
    const int32_t* slots = slots_of(row);
    const float* query = queries + row * width + first;
    float* out = y + row * width + first;
    auto* scores = reinterpret_cast<float*>(scratch(Scratch::kTask, count * pitch * sizeof(float)));
    for (Size t = 0; t < time; ++t) {
      const float* key = cache.keys + slots[t] * width + first;
      for (Size head = 0; head < count; ++head) {
        scores[head * pitch + t] = sum_over(size, [&](Size at, Size n) {
          return load(query + head * size + at, n) * load(key + head * size + at, n);
        })[0];
      }
    }
    for (float* own = scores; own < scores + count * pitch; own += pitch) {
      const Floats inverse_sum = softmax_numerators(own, time, 1 / __builtin_sqrtf(size));
      for (Size at = 0; at < pitch; at += kLanes) store(own + at, load(own + at) * inverse_sum);
    }
    std::memset(out, 0, count * size * sizeof(float));
    for (Size t = 0; t < time; ++t) {
      const float* value = cache.values + slots[t] * width + first;
      for (Size head = 0; head < count; ++head) {
        const Floats weight = splat(scores[head * pitch + t]);
        each_vector(size, [&](Size at, Size n) {
          at += head * size;
          store(out + at, fma(weight, load(value + at, n), load(out + at, n)), n);
        });
      }
    }
  });
}

}  // namespace
}  // namespace runner
