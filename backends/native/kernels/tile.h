// The inner loops of every product: up to kRows rows times one block of a packed matrix.
#pragma once

#include "functions.h"

namespace runner {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;

// Fewer rows leave registers for more panels, whose independent sums hide the adder's latency.
constexpr int panels_at_once(int rows, int most_rows) {
  int panels = kBlock / kPanel;
  while (panels > 1 && rows * panels > most_rows * kTilePanels) panels /= 2;
  return panels;
}

// Calls visit.operator()<rows>(), so that the count is known when the loop is compiled.
template <int Most, class Visit>
INLINE void with_rows(Size rows, const Visit& visit) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, visit);
  }
  visit.template operator()<Most>();
}

// Which of the passes that tiles make over a block this is. With no count, nothing is prefetched.
struct Pass {
  Size index = 0, count = 0;
};

// Has memory bring in the next block while this one is multiplied: an equal share in each pass.
class Lookahead {
 public:
  Lookahead(const void* panels, Size panel_bytes, Size turns, Pass pass)
      : panel_bytes_(panel_bytes), at_(reinterpret_cast<uintptr_t>(panels)) {
    if (pass.count == 0 || turns == 0) return;
    step_ = divide_up(panel_bytes, turns * pass.count);
    at_ += kBlock / kPanel * panel_bytes + pass.index * turns * step_;
  }

  template <int Panels>
  INLINE void turn() {
    UNROLL for (int panel = 0; panel < Panels; ++panel) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + panel * panel_bytes_), 0, 2);
    }
    at_ += step_;
  }

 private:
  Size panel_bytes_, step_ = 0;
  uintptr_t at_;  // may pass the matrix's end, which a prefetch does not mind
};

template <int Rows, int Vectors>
INLINE void store_tile(const Floats (&sums)[Rows][Vectors], float* y, Size stride) {
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(y + row * stride + v * kLanes, sums[row][v]);
  }
}

template <int Rows, class T>
[[gnu::noinline]] void dense_tile(const float* x, Size x_stride, const T* panels, Size inputs,
                                  Pass pass, float* y, Size y_stride) {
  constexpr int kVectors = panels_at_once(Rows, kRows) * kPanelVectors;
  Lookahead ahead(panels, kPanel * inputs * sizeof(T), inputs, pass);
  Floats sums[Rows][kVectors] = {};
  for (Size i = 0; i < inputs; ++i) {
    Floats weights[kVectors];
    ahead.turn<panels_at_once(Rows, kRows)>();
    UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] =
          load(panels + (v / kPanelVectors * inputs + i) * kPanel + v % kPanelVectors * kLanes);
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats value = splat(x[row * x_stride + i]);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(value, weights[v], sums[row][v]);
    }
  }
  store_tile(sums, y, y_stride);
}

// Writes kBlock outputs for each row.
inline void multiply(const float* x, Size x_stride, Size rows, const Matrix& matrix, Size block,
                     Pass pass, float* y, Size y_stride) {
  with_type(matrix.format, [&]<class T>(T) {
    const T* weights = reinterpret_cast<const T*>(matrix.data) + block * kBlock * matrix.inputs;
    with_rows<kRows>(rows, [&]<int Rows>() {
      for (Size at = 0; at < kBlock; at += panels_at_once(Rows, kRows) * kPanel) {
        dense_tile<Rows>(x, x_stride, weights + at * matrix.inputs, matrix.inputs, pass, y + at,
                         y_stride);
      }
    });
  });
}

// For integer products, inputs are rounded to bytes with a scale for each of the matrix's groups.
struct GroupScale {
  float scale, scaled_sum;
  int32_t shifted_sum;  // makes up for kLevelShift
};

struct ByteRows {
  int8_t* bytes;       // (rows, inputs)
  GroupScale* scales;  // (rows, groups)

  ByteRows from(Size row, const Matrix& matrix) const {
    return {bytes + row * matrix.inputs, scales + row * (matrix.inputs / matrix.group)};
  }
};

