// Attention in 8 bits, for heads of 64. Keys and values are held as quantised matrices.
//
// Keys lose their mean, which no softmax sees, and have a scale each. Their biases are 0, or minus
// infinity for padding. Values have a scale for each channel of a block of 64 positions, and the
// head's mean as their biases. The softmax's weights are rounded to 7 bits, within each such block.
#pragma once

#include "integer.h"
#include "pack.h"

namespace runner {
namespace {

constexpr int kWords = kGroup / 4;
constexpr Size kPackedBytes = (1 + kWords) * kWordBytes;  // of a block of keys, or of values
// log2 of the share of a row's largest weight under which a whole block is left out.
constexpr float kNegligible = -16;

// Word w of a block of values or weights has positions w, w + 16, w + 32 and w + 48.
INLINE Words join_bytes(Words a, Words b, Words c, Words d) {
  return (a & 0xffu) | (b & 0xffu) << 8 | (c & 0xffu) << 16 | d << 24;
}

// Rounds each column of `tile` to signed bytes with a scale of its own, and adds `zero` to them.
// Word w takes rows w * `word_step`, and three more that are `byte_step` apart.
inline void round_columns(const float (&tile)[kGroup][kBlock], Size word_step, Size byte_step,
                          uint32_t zero, const float* biases, std::byte* to) {
  for (Size at = 0; at < kBlock; at += kLanes) {
    Floats largest = {};
    for (const auto& row : tile) largest = max(largest, abs(load(row + at)));
    auto* header = reinterpret_cast<Half*>(to) + at;
    store(header, largest * (1.001f / 127) + 0x1p-24f);  // never rounded down, nor to 0
    store(header + kBlock, load(biases + at));
    const Floats inverse = 1.0f / load(header);
    for (Size word = 0; word < kWords; ++word) {
      const auto level = [&](Size byte) {
        return Words(load(tile[word * word_step + byte * byte_step] + at) * inverse + kRounder);
      };
      write(to + (1 + word) * kWordBytes + at * 4,
            join_bytes(level(0), level(1), level(2), level(3)) ^ zero * 0x01010101u);
    }
  }
}

// One head's (time, 64) keys and values, whose rows are `stride` apart.
inline void round_keys_values(const float* keys, const float* values, Size stride, Size time,
                              std::byte* to_keys, std::byte* to_values) {
  Floats key_means[kBlockVectors] = {}, value_means[kBlockVectors] = {};
  for (Size t = 0; t < time; ++t) {
    UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      key_means[v] += load(keys + t * stride + v * kLanes);
      value_means[v] += load(values + t * stride + v * kLanes);
    }
  }
  alignas(kLine) float biases[kBlock], padding[kBlock], centred[kBlock][kGroup];
  alignas(kLine) float tile[kGroup][kBlock];
  for (int v = 0; v < kBlockVectors; ++v) {
    key_means[v] /= float(time);
    const Floats nan_if_not_finite = sum_lanes(key_means[v] * 0.0f);
    value_means[v] = from_half(to_half(value_means[v] / float(time) + nan_if_not_finite));
    store(biases + v * kLanes, value_means[v]);
  }
  for (Size first = 0; first < time; first += kBlock) {
    for (Size i = 0; i < kBlock; ++i) {
      const bool real = first + i < time;
      padding[i] = real ? 0 : -__builtin_inff();
      UNROLL for (int v = 0; v < kBlockVectors; ++v) {
        const Size from = (first + i) * stride + v * kLanes;
        store(centred[i] + v * kLanes, real ? load(keys + from) - key_means[v] : Floats{});
        store(tile[i] + v * kLanes, real ? load(values + from) - value_means[v] : Floats{});
      }
    }
    round_columns(tile, 1, kWords, 0, biases, to_values + first / kBlock * kPackedBytes);
    transpose_block(centred[0], kGroup, kBlock, kGroup, tile[0]);
    round_columns(tile, 4, 1, 128, padding, to_keys + first / kBlock * kPackedBytes);
  }
}

// What a tile of queries has for one block of positions.
struct alignas(kLine) Scored {
  float scores[kInt8Rows][kBlock];  // before the query's scale
};

// `queries` is (rows, 64).
template <int Rows, int Vectors>
[[gnu::noinline]] void score_tile(Int8Rows queries, const std::byte* keys, Size blocks, Size first,
                                  Pass pass, Scored* to) {
  Prefetcher<Vectors * kLanes * 4> ahead(keys, blocks * kPackedBytes, blocks * (1 + kWords), pass);
  int32_t starts[Rows];  // the levels are 128 too high
  UNROLL for (int row = 0; row < Rows; ++row) {
    starts[row] = kRounderBits + (kLevelShift - 128) * queries.scales[row].sum;
  }
  for (const Scored* end = to + blocks; to < end; ++to, keys += kPackedBytes) {
    Ints sums[Rows][Vectors];
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = splat_int(starts[row]);
    }
    if (pass.count) UNROLL for (Size step = 0; step <= kWords; ++step) ahead.step();
    _Pragma("GCC unroll 2") for (Size word = 0; word < kWords; ++word) {
      add_word<8>(sums, keys + (1 + word) * kWordBytes + first * 4, queries.bytes + word * 4,
                  kGroup);
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const auto* header = reinterpret_cast<const Half*>(keys) + first + v * kLanes;
      const Floats scale = load(header), bias = load(header + kBlock);
      const Floats offset = fma(scale, splat(-kRounder), bias);
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats score = scaled(sums[row][v], scale, offset);
        store(to->scores[row] + first + v * kLanes, kFused ? score : score + bias);
      }
    }
  }
}

