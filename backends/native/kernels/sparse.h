// Products of one row that is mostly zeros, which read only the weights that meet the rest. They
// give the bits of the dense ones.
#pragma once

#include "integer.h"

namespace runner {
namespace {

// The inputs of one row that are not zero, in order.
struct Nonzero {
  const int32_t* inputs;
  Size count;

  // The one that comes some way after the `index`th, and how many blocks later that is.
  std::pair<Size, Size> later(Size index) const {
    const Size at = index + min(kAhead, count);
    return at < count ? std::pair<Size, Size>{inputs[at], 0}
                      : std::pair<Size, Size>{inputs[at - count], 1};
  }

  static constexpr Size kAhead = 32;
};

// `inputs` has room for `size`.
template <class T>
Nonzero find_nonzero(const T* x, Size size, int32_t* inputs) {
  Size count = 0;
  for (Size at = 0; at < size; ++at) inputs[count] = at, count += x[at] != 0;
  return {inputs, count};
}

template <class T>
void sparse_dense_tile(const float* x, Nonzero nonzero, const Matrix& matrix, Size block,
                       float* y) {
  const T* weights = reinterpret_cast<const T*>(matrix.block(block));
  Floats sums[1][kBlockVectors] = {};
  for (Size i = 0; i < nonzero.count; ++i) {
    const auto [later, blocks] = nonzero.later(i);
    prefetch<kBlock * sizeof(T)>(weights, (blocks * matrix.inputs + later) * kBlock * sizeof(T));
    const Size input = nonzero.inputs[i];
    UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      sums[0][v] = fma(splat(x[input]), load(weights + input * kBlock + v * kLanes), sums[0][v]);
    }
  }
  store_tile(sums, y, kBlock);
}

// Between a quantised block's two layouts, either way. Each quarter of a row of words has 16
// outputs' four bytes in one, and one byte of all 64 outputs in the other.
inline void transpose_bytes(const std::byte* from, const Matrix& matrix, std::byte* to) {
  for (Size at = 0; at < matrix.block_bytes(); at += kWordBytes) {
    if (at % matrix.group_bytes() == 0) {
      std::memmove(to + at, from + at, kWordBytes);
      continue;
    }
    UNROLL for (Size lane = at; lane < at + kLine; lane += 4 * kLanes) {
      Words parts[4];
      UNROLL for (int i = 0; i < 4; ++i) parts[i] = read<Words>(from + lane + i * kLine);
      const auto swap = [&](int a, int b, int bits, uint32_t mask) INLINED {
        const Words differing = (parts[a] >> bits ^ parts[b]) & mask;
        parts[a] ^= differing << bits, parts[b] ^= differing;
      };
      swap(0, 2, 16, 0x0000ffffu), swap(1, 3, 16, 0x0000ffffu);
      swap(0, 1, 8, 0x00ff00ffu), swap(2, 3, 8, 0x00ff00ffu);
      UNROLL for (int i = 0; i < 4; ++i) write(to + lane + i * kLine, parts[i]);
    }
  }
}

void arrange_by_input(Pool& pool, const Matrix& matrix) {
  pool.run(divide_up(matrix.outputs, kBlock),
           [&](Size block) { transpose_bytes(matrix.block(block), matrix, matrix.block(block)); });
}

// The matrix is arranged by input, with groups of 64.
template <int Bits>
void sparse_integer_tile(Int8Rows x, Nonzero nonzero, const Matrix& matrix, Size block, float* y) {
  constexpr Size kGroupBytes = (1 + kGroup * Bits / 32) * kWordBytes, kParts = kLine / 4 / kLanes;
  const auto line_of = [](size_t input) {
    const size_t own = input % kGroup, line = Bits == 8 ? own : own / 8 * 4 + own % 4;
    return input / kGroup * kGroupBytes + kWordBytes + line * kLine;
  };
  const std::byte* weights = matrix.block(block);
  const Size block_bytes = matrix.block_bytes();
  Floats totals[1][kBlockVectors] = {};
  for (Size g = 0, i = 0; g < matrix.inputs / kGroup; ++g) {
    prefetch<kWordBytes>(weights, (g + 4) * kGroupBytes);
    Ints sums[1][kBlockVectors];
    start_group<Bits>(sums, x.scales + g, 0);
    for (; i < nonzero.count && nonzero.inputs[i] < (g + 1) * kGroup; ++i) {
      const auto [later, blocks] = nonzero.later(i);
      prefetch<kLine>(weights, blocks * block_bytes + line_of(later));
      const Size input = nonzero.inputs[i];
      const Words value = uint32_t(uint8_t(x.bytes[input])) + Words{};
      UNROLL for (int part = 0; part < kParts; ++part) {
        Words levels = read<Words>(weights + line_of(input) + part * 4 * kLanes);
        if constexpr (Bits == 4) levels = levels >> uint32_t(input & 4) & 0x0f0f0f0fu;
        UNROLL for (int byte = 0; byte < 4; ++byte) {
          Ints& sum = sums[0][byte * kParts + part];
          sum = dot<Bits>(sum, levels, Ints(value << 8 * byte));
        }
      }
    }
    end_group(sums, x.scales + g, 0, reinterpret_cast<const Half*>(weights + g * kGroupBytes),
              totals);
  }
  store_tile(totals, y, kBlock);
}

// Writes kBlock outputs. `bytes` is used if the matrix is quantised, and otherwise `x`.
inline void multiply_sparse(const float* x, Int8Rows bytes, Nonzero nonzero, const Matrix& matrix,
                            Size block, float* y) {
  if (matrix.format == Format::kInt8)
    return sparse_integer_tile<8>(bytes, nonzero, matrix, block, y);
  if (matrix.format == Format::kInt4)
    return sparse_integer_tile<4>(bytes, nonzero, matrix, block, y);
  with_type(matrix.format, [&]<class T>(T) { sparse_dense_tile<T>(x, nonzero, matrix, block, y); });
}

}  // namespace
}  // namespace runner
