// Lays weights out in blocks, and quantises them.
#pragma once

#include "functions.h"

namespace runner {
namespace {

// Writes [columns][64] from up to 64 rows of `from`; missing rows are zeros.
template <class From, class To>
void transpose_block(const From* from, Size stride, Size rows, Size columns, To* to) {
  each_vector(columns, [&](Size column, Size count) {
    for (Size first = 0; first < kBlock; first += kLanes) {
      Floats tile[kLanes];
      UNROLL for (Size i = 0; i < kLanes; ++i) {
        tile[i] = first + i < rows ? load(from + (first + i) * stride + column, count) : Floats{};
      }
      transpose(tile);
      UNROLL for (Size i = 0; i < kLanes; ++i) {
        if (i < count) store(to + (column + i) * kBlock + first, tile[i]);
      }
    }
  });
}

template <class From>
void pack_block(const From* from, Size stride, const Matrix& matrix, Size block) {
  const Size first = block * kBlock, rows = min(kBlock, matrix.outputs - first);
  with_type(matrix.format, [&]<class To>(To) {
    transpose_block(from + first * stride, stride, rows, matrix.inputs,
                    reinterpret_cast<To*>(matrix.block(block)));
  });
}

void pack(Pool& pool, const Dense& dense, const Matrix& matrix) {
  with_type(dense.format, [&]<class From>(From) {
    pool.run(divide_up(matrix.outputs, kBlock), [&](Size block) {
      pack_block(static_cast<const From*>(dense.data), dense.columns, matrix, block);
    });
  });
}

// Whether float32 values would lose nothing in `format`.
bool fits(Pool& pool, const Dense& dense, Format format) {
  bool lossy = false;
  with_type(format, [&]<class T>(T) {
    pool.run_chunked(dense.rows, kBlock, [&](Size row) {
      if (__atomic_load_n(&lossy, __ATOMIC_RELAXED)) return;
      const float* values = static_cast<const float*>(dense.data) + row * dense.columns;
      Floats changed = {};
      each_vector(dense.columns, [&](Size at, Size count) {
        T narrow[kLanes];
        const Floats value = load(values + at, count);
        store(narrow, value);
        changed = load(narrow) == value ? changed : splat(1);
      });
      if (max_lanes(changed)[0] > 0) __atomic_store_n(&lossy, true, __ATOMIC_RELAXED);
    });
  });
  return !lossy;
}

// The twin of weights/quantize.py, bit for bit.
template <class From>
INLINE void quantize_group(const From* from, Size bits, uint8_t* to, uint16_t& scale_out,
                           uint16_t& bias_out) {
  Floats high = load(from), low = high, nan_if_not_finite = {};
  UNROLL for (Size at = 0; at < kGroup; at += kLanes) {
    const Floats value = load(from + at);
    high = max(high, value);
    low = min(low, value);
    nan_if_not_finite += value * 0.0f;
  }
  low = -max_lanes(-low);
  const Floats top = splat((1 << bits) - 1);
  const Shorts scale = to_half((max_lanes(high) - low) / top + sum_lanes(nan_if_not_finite));
  const Shorts bias = to_half(low);
  scale_out = scale[0];
  bias_out = bias[0];
  const Floats step = scale[0] ? from_half(scale) : splat(__builtin_inff());
  uint8_t levels[kGroup];
  UNROLL for (Size at = 0; at < kGroup; at += kLanes) {
    const Floats level = (load(from + at) - from_half(bias)) / step;
    write(levels + at, low_bytes(round_to_int(min(max(level, Floats{}), top))));
  }
  if (bits == 8) {
    std::memcpy(to, levels, kGroup);
  } else {
    for (Size i = 0; i < kGroup / 2; ++i) to[i] = levels[2 * i] | levels[2 * i + 1] << 4;
  }
}

void quantize(Pool& pool, const Dense& dense, Format format, const Affine& to) {
  const Size bits = bits_of(format);
  with_type(dense.format, [&]<class From>(From) {
    pool.run_chunked(dense.rows * dense.columns / kGroup, 1024, [&](Size group) {
      quantize_group(static_cast<const From*>(dense.data) + group * kGroup, bits,
                     reinterpret_cast<uint8_t*>(to.words) + group * kGroup * bits / 8,
                     to.scales[group], to.biases[group]);
    });
  });
}

// Moves 4-bit levels 0 to 3 of each word to the low halves of its bytes, and 4 to 7 to the high.
INLINE Words spread_nibbles(Words word) {
  word = (word & 0xff0000ffu) | (word & 0x0000ff00u) << 8 | (word & 0x00ff0000u) >> 8;
  return (word & 0xf00ff00fu) | (word & 0x00f000f0u) << 4 | (word & 0x0f000f00u) >> 4;
}

void pack_quantized(Pool& pool, const Affine& from, const Matrix& matrix) {
  const Size groups = matrix.inputs / matrix.group;
  const Size words = matrix.group * bits_of(matrix.format) / 32;  // in a group of one row
  pool.run(divide_up(matrix.outputs, kBlock), [&](Size block) {
    const Size first = block * kBlock, rows = min(kBlock, matrix.outputs - first);
    std::byte* to = matrix.block(block);
    for (Size group = 0; group < groups; ++group, to += matrix.group_bytes()) {
      const Size source = first * groups + group;
      auto* header = reinterpret_cast<uint16_t*>(to);
      for (Size row = 0; row < kBlock; ++row) {
        header[row] = row < rows ? from.scales[source + row * groups] : 0;
        header[kBlock + row] = row < rows ? from.biases[source + row * groups] : 0;
      }
      // Words are transposed as floats, which is safe since they are only copied.
      auto* levels = reinterpret_cast<float*>(header + 2 * kBlock);
      transpose_block(reinterpret_cast<const float*>(from.words + source * words), groups * words,
                      rows, words, levels);
      if (matrix.format == Format::kInt8) continue;
      for (Size at = 0; at < words * kBlock; at += kLanes) {
        write(levels + at, spread_nibbles(read<Words>(levels + at)));
      }
    }
  });
}

}  // namespace
}  // namespace runner
