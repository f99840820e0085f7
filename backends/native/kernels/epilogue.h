// A linear layer's bias, activation, gate and residual, applied while its sums are in cache.
#pragma once

#include "functions.h"

namespace runner {
namespace {

// Turns `size` sums, for outputs from `first` on, into one row's results, which go to `y`.
template <bool Quantized>
INLINE void epilogue(const Linear& linear, const float* sums, Size row, Size first, Size size,
                     float* y) {
  const Size offset = row * linear.matrix.outputs + first;
  const float *bias = linear.bias, *gate = linear.gate, *residual = linear.residual;
  const Activation activation = linear.activation;
  each_vector(size, [&](Size at, Size n) INLINED {
    Floats value = load(sums + at, n);
    if (bias) value += load(bias + first + at, n);
    value = activate<Quantized>(activation, value);
    if (gate) value *= load(gate + offset + at, n);
    if (residual) value += load(residual + offset + at, n);
    store(y + at, value, n);
  });
}

}  // namespace
}  // namespace runner
