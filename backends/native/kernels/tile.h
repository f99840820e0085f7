// The inner loops of float products: up to kRows rows times one block of a packed matrix.
#pragma once

#include "functions.h"
#include "memory.h"

namespace runner {
namespace {

constexpr int kBlockVectors = kBlock / kLanes;

// Fewer rows leave registers for a wider strip of the block, whose independent sums hide the
// FMA's latency.
constexpr int vectors_at_once(int rows, int most_rows) {
  int vectors = kBlockVectors;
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

// Calls visit.operator()<rows, vectors>(first output, pass) for each tile across a block.
template <int Most, class Visit>
INLINE void each_strip(Size rows, Pass pass, const Visit& visit) {
  with_rows<Most>(rows, [&]<int Rows>() {
    constexpr int kVectors = vectors_at_once(Rows, Most), kStrip = kVectors * kLanes;
    for (Size at = 0; at < kBlock; at += kStrip) {
      visit.template operator()<Rows, kVectors>(at, pass.strip(at / kStrip, kBlock / kStrip));
    }
  });
}

// Prefetches `Bytes` of weights at each step of a tile's loop. A block that is read once is fetched
// just ahead of its use. Otherwise each pass fetches an equal share of the next block.
template <Size Bytes>
class Prefetcher {
 public:
  Prefetcher(const std::byte* block, Size block_bytes, Size steps, Pass pass) : block_(block) {
    if (pass.count == 0 || steps == 0) return;
    stride_ = divide_up(block_bytes, steps * pass.count);
    at_ = pass.count == 1 ? kDistance : block_bytes + pass.index * steps * stride_;
  }

  INLINE void step() {
    prefetch<Bytes>(block_, at_);
    at_ += stride_;
  }

  // For a step whose share is not about `Bytes`.
  INLINE void whole_step() {
    for (Size line = 0; line < stride_; line += kLine) prefetch<kLine>(block_, at_ + line);
    at_ += stride_;
  }

 private:
  static constexpr Size kDistance = 4096;
  const std::byte* block_;
  Size at_ = 0, stride_ = 0;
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
  Prefetcher<Vectors * kLanes * sizeof(T)> ahead(block, kBlock * inputs * sizeof(T), inputs, pass);
  const T* strip = reinterpret_cast<const T*>(block) + first;
  Floats sums[Rows][Vectors] = {};
  for (Size i = 0; i < inputs; ++i) {
    Floats weights[Vectors];
    ahead.step();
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
    each_strip<kRows>(rows, pass, [&]<int Rows, int Vectors>(Size first, Pass own) {
      dense_tile<Rows, Vectors, T>(x, x_stride, matrix.block(block), matrix.inputs, first, own, y,
                                   y_stride);
    });
  });
}

}  // namespace
}  // namespace runner
