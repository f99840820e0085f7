// The inner loops of every product: up to kRows rows times one block of a packed matrix.
#pragma once

#include "functions.h"
#include "memory.h"

namespace runner {
namespace {

// Fewer rows leave registers for a wider strip of the block, whose independent sums hide the
// FMA's latency.
constexpr int vectors_at_once(int rows, int most_rows) {
  int vectors = kBlock / kLanes;
  while (vectors > kTileVectors && rows * vectors > most_rows * kTileVectors) vectors /= 2;
  return vectors;
}

// Calls visit.operator()<rows>(), so that the count is known when the loop is compiled.
template <int Most, class Visit>
INLINE void with_rows(Size rows, const Visit& visit) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, visit);
  }
  visit.template operator()<Most>();
}

// Pass `index` of the `count` that tiles make over one block. A count of 0 turns prefetching off.
struct Pass {
  Size index = 0, count = 0;

  Pass strip(Size which, Size strips) const { return {index * strips + which, count * strips}; }
};

// Prefetches `Bytes` of weights at each step of a tile's loop. A block that is read once is fetched
// just ahead of its use. Otherwise each pass fetches an equal share of the next block.
template <Size Bytes>
class Prefetcher {
 public:
  Prefetcher(const std::byte* block, Size block_bytes, Size steps, Pass pass)
      : at_(reinterpret_cast<uintptr_t>(block)) {
    if (pass.count == 0 || steps == 0) return;
    stride_ = divide_up(block_bytes, steps * pass.count);
#if defined(__x86_64__)
    // Non-temporal prefetch keeps the state in cache: 5% faster on Zen.
    non_temporal_ = pass.count == 1 && __builtin_cpu_is("amd");
#endif
    at_ += pass.count == 1 ? kDistance : block_bytes + pass.index * steps * stride_;
  }

  INLINE void step() {
    UNROLL for (Size line = 0; line < Bytes; line += kLine) {
      const auto* address = reinterpret_cast<const void*>(at_ + line);
      non_temporal_ ? __builtin_prefetch(address, 0, 0) : __builtin_prefetch(address, 0, 2);
    }
    at_ += stride_;
  }

 private:
  static constexpr Size kDistance = 4096;
  Size stride_ = 0;
  bool non_temporal_ = false;
  uintptr_t at_;  // may pass the matrix's end: a prefetch cannot fault
};

template <int Rows, int Vectors>
INLINE void store_tile(const Floats (&sums)[Rows][Vectors], float* y, Size stride) {
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(y + row * stride + v * kLanes, sums[row][v]);
  }
}

// Computes the strip of the block's outputs that starts at `first`.
template <int Rows, int Vectors, class T>
[[gnu::noinline]] void dense_tile(const float* x, Size x_stride, const std::byte* block,
                                  Size inputs, Size first, Pass pass, float* y, Size y_stride) {
  Prefetcher<Vectors * kLanes * sizeof(T)> prefetch(block, kBlock * inputs * sizeof(T), inputs,
                                                    pass);
  const T* strip = reinterpret_cast<const T*>(block) + first;
  Floats sums[Rows][Vectors] = {};
  for (Size i = 0; i < inputs; ++i) {
    Floats weights[Vectors];
    prefetch.step();
    UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load(strip + i * kBlock + v * kLanes);
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats value = splat(x[row * x_stride + i]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = fma(value, weights[v], sums[row][v]);
    }
  }
  store_tile(sums, y + first, y_stride);
}

// Writes kBlock outputs for each row.
inline void multiply(const float* x, Size x_stride, Size rows, const Matrix& matrix, Size block,
                     Pass pass, float* y, Size y_stride) {
  with_type(matrix.format, [&]<class T>(T) {
    with_rows<kRows>(rows, [&]<int Rows>() {
      constexpr int kVectors = vectors_at_once(Rows, kRows), kStrip = kVectors * kLanes;
      for (Size at = 0; at < kBlock; at += kStrip) {
        dense_tile<Rows, kVectors, T>(x, x_stride, matrix.block(block), matrix.inputs, at,
                                      pass.strip(at / kStrip, kBlock / kStrip), y, y_stride);
      }
    });
  });
}

// For integer products, activations are quantised to int8 with a scale for each of the matrix's
// groups.
struct GroupScale {
  float scale, scaled_sum;
  int32_t shifted_sum;  // makes up for kLevelShift
};

