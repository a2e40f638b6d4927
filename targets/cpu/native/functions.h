// Transcendental functions of a vector, accurate to about 1e-7. A NaN stays a NaN.
#pragma once

#include "kernels.h"
#include "simd.h"

static const float LOG2_E = 1.44269504f;

// Exactly 1 at 0, and exactly 0 below -87.
INLINE Floats exponential(Floats x) {
  const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
  Floats bounded = x > 88 ? 88 : x < -87 ? -87 : x;
  Ints exponent = round_to_int(bounded * LOG2_E);
  Floats whole = CONVERT(Floats, exponent);
  Floats rest = fused_multiply_add(whole, -ln2_low, fused_multiply_add(whole, -ln2_high, bounded));
  Floats series = 1.0f / 720;
  const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLLED for (int i = 0; i < 6; i++) series = fused_multiply_add(series, rest, taylor[i]);
  return x < -87 ? 0 : series * BITS_AS(Floats, (exponent + 127) << 23);
}

static const float EXP2_TAYLOR[] = {
    1, 0.69314718f, 0.24022651f, 5.5504109e-2f, 9.6181291e-3f, 1.3333558e-3f, 1.5403530e-4f};

// exp2(x) for x from -126 to 127, and 0 at -127. `terms` are those of a polynomial for exp2 between
// -0.5 and 0.5, from the constant up.
INLINE Floats power_of_two(Floats x, const float *terms, int degree) {
  // The addition rounds x, and leaves the result's exponent in the low bits.
  Floats shifted = x + (0x1.8p23f + 127), rest = x - (shifted - (0x1.8p23f + 127));
  Floats series = terms[degree];
  UNROLLED for (int i = degree - 1; i >= 0; i--) {
    series = fused_multiply_add(series, rest, terms[i]);
  }
  return series * BITS_AS(Floats, BITS_AS(Bits, shifted) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

INLINE Floats hyperbolic_tangent(Floats x) { return 1 - 2 / (1 + exponential(x + x)); }

// The normal CDF, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Floats normal_cdf(Floats x) {
  Floats z = __builtin_elementwise_abs(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  Floats series = 1.061405429f;
  const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  UNROLLED for (int i = 0; i < 4; i++) series = fused_multiply_add(series, t, terms[i]);
  Floats tail = 0.5f * series * t * exponential(-z * z);
  return x < 0 ? tail : 1 - tail;
}

// The change to base 2 folds into the cubic's constants, which saves exponential()'s reduction.
INLINE Floats gelu_tanh(Floats x) {
  const float slope = -1.59576912f * LOG2_E;
  const Floats power = x * fused_multiply_add(x * x, 0.044715f * slope, slope);
  return power > 127 ? 0 : x / (1 + power_of_two(max_of(-126, power), EXP2_TAYLOR, 6));
}

INLINE Floats activate(Activation kind, Floats x) {
  switch (kind) {
    case IDENTITY:
      return x;
    case SILU:
      return x / (1 + exponential(-x));
    case GELU:
      return x * normal_cdf(x);
    case GELU_TANH:
      return gelu_tanh(x);
    case QUICK_GELU:
      return x * sigmoid(1.702f * x);
    case RELU:
      return x < 0 ? 0 : x;
    case SIGMOID:
      return sigmoid(x);
    case TANH:
      return hyperbolic_tangent(x);
  }
  __builtin_unreachable();
}
