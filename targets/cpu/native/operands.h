// What the inner loop of an integer GEMM is given. Instruction sets with a matrix unit need it too.
#pragma once

#include "hadamard.h"
#include "vectors.h"

// One span of one row's activations. Its size is fixed, so that one pointer reaches every row.
typedef struct {
  _Alignas(sizeof(Ints)) int8_t quants[SPAN];
  float scale;
  int32_t zero_point_term;
} InputSpan;
_Static_assert(sizeof(InputSpan) == 4160, "build/packing.py sizes the scratch");

// Some rows, and two vectors of columns. A step is four inputs, which fill a lane.
typedef struct {
  const InputSpan *rows;
  const Ints (*weights)[2];
  size_t steps;
} Operands;

// Each tile prefetches part of the weights that come next, so that memory reads overlap arithmetic.
typedef struct {
  uintptr_t address;
  size_t stride;
} Prefetcher;

INLINE void prefetch(Prefetcher *ahead, int count) {
  UNROLLED for (int i = 0; i < count; i++, ahead->address += ahead->stride) {
    __builtin_prefetch((const void *)ahead->address);
  }
}
