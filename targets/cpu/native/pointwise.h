// What the loops that build/loops.py generates are made of. Every build compiles them anew, so
// only the cheapest functions are inline. The rest are compiled once, in pointwise.c.
//
// Each `vector_` function gives what PyTorch's does, also at zero, the infinities and NaN.
#pragma once

#include "kernels.h"
#include "vectors.h"

typedef struct {
  size_t rows, width;
  View out;
  const View *operands;
  Task *compute_row;  // generated
} Pointwise;
void pointwise(Pool *pool, const Pointwise *op);

Floats load_row_end(const float *from, size_t count);
void store_row_end(float *to, Floats x, size_t count);

// `count` is how many columns are left in the row.
INLINE Floats load_columns(const float *from, size_t count) {
  return __builtin_expect(count >= LANES, 1) ? load(from) : load_row_end(from, count);
}

INLINE void store_columns(float *to, Floats x, size_t count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, x);
  store_row_end(to, x, count);
}

INLINE Floats vector_neg(Floats x) { return -x; }
INLINE Floats vector_abs(Floats x) { return __builtin_elementwise_abs(x); }
INLINE Floats vector_sqrt(Floats x) { return __builtin_elementwise_sqrt(x); }
INLINE Floats vector_add(Floats x, Floats y) { return x + y; }
INLINE Floats vector_sub(Floats x, Floats y) { return x - y; }
INLINE Floats vector_mul(Floats x, Floats y) { return x * y; }
INLINE Floats vector_div(Floats x, Floats y) { return x / y; }
INLINE Floats vector_maximum(Floats x, Floats y) { return (x > y) | (x != x) ? x : y; }
INLINE Floats vector_minimum(Floats x, Floats y) { return (x < y) | (x != x) ? x : y; }
INLINE Floats vector_less(Floats x, Floats y) { return x < y ? (Floats)1 : 0; }
INLINE Floats vector_less_equal(Floats x, Floats y) { return x <= y ? (Floats)1 : 0; }
INLINE Floats vector_equal(Floats x, Floats y) { return x == y ? (Floats)1 : 0; }
INLINE Floats vector_where(Floats x, Floats y, Floats z) { return x != 0 ? y : z; }

INLINE Floats vector_clamp(Floats x, float low, float high) {
  return vector_minimum(vector_maximum(x, low), high);
}

// A loop loads every operand as floats, so these lanes hold the bits of integers.
INLINE Floats vector_to_float(Floats x) { return CONVERT(Floats, BITS_AS(Ints, x)); }

Floats vector_floor(Floats x);
Floats vector_exp(Floats x);
Floats vector_log(Floats x);
Floats vector_sin(Floats x);
Floats vector_cos(Floats x);
Floats vector_tanh(Floats x);
Floats vector_erf(Floats x);
Floats vector_pow(Floats x, Floats y);
Floats vector_softplus(Floats x);
Floats vector_activation(Floats x, Activation kind);
