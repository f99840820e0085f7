// Linear layers: divides their tiles among the threads.
#pragma once

#include "epilogue.h"
#include "memory.h"
#include "sparse.h"

#ifdef RUNNER_BLAS
#include "blas.h"
#endif

namespace runner {
namespace {

// A task keeps a block of weights in cache while this many rows pass over it.
constexpr Size kTaskRows = 16 * kRows, kInt8TaskRows = 16 * kInt8Rows;
constexpr Size kMaxLinears = 16;
constexpr Size kMaxSparseRows = 16;

// A layer, and what has been made of its input.
struct Prepared {
  const Linear* linear;
  Int8Rows bytes;                    // if it is quantised
  const Nonzero* nonzero = nullptr;  // for each row, if only those are to be multiplied
  // If there is a next layer, the results go to it as bytes, and nowhere as floats.
  const Prepared* next = nullptr;
};

// Asks for the lines that the epilogue will touch, which then arrive during the product.
INLINE void prefetch_results(const Linear& linear, Size row, Size rows, Size first) {
  for (Size at = row * linear.matrix.outputs + first; rows--; at += linear.matrix.outputs) {
    if (linear.y) prefetch<kBlock * sizeof(float)>(linear.y, at * sizeof(float));
    if (linear.residual) {
      prefetch<kBlock * sizeof(float)>(linear.residual, at * sizeof(float));
    }
  }
}

template <bool Quantized>
void linear_block(const Prepared& layer, Size block, Size row, Size end) {
  constexpr Size kStep = Quantized ? kInt8Rows : kRows;
  const Linear& linear = *layer.linear;
  const Matrix& matrix = linear.matrix;
  const Size first = block * kBlock, size = min(kBlock, matrix.outputs - first);
  alignas(kLine) float sums[kStep * kBlock];
  const std::byte* weights = matrix.block(block);
  Pass pass{0, divide_up(end - row, kStep)};
  if (matrix.by_input && !layer.nonzero) {
    std::byte* copy = scratch(Scratch::kTask, matrix.block_bytes());
    transpose_bytes(weights, matrix, copy);
    weights = copy, pass.count = 0;
  }
  for (; row < end; row += kStep, ++pass.index) {
    const Size rows = min(kStep, end - row);
    prefetch_results(linear, row, rows, first);
    if (layer.nonzero) {
      for (Size i = row; i < row + rows; ++i) {
        const Int8Rows bytes = Quantized ? layer.bytes.from(i, matrix) : Int8Rows{};
        multiply_sparse(linear.x + i * matrix.inputs, bytes, layer.nonzero[i], matrix, block,
                        sums + (i - row) * kBlock);
      }
    } else if constexpr (Quantized) {
      multiply(layer.bytes.from(row, matrix), rows, matrix, weights, pass, sums);
    } else {
      multiply(linear.x + row * matrix.inputs, matrix.inputs, rows, matrix, block, pass, sums,
               kBlock);
    }
    for (Size i = 0; i < rows; ++i) {
      float* own = sums + i * kBlock;
      float* y = layer.next ? own : linear.y + (row + i) * matrix.outputs + first;
      epilogue<Quantized>(linear, own, row + i, first, size, y);
    }
    for (Size i = 0; Quantized && layer.next && i < rows; ++i) {
      const Int8Rows to = layer.next->bytes.from(row + i, layer.next->linear->matrix);
      to.scales[block] = round_group(sums + i * kBlock, kGroup, to.bytes + first);
    }
  }
}

inline void multiply_all(Pool& pool, const Prepared* layers, Size count, Size rows) {
  const Size task_rows = is_quantized(layers->linear->matrix.format) ? kInt8TaskRows : kTaskRows;
  Size blocks = 0;
  for (Size i = 0; i < count; ++i) blocks += divide_up(layers[i].linear->matrix.outputs, kBlock);
  pool.run(blocks * divide_up(rows, task_rows), [&](Size task) {
    const Size row = task / blocks * task_rows;
    const Prepared* layer = layers;
    Size block = task % blocks;
    while (block * kBlock >= layer->linear->matrix.outputs) {
      block -= divide_up(layer++->linear->matrix.outputs, kBlock);
    }
    const bool quantized = is_quantized(layer->linear->matrix.format);
    (quantized ? linear_block<true> : linear_block<false>)(*layer, block, row,
                                                           min(row + task_rows, rows));
  });
}

// Rounds each row of the input to bytes, after its norm if it has one.
inline void round_input(const Prepared& layer, Size row) {
  const Linear& linear = *layer.linear;
  const Size width = linear.matrix.inputs;
  const float* x = linear.x + row * width;
  if (const Norm* norm = linear.norm) {
    auto* normed = reinterpret_cast<float*>(scratch(Scratch::kTask, width * sizeof(float)));
    normalize(x, width, norm->weight, norm->bias, norm->eps, normed);
    x = normed;
  }
  round_row(x, linear.matrix, layer.bytes.from(row, linear.matrix));
}

// `space` has room for every input. Returns whether there are few enough to gain by.
inline bool find_sparse_rows(const Prepared& layer, Size rows, int32_t* space, Nonzero* found) {
  const Size width = layer.linear->matrix.inputs;
  Size total = 0;
  for (Size row = 0; row < rows; ++row) {
    found[row] = is_quantized(layer.linear->matrix.format)
                     ? find_nonzero(layer.bytes.bytes + row * width, width, space + total)
                     : find_nonzero(layer.linear->x + row * width, width, space + total);
    total += found[row].count;
  }
  return total <= width + rows * width / 8;
}

void linears(Pool& pool, const Linear* given, Size count, Size batch, Size time) {
#ifdef RUNNER_BLAS
  for (; count > 0 && suits_blas(*given, time); --count) blas_linear(pool, *given++, batch, time);
#endif
  if (count > kMaxLinears) {
    linears(pool, given + kMaxLinears, count - kMaxLinears, batch, time);
    count = kMaxLinears;
  }
  if (count == 0) return;
  const Size rows = batch * time;
  // Neighbours with the same input share its bytes.
  const auto is_new = [&](Size i) {
    const Linear &own = given[i], &last = given[max(i - 1, 0)];
    const bool shares = i > 0 && own.x == last.x && own.matrix.inputs == last.matrix.inputs &&
                        own.matrix.group == last.matrix.group;
    return is_quantized(own.matrix.format) && !shares;
  };
  const Matrix& first = given->matrix;
  const bool sparse =
      given->sparse && rows <= kMaxSparseRows && first.by_input == is_quantized(first.format);
  Size total = 0;
  for (Size i = 0; i < count; ++i) total += is_new(i) ? Int8Rows::space(rows, given[i].matrix) : 0;
  std::byte* space =
      scratch(Scratch::kKernel, total + sparse * rows * first.inputs * sizeof(int32_t));
  Prepared layers[kMaxLinears];
  for (Size i = 0; i < count; ++i) {
    layers[i] = {given + i, i > 0 ? layers[i - 1].bytes : Int8Rows{}};
    if (!is_new(i)) continue;
    layers[i].bytes = Int8Rows::at(space, rows, given[i].matrix);
    space += Int8Rows::space(rows, given[i].matrix);
  }
  pool.run_chunked(total ? rows : 0, 8, [&](Size row) {
    for (Size i = 0; i < count; ++i) {
      if (is_new(i)) round_input(layers[i], row);
    }
  });
  Nonzero nonzero[kMaxSparseRows];
  if (sparse && find_sparse_rows(*layers, rows, reinterpret_cast<int32_t*>(space), nonzero)) {
    layers->nonzero = nonzero;
  }
  multiply_all(pool, layers, count, rows);
}

void feed_forward(Pool& pool, const Linear& up, const Linear& down, Size rows) {
  const Size first_space = Int8Rows::space(rows, up.matrix);
  std::byte* space = scratch(Scratch::kKernel, first_space + Int8Rows::space(rows, down.matrix));
  const Prepared second{&down, Int8Rows::at(space + first_space, rows, down.matrix)};
  const Prepared first{&up, Int8Rows::at(space, rows, up.matrix), {}, &second};
  pool.run_chunked(rows, 8, [&](Size row) { round_input(first, row); });
  multiply_all(pool, &first, 1, rows);
  multiply_all(pool, &second, 1, rows);
}

}  // namespace
}  // namespace runner
