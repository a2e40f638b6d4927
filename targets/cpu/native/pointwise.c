// The functions that generated loops call.
#include "pointwise.h"

#include <float.h>
#include <math.h>

#include "functions.h"

void pointwise(Pool *pool, const Pointwise *op) {
  pool_run_rows(pool, op->compute_row, op, op->rows, op->width);
}

Floats load_row_end(const float *from, size_t count) { return load_up_to(from, count); }
void store_row_end(float *to, Floats x, size_t count) { store_up_to(to, x, count); }

// Horner's rule. The highest power's coefficient comes first.
INLINE Floats polynomial(Floats x, const float *coefficients, int count) {
  Floats sum = coefficients[0];
  for (int i = 1; i < count; i++) sum = fused_multiply_add(sum, x, coefficients[i]);
  return sum;
}

Floats vector_floor(Floats x) { return __builtin_elementwise_floor(x); }

// `exponential` stops short of the ends of float's range. Its square overflows and underflows
// where the true value does.
Floats vector_exp(Floats x) {
  Floats root = exponential(0.5f * x);
  return root * root;
}

// With x = m * 2^e and m near 1, log(x) = e * log(2) + 2 * atanh((m - 1) / (m + 1)).
Floats vector_log(Floats x) {
  const float atanh_series[] = {1.0f / 9, 1.0f / 7, 1.0f / 5, 1.0f / 3, 1};
  const uint32_t lowest_mantissa = BITS_AS(uint32_t, (float)M_SQRT1_2);
  Ints is_subnormal = x < FLT_MIN;
  Bits bits = BITS_AS(Bits, is_subnormal ? x * 0x1p23f : x);
  Ints exponent = BITS_AS(Ints, bits - lowest_mantissa) >> 23;
  Floats mantissa = BITS_AS(Floats, bits - (BITS_AS(Bits, exponent) << 23));
  Floats ratio = (mantissa - 1) / (mantissa + 1);
  Floats whole = CONVERT(Floats, is_subnormal ? exponent - 23 : exponent);
  Floats result = whole * (float)M_LN2 + 2 * ratio * polynomial(ratio * ratio, atanh_series, 5);
  result = x == INFINITY ? x : result;
  return x > 0 ? result : x == 0 ? (Floats)-INFINITY : NAN;
}

// The C library reduces a large angle, such as a position, with no loss.
Floats vector_sin(Floats x) {
  for (int i = 0; i < LANES; i++) x[i] = sinf(x[i]);
  return x;
}

Floats vector_cos(Floats x) {
  for (int i = 0; i < LANES; i++) x[i] = cosf(x[i]);
  return x;
}

// Near zero the usual formula cancels its own digits, so a Taylor series takes over.
Floats vector_tanh(Floats x) {
  const float taylor[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
  return vector_abs(x) < 0.3f ? x * polynomial(x * x, taylor, 5) : hyperbolic_tangent(x);
}

// Likewise.
Floats vector_erf(Floats x) {
  const float taylor[] = {1.0f / 9360, -1.0f / 1320, 1.0f / 216, -1.0f / 42, 0.1f, -1.0f / 3, 1};
  Floats near_zero = (float)M_2_SQRTPI * x * polynomial(x * x, taylor, 7);
  return vector_abs(x) < 0.7f ? near_zero : 2 * normal_cdf((float)M_SQRT2 * x) - 1;
}

// Squares and cubes are what models take of whole rows. Other powers are mostly of one column.
Floats vector_pow(Floats x, Floats y) {
  if (__builtin_reduce_and(y == 2)) return x * x;
  if (__builtin_reduce_and(y == 3)) return x * x * x;
  for (int i = 0; i < LANES; i++) x[i] = powf(x[i], y[i]);
  return x;
}

// The quotient undoes the rounding of 1 + exp(x), which would swallow a small exp(x).
Floats vector_softplus(Floats x) {
  Floats power = vector_exp(x), sum = 1 + power;
  return x > 20 ? x : sum == 1 ? power : vector_log(sum) * (power / (sum - 1));
}

Floats vector_activation(Floats x, Activation kind) { return activate(kind, x); }