// One row's weights for one block: levels up to 127, and what one level is worth.
struct Weights {
  int8_t* levels;  // (blocks, rows, 64)
  float* scales;   // (rows, blocks): 0 for a block that is left out
  Size pitch;      // of `scales`
};

// 127 * 2^x for x up to 0, to 0.2%, as an integer in the low byte. The next two bytes are zero.
INLINE Words level_of(Floats x) {
  x = max(x, splat(-9.0f));
  const Floats rounded = x + (kRounder + 127), fraction = x - (rounded - (kRounder + 127));
  return Words(fma(polynomial(fraction, 127.0f, 127 * 0.70294f, 127 * 0.23986f),
                   Floats(Words(rounded) << 23), splat(0x1p23f)));
}

// Writes one row's weights, and returns their sum in every lane. `scale` takes scores to log2.
inline Floats weigh(const Scored* scored, Size blocks, Size row, float scale, Weights to) {
  float* scales = to.scales + row * to.pitch;
  float* tops = scales + kInt8Rows * to.pitch;  // each block's highest score
  Floats top = splat(-__builtin_inff()), total = {};
  for (Size first = 0; first < blocks; first += kLanes) {
    Floats highest[kLanes];
    UNROLL for (Size i = 0; i < kLanes; ++i) {
      const float* scores = scored[min(first + i, blocks - 1)].scores[row];
      highest[i] = load(scores);
      UNROLL for (Size at = kLanes; at < kBlock; at += kLanes) {
        highest[i] = max(highest[i], load(scores + at));
      }
    }
    store(tops + first, max_of_each(highest));
    top = max(top, load(tops + first));
  }
  top = max_lanes(top);
  for (Size first = 0; first < blocks; first += kLanes) {
    const Floats below = (load(tops + first) - top) * scale;
    store(scales + first, below > kNegligible ? to_22_bits(exp(below * 0.69314718f)) : Floats{});
  }
  for (Size block = 0; block < blocks; ++block) {
    if (scales[block] == 0) continue;
    const Floats highest = splat(tops[block]);
    const auto level = [&](Size at) INLINED {
      return level_of((load(scored[block].scores[row] + at) - highest) * scale);
    };
    Ints sum = {};
    UNROLL for (Size at = 0; at < kWords; at += kLanes) {
      const Words four = (level(at) & 0xffu) | level(at + kWords) << 8 |
                         level(at + 2 * kWords) << 16 | level(at + 3 * kWords) << 24;
      write(to.levels + (block * kInt8Rows + row) * kBlock + at * 4, four);
      sum = dot<7>(sum, four, splat_int(0x01010101));
    }
    total = fma(__builtin_convertvector(sum, Floats), splat(scales[block]), total);
  }
  return sum_lanes(total);
}

