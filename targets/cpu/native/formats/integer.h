// What the integer formats share.
#pragma once

#include "format.h"

enum {
  QUAD = 4,  // the inputs in one lane
  FEW_REGISTERS = ACCUMULATORS < 2 * TILE_ROWS * PANEL_VECTORS,
};

// A tile as wide as the panel needs a register for its second vector of weights too.
INLINE int gemm_vectors(int rows) {
  return rows * PANEL_VECTORS < ACCUMULATORS ? PANEL_VECTORS : 1;
}

// Integers have no NaN, so the scale carries it. A row so small that its squares would underflow
// counts as zeros.
INLINE float inverse_scale(float scale) { return scale > 1e-20f ? 1 / scale : 0; }

INLINE Ints round_to_bytes(int8_t *out, Floats x) {
  typedef int8_t Bytes __attribute__((ext_vector_type(LANES)));
  const Ints rounded = round_to_int(x);
  const Bytes bytes = CONVERT(Bytes, rounded);
  memcpy(out, &bytes, sizeof bytes);
  return rounded;
}

typedef float FloatPair __attribute__((ext_vector_type(2)));

#define PLUS(a, b) ((a) + (b))
#define LARGER(a, b) ((b) > (a) ? (b) : (a))  // a NaN in `a` stays

// For dot_byte_pairs: reduces the inputs that meet a lane's low half, and those that meet its high.
#define BY_HALF(combine, vector)                         \
  ({                                                     \
    __auto_type sixteen = vector;                        \
    __auto_type eight = combine(sixteen.lo, sixteen.hi); \
    __auto_type four = combine(eight.lo, eight.hi);      \
    combine(four.even, four.odd);                        \
  })
