// An LSTM's recurrence: the twin of backends/lstm.py. A step is too small to share among threads.
#pragma once

#include "tile.h"

namespace runner {
namespace {

void lstm(const Matrix& weight, Size time, const float* inputs, float* h, float* c, float* states) {
  const Size size = weight.inputs, blocks = divide_up(weight.outputs, kBlock);
  auto* recurrent =
      reinterpret_cast<float*>(scratch(Scratch::kKernel, blocks * kBlock * sizeof(float)));
  for (Size t = 0; t < time; ++t, inputs += 4 * size, states += size) {
    for (Size block = 0; block < blocks; ++block) {
      multiply(h, size, 1, weight, block, Pass{}, recurrent + block * kBlock, kBlock);
    }
    each_vector(size, [&](Size at, Size n) {
      const auto gate = [&](Size index) {
        return load(inputs + index * size + at, n) + load(recurrent + index * size + at, n);
      };
      const Floats i = sigmoid(gate(0)), f = sigmoid(gate(1)), g = tanh(gate(2));
      const Floats o = sigmoid(gate(3)), cell = fma(f, load(c + at, n), i * g);
      const Floats hidden = o * tanh(cell);
      store(c + at, cell, n);
      store(h + at, hidden, n);
      store(states + at, hidden, n);
    });
  }
}

}  // namespace
}  // namespace runner
