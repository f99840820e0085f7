// Products in integers: rows rounded to bytes, times one block of a quantised matrix.
#pragma once

#include "tile.h"

namespace runner {
namespace {

// Sums start from kRounder's bits, so that as floats they are kRounder plus the sum. One operation
// then converts and scales them.
constexpr int32_t kRounderBits = __builtin_bit_cast(int32_t, kRounder);

// `scale` must have at most 22 significant bits, which makes `offset`, -kRounder * scale, exact.
INLINE Floats scaled(Ints sums, Floats scale, Floats offset) {
  return kFused ? fma(Floats(sums), scale, offset) : (Floats(sums) - kRounder) * scale;
}

INLINE Floats to_22_bits(Floats x) { return Floats(Words(x) & ~3u); }

// Activations are rounded with a scale for each of the matrix's groups.
struct GroupScale {
  float scale, offset;  // for `scaled`
  float scaled_sum;     // NaN if any of the group was, which the bytes cannot show
  int32_t sum;          // of the bytes
};

struct Int8Rows {
  int8_t* bytes;       // (rows, inputs)
  GroupScale* scales;  // (rows, groups)

  static Size space(Size rows, const Matrix& matrix) {
    return round_up(rows * (matrix.inputs + matrix.groups() * sizeof(GroupScale)), kLine);
  }
  static Int8Rows at(std::byte* space, Size rows, const Matrix& matrix) {
    return {reinterpret_cast<int8_t*>(space),
            reinterpret_cast<GroupScale*>(space + rows * matrix.inputs)};
  }
  Int8Rows from(Size row, const Matrix& matrix) const {
    return {bytes + row * matrix.inputs, scales + row * matrix.groups()};
  }
};

// The scale leaves room for each pair's sum too, as `dot` needs. That also keeps the sum of 256
// products under the 2^22 that kRounder has room for.
INLINE GroupScale round_group(const float* x, Size size, int8_t* bytes) {
  Floats largest = splat(1e-30f), sum = {};
  for (Size at = 0; at < size; at += kLanes) {
    const Floats value = load(x + at), pair = value + shuffle<Swap<1>>(value, value, kEachLane);
    largest = max(largest, max(abs(value), abs(pair)));
  }
  largest = max_lanes(largest);
  const Floats inverse = 127.0f / largest;
  for (Size at = 0; at < size; at += kLanes) {
    const Floats rounded = load(x + at) * inverse + kRounder;  // unfused: all builds agree
    write(bytes + at, low_bytes(Ints(rounded)));
    sum += rounded - kRounder;
  }
  sum = sum_lanes(sum);
  const float scale = to_22_bits(largest * (1.0f / 127))[0];
  return {scale, -kRounder * scale, scale * sum[0], round_to_int(sum)[0] % 0x10000};
}

inline void round_row(const float* x, const Matrix& matrix, Int8Rows to) {
  for (Size at = 0; at < matrix.inputs; at += matrix.group) {
    *to.scales++ = matrix.group == kGroup ? round_group(x + at, kGroup, to.bytes + at)  // unrolled
                                          : round_group(x + at, matrix.group, to.bytes + at);
  }
}

INLINE Ints four_bytes(const int8_t* x) {
  int32_t four;
  std::memcpy(&four, x, 4);
  return splat_int(four);
}

// Adds one word of each of a strip's outputs, times each row's bytes for that word.
template <int Bits, int Rows, int Vectors>
INLINE void add_word(Ints (&sums)[Rows][Vectors], const std::byte* words, const int8_t* x,
                     Size x_stride) {
  UNROLL for (int half = 0; half < 8 / Bits; ++half) {
    Words levels[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) {
      levels[v] = read<Words>(words + v * kLanes * 4);
      if constexpr (Bits == 4) levels[v] = levels[v] >> (4 * half) & 0x0f0f0f0fu;
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Ints four = four_bytes(x + row * x_stride + half * 4);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = dot<Bits>(sums[row][v], levels[v], four);
      }
    }
  }
}

constexpr Size kWordBytes = 4 * kBlock;  // one word of each of a block's outputs; or its header

// `scales` are the first row's for this group, and `stride` further the next row's.
template <int Bits, int Rows, int Vectors>
INLINE void start_group(Ints (&sums)[Rows][Vectors], const GroupScale* scales, Size stride) {
  UNROLL for (int row = 0; row < Rows; ++row) {
    const int32_t shifted = Bits == 8 ? kLevelShift * scales[row * stride].sum : 0;
    UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = splat_int(kRounderBits + shifted);
  }
}

template <int Rows, int Vectors>
INLINE void end_group(const Ints (&sums)[Rows][Vectors], const GroupScale* scales, Size stride,
                      const Half* header, Floats (&totals)[Rows][Vectors]) {
  UNROLL for (int v = 0; v < Vectors; ++v) {
    const Floats scale = load(header + v * kLanes), bias = load(header + kBlock + v * kLanes);
    UNROLL for (int row = 0; row < Rows; ++row) {
      const GroupScale& of_x = scales[row * stride];
      totals[row][v] = fma(scaled(sums[row][v], splat(of_x.scale), splat(of_x.offset)), scale,
                           fma(bias, splat(of_x.scaled_sum), totals[row][v]));
    }
  }
}

template <int Rows, int Vectors, int Bits>
[[gnu::noinline]] void integer_tile(Int8Rows x, const Matrix& matrix, const std::byte* block,
                                    Size first, Pass pass, float* y) {
  const Size inputs = matrix.inputs, groups = matrix.groups(), words = matrix.group * Bits / 32;
  const Size group_bytes = (1 + words) * kWordBytes;
  // With many passes a share of the next block is a few lines, which are asked for once a group.
  const bool by_group = pass.count > 8 || pass.count == 0;
  const Size steps = by_group ? groups : groups * (1 + words);
  Prefetcher<Vectors * kLanes * 4> ahead(block, groups * group_bytes, steps, pass);
  Floats totals[Rows][Vectors] = {};
  for (Size g = 0; g < groups; ++g, block += group_bytes, x.bytes += matrix.group) {
    Ints sums[Rows][Vectors];
    start_group<Bits>(sums, x.scales + g, groups);
    const auto add = [&](Size word) INLINED {
      add_word<Bits>(sums, block + (1 + word) * kWordBytes + first * 4, x.bytes + word * 32 / Bits,
                     inputs);
    };
    if (by_group) {
      ahead.whole_step();
      for (Size word = 0; word < words; word += 2) add(word), add(word + 1);
    } else {
      ahead.step();
      for (Size word = 0; word < words; ++word) ahead.step(), add(word);
    }
    end_group(sums, x.scales + g, groups, reinterpret_cast<const Half*>(block) + first, totals);
  }
  store_tile(totals, y + first, kBlock);
}

// Writes (rows, kBlock).
inline void multiply(Int8Rows x, Size rows, const Matrix& matrix, const std::byte* block, Pass pass,
                     float* y) {
  each_strip<kInt8Rows>(rows, pass, [&]<int Rows, int Vectors>(Size first, Pass own) {
    const auto tile = matrix.format == Format::kInt8 ? integer_tile<Rows, Vectors, 8>
                                                     : integer_tile<Rows, Vectors, 4>;
    tile(x, matrix, block, first, own, y);
  });
}

}  // namespace
}  // namespace runner
