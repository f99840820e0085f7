// Elementwise functions of vectors, accurate to about 2e-7. All of them propagate NaN.
#pragma once

#include "simd.h"

namespace runner {
namespace {

// Adding this to a float under 2^22 leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

INLINE Ints round_to_int(Floats x) { return Ints(Words(x + kRounder) - Words(splat(kRounder))); }

// Coefficients from the constant term up.
template <class... Rest>
INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return fma(polynomial(x, rest...), x, splat(first));
  }
}

// 2^n * e^r with |r| <= ln(2) / 2. Saturates at both ends instead of reaching 0 or infinity.
INLINE Floats exp(Floats x) {
  x = min(max(x, splat(-86.0f)), splat(87.0f));
  const Floats rounded = fma(x, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  return polynomial(r, 1.0f, 1.0f, 1 / 2.0f, 1 / 6.0f, 1 / 24.0f, 1 / 120.0f, 1 / 720.0f) *
         Floats((Words(rounded) + 127u) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
INLINE Floats tanh(Floats x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }

// The normal distribution's tail is from Abramowitz and Stegun, 7.1.26.
INLINE Floats gelu(Floats x) {
  const Floats t = 1.0f / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  const Floats tail =
      polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f) *
      (0.5f * t) * exp(max(x * x * -0.5f, splat(-60.0f)));  // subnormals are slow
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// Within 2e-4, for results that are about to be rounded to bytes. The polynomial is a minimax fit.
INLINE Floats rough_gelu(Floats x) {
  x = max(x, splat(-4.0f));
  const Floats held = min(x, splat(4.0f));
  return x * fma(held,
                 polynomial(held * held, 0.397870267f, -0.0645544129f, 0.00876369114f,
                            -0.000812187485f, 4.77638864e-05f, -1.58882706e-06f, 2.25882061e-08f),
                 splat(0.5f));
}

template <bool Rough>
INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kGelu:
      return Rough ? rough_gelu(x) : gelu(x);
    case Activation::kRelu2:
      return max(x, Floats{}) * x;
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kTanh:
      return tanh(x);
    default:
      return x;
  }
}

// The sum of term(offset, count) over `size` values, in every lane. Spare lanes must hold 0.
template <class Term>
INLINE Floats sum_over(Size size, const Term& term) {
  Floats total = {};
  each_vector(size, [&](Size at, Size count) { total += term(at, count); });
  return sum_lanes(total);
}

// Layer norm of one row; `y` may be `x`.
inline void normalize(const float* x, Size size, const float* weight, const float* bias, float eps,
                      float* y) {
  const Floats mean =
      sum_over(size, [&](Size at, Size n) { return load(x + at, n); }) / float(size);
  const Floats squares = sum_over(size, [&](Size at, Size n) {
    const Floats centred = load(x + at, n) - read<Floats>(&mean, n);
    return centred * centred;
  });
  const float scale = 1 / __builtin_sqrtf(squares[0] / size + eps);
  each_vector(size, [&](Size at, Size n) {
    Floats value = (load(x + at, n) - mean) * scale;
    if (weight) value *= load(weight + at, n);
    if (bias) value += load(bias + at, n);
    store(y + at, value, n);
  });
}

}  // namespace
}  // namespace runner
