// Large float products through a BLAS. On Apple silicon, Accelerate is the only way to the
// matrix unit, which is several times faster than NEON.
#pragma once

#include "epilogue.h"
#include "memory.h"

extern "C" void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k,
                            float alpha, const float* a, int a_stride, const float* b, int b_stride,
                            float beta, float* c, int c_stride);

namespace runner {
namespace {

// The choice looks at one item's rows, and each item is its own product, so that a row still
// does not depend on its batch.
inline bool suits_blas(const Linear& linear, Size time) {
  return time >= 64 && linear.matrix.inputs > 0 && !is_quantized(linear.matrix.format);
}

inline void blas_linear(Pool& pool, const Linear& linear, Size batch, Size time) {
  constexpr int kRowMajor = 101, kAsItIs = 111;
  constexpr Size kSlice = 1024;  // outputs widened to float32 at a time
  const Matrix& matrix = linear.matrix;
  const Size inputs = matrix.inputs;
  for (Size first = 0; first < matrix.outputs; first += kSlice) {
    const Size size = min(kSlice, matrix.outputs - first), pitch = round_up(size, kBlock);
    auto* weights = reinterpret_cast<float*>(
        scratch(Scratch::kKernel, (inputs + time) * pitch * sizeof(float)));
    float* sums = weights + inputs * pitch;
    with_type(matrix.format, [&]<class T>(T) {
      pool.run(pitch / kBlock, [&](Size block) {
        const T* from = reinterpret_cast<const T*>(matrix.data) + (first + block * kBlock) * inputs;
        for (Size at = 0; at < inputs * kBlock; at += kLanes) {
          store(weights + at / kBlock * pitch + block * kBlock + at % kBlock, load(from + at));
        }
      });
    });
    for (Size row = 0; row < batch * time; row += time) {
      cblas_sgemm(kRowMajor, kAsItIs, kAsItIs, time, size, inputs, 1, linear.x + row * inputs,
                  inputs, weights, pitch, 0, sums, pitch);
      pool.run_chunked(time, 16, [&](Size t) {
        float* y = linear.y + (row + t) * matrix.outputs + first;
        epilogue<false>(linear, sums + t * pitch, row + t, first, size, y);
      });
    }
  }
}

}  // namespace
}  // namespace runner
