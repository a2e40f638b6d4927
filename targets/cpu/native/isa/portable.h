// Plain vector C, for any CPU.
#define ACCUMULATORS 2

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// Adding 1.5 * 2^23 rounds to an integer in the low mantissa bits. Exact below 2^22.
INLINE Ints round_to_int(Floats x) {
  return BITS_AS(Ints, BITS_AS(Bits, x + 0x1.8p23f) - 0x4b400000);
}

INLINE Ints dot_words(Ints sum, Ints weights, int32_t x) {
  Words w = BITS_AS(Words, weights), pair = BITS_AS(Words, (Ints)x);
  return sum + (CONVERT(Ints, w.even) * CONVERT(Ints, pair.even) +
                CONVERT(Ints, w.odd) * CONVERT(Ints, pair.odd));
}

#include "plain_byte_pairs.h"