struct Int8Rows {
  int8_t* bytes;       // (rows, inputs)
  GroupScale* scales;  // (rows, groups)

  Int8Rows from(Size row, const Matrix& matrix) const {
    return {bytes + row * matrix.inputs, scales + row * (matrix.inputs / matrix.group)};
  }
};

inline void quantize_row(const float* x, const Matrix& matrix, Int8Rows to) {
  for (Size start = 0; start < matrix.inputs; start += matrix.group) {
    const Size end = start + matrix.group;
    Floats largest = splat(1e-30f), sum = {};
    for (Size at = start; at < end; at += kLanes) largest = max(largest, abs(load(x + at)));
    largest = max_lanes(largest);
    const Floats inverse = 127.0f / largest;
    for (Size at = start; at < end; at += kLanes) {
      const Floats rounded = load(x + at) * inverse + kRounder;  // unfused: all builds agree
      write(to.bytes + at, low_bytes(Ints(rounded)));
      sum += rounded - kRounder;  // propagates a NaN, which the bytes cannot
    }
    sum = sum_lanes(sum);
    const float scale = largest[0] / 127;
    *to.scales++ = {scale, scale * sum[0], round_to_int(sum)[0] % 0x10000 * kLevelShift};
  }
}

template <int Rows, int Vectors, int Bits>
[[gnu::noinline]] void integer_tile(Int8Rows x, const Matrix& matrix, const std::byte* block,
                                    Size first, Pass pass, float* y) {
  const Size inputs = matrix.inputs, group = matrix.group, groups = inputs / group;
  const auto lanes_of = [&](int v, Size bytes) { return block + (first + v * kLanes) * bytes; };
  Prefetcher<Vectors * kLanes * 4> prefetch(block, matrix.block_bytes(), inputs * Bits / 32, pass);
  Floats totals[Rows][Vectors] = {};
  for (Size g = 0; g < groups; ++g, block += kBlock * (4 + group * Bits / 8)) {
    Ints sums[Rows][Vectors];
    UNROLL for (int row = 0; row < Rows; ++row) {
      const int32_t start = Bits == 8 && kLevelShift ? x.scales[row * groups + g].shifted_sum : 0;
      UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = splat_int(start);
    }
    for (Size word = 0; word < group * Bits / 32; ++word) {
      prefetch.step();
      UNROLL for (int half = 0; half < 8 / Bits; ++half) {
        Words levels[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          levels[v] = read<Words>(lanes_of(v, 4) + (word + 1) * 4 * kBlock);
          if constexpr (Bits == 4) levels[v] = levels[v] >> (4 * half) & 0x0f0f0f0fu;
        }
        UNROLL for (int row = 0; row < Rows; ++row) {
          int32_t four;
          std::memcpy(&four, x.bytes + row * inputs + g * group + word * 32 / Bits + half * 4, 4);
          UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[row][v] = dot<Bits>(sums[row][v], levels[v], splat_int(four));
          }
        }
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const auto* header = reinterpret_cast<const Half*>(lanes_of(v, 2));
      const Floats scale = load(header), bias = load(header + kBlock);
      UNROLL for (int row = 0; row < Rows; ++row) {
        const GroupScale& of_x = x.scales[row * groups + g];
        totals[row][v] = fma(__builtin_convertvector(sums[row][v], Floats), scale * of_x.scale,
                             fma(bias, splat(of_x.scaled_sum), totals[row][v]));
      }
    }
  }
  store_tile(totals, y + first, kBlock);
}

// Writes (rows, kBlock).
inline void multiply(Int8Rows x, Size rows, const Matrix& matrix, Size block, Pass pass, float* y) {
  with_rows<kInt8Rows>(rows, [&]<int Rows>() {
    constexpr int kVectors = vectors_at_once(Rows, kInt8Rows), kStrip = kVectors * kLanes;
    const auto tile = matrix.format == Format::kInt8 ? integer_tile<Rows, kVectors, 8>
                                                     : integer_tile<Rows, kVectors, 4>;
    for (Size at = 0; at < kBlock; at += kStrip) {
      tile(x, matrix, matrix.block(block), at, pass.strip(at / kStrip, kBlock / kStrip), y);
    }
  });
}

}  // namespace
}  // namespace runner
