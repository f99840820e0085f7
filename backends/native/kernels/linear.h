// Linear layers: divides their tiles among the threads.
#pragma once

#include "epilogue.h"
#include "memory.h"
#include "tile.h"

#ifdef RUNNER_BLAS
#include "blas.h"
#endif

namespace runner {
namespace {

// A task keeps a block of weights in cache while this many rows pass over it.
constexpr Size kTaskRows = 16 * kRows;
constexpr Size kMaxLinears = 16;

inline void linear_block(const Linear& linear, Int8Rows bytes, Size block, Size row, Size end) {
  const Matrix& matrix = linear.matrix;
  alignas(kLine) float sums[kRows * kBlock];
  const Size step = is_quantized(matrix.format) ? kInt8Rows : kRows;
  for (Pass pass{0, divide_up(end - row, step)}; row < end; row += step, ++pass.index) {
    const Size rows = min(step, end - row);
    if (is_quantized(matrix.format)) {
      multiply(bytes.from(row, matrix), rows, matrix, block, pass, sums);
    } else {
      multiply(linear.x + row * matrix.inputs, matrix.inputs, rows, matrix, block, pass, sums,
               kBlock);
    }
    const Size first = block * kBlock, size = min(kBlock, matrix.outputs - first);
    for (Size i = 0; i < rows; ++i) epilogue(linear, sums + i * kBlock, row + i, first, size);
  }
}

// Quantises the inputs of the quantised layers. Neighbours with the same input share the result.
inline void quantize_inputs(Pool& pool, const Linear* linears, Size count, Size rows,
                            Int8Rows* to) {
  const auto is_new = [&](Size i) {
    const Linear &own = linears[i], &last = linears[max(i - 1, 0)];
    const bool shares = i > 0 && own.x == last.x && own.matrix.inputs == last.matrix.inputs &&
                        own.matrix.group == last.matrix.group;
    return is_quantized(own.matrix.format) && !shares;
  };
  const auto space_for = [&](const Matrix& matrix) {
    return round_up(rows * (matrix.inputs + matrix.inputs / matrix.group * sizeof(GroupScale)),
                    kLine);
  };
  Size total = 0;
  for (Size i = 0; i < count; ++i) total += is_new(i) ? space_for(linears[i].matrix) : 0;
  if (total == 0) return;
  std::byte* space = scratch(Scratch::kKernel, total);
  for (Size i = 0; i < count; ++i) {
    const Matrix& matrix = linears[i].matrix;
    if (is_new(i)) {
      to[i] = {reinterpret_cast<int8_t*>(space),
               reinterpret_cast<GroupScale*>(space + rows * matrix.inputs)};
      space += space_for(matrix);
    } else if (i > 0) {
      to[i] = to[i - 1];
    }
  }
  pool.run_chunked(rows, 8, [&](Size row) {
    for (Size i = 0; i < count; ++i) {
      const Matrix& matrix = linears[i].matrix;
      if (is_new(i))
        quantize_row(linears[i].x + row * matrix.inputs, matrix, to[i].from(row, matrix));
    }
  });
}

void linears(Pool& pool, const Linear* layers, Size count, Size batch, Size time) {
#ifdef RUNNER_BLAS
  for (; count > 0 && suits_blas(*layers, time); --count) blas_linear(pool, *layers++, batch, time);
#endif
  if (count > kMaxLinears) {
    linears(pool, layers + kMaxLinears, count - kMaxLinears, batch, time);
    count = kMaxLinears;
  }
  const Size rows = batch * time;
  Int8Rows bytes[kMaxLinears] = {};
  quantize_inputs(pool, layers, count, rows, bytes);

  Size blocks = 0;
  for (Size i = 0; i < count; ++i) blocks += divide_up(layers[i].matrix.outputs, kBlock);
  pool.run(blocks * divide_up(rows, kTaskRows), [&](Size task) {
    const Size row = task / blocks * kTaskRows;
    Size layer = 0, block = task % blocks;
    while (block * kBlock >= layers[layer].matrix.outputs) {
      block -= divide_up(layers[layer++].matrix.outputs, kBlock);
    }
    linear_block(layers[layer], bytes[layer], block, row, min(row + kTaskRows, rows));
  });
}

}  // namespace
}  // namespace runner