inline void round_row(const float* x, const Matrix& matrix, ByteRows to) {
  for (Size start = 0; start < matrix.inputs; start += matrix.group) {
    const Size end = start + matrix.group;
    Floats largest = splat(1e-30f), sum = {};
    for (Size at = start; at < end; at += kLanes) largest = max(largest, abs(load(x + at)));
    largest = max_lanes(largest);
    const Floats inverse = 127.0f / largest;
    for (Size at = start; at < end; at += kLanes) {
      const Floats rounded = load(x + at) * inverse + kRounder;  // unfused: all builds agree
      write(to.bytes + at, low_bytes(Ints(rounded)));
      sum += rounded - kRounder;  // carries a NaN on, which the bytes cannot
    }
    sum = sum_lanes(sum);
    const float scale = largest[0] / 127;
    *to.scales++ = {scale, scale * sum[0], round_to_int(sum)[0] % 0x10000 * kLevelShift};
  }
}

template <int Rows, int Bits>
[[gnu::noinline]] void integer_tile(ByteRows x, const Matrix& matrix, const std::byte* panels,
                                    Pass pass, float* y) {
  constexpr int kVectors = panels_at_once(Rows, kByteRows) * kPanelVectors;
  const Size inputs = matrix.inputs, group = matrix.group, groups = inputs / group;
  const Size panel_bytes = matrix.panel_bytes();
  const auto lanes_of = [&](int v, Size lane_bytes) {
    return panels + v / kPanelVectors * panel_bytes + v % kPanelVectors * kLanes * lane_bytes;
  };
  Lookahead ahead(panels, panel_bytes, inputs * Bits / 32, pass);
  Floats totals[Rows][kVectors] = {};
  for (Size g = 0; g < groups; ++g, panels += kPanel * (4 + group * Bits / 8)) {
    Ints sums[Rows][kVectors];
    UNROLL for (int row = 0; row < Rows; ++row) {
      const int32_t start = Bits == 8 && kLevelShift ? x.scales[row * groups + g].shifted_sum : 0;
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = splat_int(start);
    }
    for (Size word = 0; word < group * Bits / 32; ++word) {
      ahead.turn<panels_at_once(Rows, kByteRows)>();
      UNROLL for (int half = 0; half < 8 / Bits; ++half) {
        Words levels[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          levels[v] = read<Words>(lanes_of(v, 4) + (word + 1) * 4 * kPanel);
          if constexpr (Bits == 4) levels[v] = levels[v] >> (4 * half) & 0x0f0f0f0fu;
        }
        UNROLL for (int row = 0; row < Rows; ++row) {
          int32_t four;
          std::memcpy(&four, x.bytes + row * inputs + g * group + word * 32 / Bits + half * 4, 4);
          UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[row][v] = dot<Bits>(sums[row][v], levels[v], splat_int(four));
          }
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto* header = reinterpret_cast<const Half*>(lanes_of(v, 2));
      const Floats scale = load(header), bias = load(header + kPanel);
      UNROLL for (int row = 0; row < Rows; ++row) {
        const GroupScale& of_x = x.scales[row * groups + g];
        totals[row][v] = fma(__builtin_convertvector(sums[row][v], Floats), scale * of_x.scale,
                             fma(bias, splat(of_x.scaled_sum), totals[row][v]));
      }
    }
  }
  store_tile(totals, y, kBlock);
}

// Writes (rows, kBlock).
inline void multiply(ByteRows x, Size rows, const Matrix& matrix, Size block, Pass pass, float* y) {
  with_rows<kByteRows>(rows, [&]<int Rows>() {
    const auto tile =
        matrix.format == Format::kInt8 ? integer_tile<Rows, 8> : integer_tile<Rows, 4>;
    for (Size at = 0; at < kBlock; at += panels_at_once(Rows, kByteRows) * kPanel) {
      tile(x, matrix, matrix.data + (block * kBlock + at) / kPanel * matrix.panel_bytes(), pass,
           y + at);
    }
  });
}

}  // namespace
}  // namespace runner
