// AVX2 with one instruction wrong in one lane, as a variant that no machine has run might be.
#include "isa/avx2.h"

INLINE Ints faulty_byte_pairs(Ints sum, Ints weights, int32_t x) {
  weights.s7 = weights.s6;
  return dot_byte_pairs(sum, weights, x);
}
#define dot_byte_pairs faulty_byte_pairs
