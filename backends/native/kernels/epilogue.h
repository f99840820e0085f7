// A linear layer's bias, activation, gate and residual, applied while its sums are in cache.
#pragma once

#include "functions.h"

namespace runner {
namespace {

// Turns `size` sums, for outputs from `first` on, into one row's results.
inline void epilogue(const Linear& linear, const float* sums, Size row, Size first, Size size) {
  const Size offset = row * linear.matrix.outputs + first;
  each_vector(size, [&](Size at, Size n) {
    Floats y = load(sums + at, n);
    if (linear.bias) y += load(linear.bias + first + at, n);
    y = activate(linear.activation, y);
    if (linear.gate) y *= load(linear.gate + offset + at, n);
    if (linear.residual) y += load(linear.residual + offset + at, n);
    store(linear.y + offset + at, y, n);
  });
}

}  // namespace
}  // namespace runner