// Writes the weighted sums of the values, without their mean: (rows, kBlock).
template <int Rows, int Vectors>
[[gnu::noinline]] void value_tile(Weights weights, const std::byte* values, Size blocks, Size first,
                                  Pass pass, float* y) {
  const auto is_needed = [&](Size block) {
    float sum = 0;
    UNROLL for (int row = 0; row < Rows; ++row) sum += weights.scales[row * weights.pitch + block];
    return sum > 0;
  };
  Floats totals[Rows][Vectors] = {};
  for (Size block = 0; block < blocks; ++block, values += kPackedBytes) {
    if (pass.count && first == 0 && block + 1 < blocks && is_needed(block + 1)) {
      prefetch<kPackedBytes>(values, kPackedBytes);
    }
    if (!is_needed(block)) continue;
    const int8_t* levels = weights.levels + block * kInt8Rows * kBlock;
    Ints sums[Rows][Vectors];
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = splat_int(kRounderBits);
    }
    _Pragma("GCC unroll 2") for (Size word = 0; word < kWords; ++word) {
      Ints bytes[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        bytes[v] = read<Ints>(values + (1 + word) * kWordBytes + (first + v * kLanes) * 4);
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Words four = Words(four_bytes(levels + row * kBlock + word * 4));
        UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] =
            dot<7>(sums[row][v], four, bytes[v]);
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats weight = splat(weights.scales[row * weights.pitch + block]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats scale = load(reinterpret_cast<const Half*>(values) + first + v * kLanes);
        totals[row][v] =
            fma(scaled(sums[row][v], weight, weight * -kRounder), scale, totals[row][v]);
      }
    }
  }
  store_tile(totals, y + first, kBlock);
}

// Up to kInt8Rows queries of one head; `stride` is that of both `queries` and `y`.
inline void attend_in_integers(const float* queries, Size stride, Size rows, const std::byte* keys,
                               const std::byte* values, Span span, Pass pass, float* y) {
  const Size skipped = span.start / kBlock, blocks = divide_up(span.end, kBlock) - skipped;
  const Size pitch = round_up(blocks, kLanes), level_bytes = blocks * kInt8Rows * kBlock;
  const Size scale_bytes = 2 * kInt8Rows * pitch * sizeof(float);
  std::byte* space = scratch(Scratch::kTask, blocks * sizeof(Scored) + level_bytes + scale_bytes);
  auto* scored = reinterpret_cast<Scored*>(space);
  auto* levels = reinterpret_cast<int8_t*>(scored + blocks);
  const Weights weights{levels, reinterpret_cast<float*>(levels + level_bytes), pitch};
  keys += skipped * kPackedBytes, values += skipped * kPackedBytes;

  alignas(kLine) int8_t bytes[kInt8Rows * kGroup];
  GroupScale scales[kInt8Rows];
  for (Size row = 0; row < rows; ++row) {
    scales[row] = round_group(queries + row * stride, kGroup, bytes + row * kGroup);
  }
  each_strip<kInt8Rows>(rows, pass, [&]<int Rows, int Vectors>(Size first, Pass own) {
    score_tile<Rows, Vectors>({bytes, scales}, keys, blocks, first, own, scored);
  });
  if (pass.count) prefetch<kPackedBytes>(values, 0);

  Floats inverse_sums[kInt8Rows];
  for (Size row = 0; row < rows; ++row) {
    float *head = scored[0].scores[row], *tail = scored[blocks - 1].scores[row];
    for (Size at = 0; at < span.start % kBlock; ++at) head[at] = -__builtin_inff();
    for (Size at = (span.end - 1) % kBlock + 1; at < kBlock; ++at) tail[at] = -__builtin_inff();
    const float to_log2 = scales[row].scale * (1.44269504f / 8);
    const float nan_if_not_finite = scales[row].scaled_sum * 0;
    inverse_sums[row] = 1.0f / weigh(scored, blocks, row, to_log2, weights) + nan_if_not_finite;
  }
  alignas(kLine) float sums[kInt8Rows * kBlock];
  each_strip<kInt8Rows>(rows, pass, [&]<int Rows, int Vectors>(Size first, Pass own) {
    value_tile<Rows, Vectors>(weights, values, blocks, first, own, sums);
  });
  for (Size row = 0; row < rows; ++row) {
    UNROLL for (Size at = 0; at < kBlock; at += kLanes) {
      const Floats mean = load(reinterpret_cast<const Half*>(values) + kBlock + at);
      store(y + row * stride + at, fma(load(sums + row * kBlock + at), inverse_sums[row], mean));
    }
  }
}

}  // namespace
}  // namespace runner
