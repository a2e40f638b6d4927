// What the instruction sets with 256-bit registers share.
#include <immintrin.h>

#define ACCUMULATORS 6

#define JOIN(type, low, high)              \
  ({                                       \
    type joined = 0;                       \
    joined.lo = (typeof(joined.lo))(low);  \
    joined.hi = (typeof(joined.hi))(high); \
    joined;                                \
  })

// Applies step(sum, weights, x) to each half. The empty asm is an optimization barrier: without it,
// the compiler hoists the products and spills the tile.
#define DOT_BY_HALVES(name, step)                                    \
  INLINE Ints name(Ints sum, Ints weights, int32_t x) {              \
    __m256i both = _mm256_set1_epi32(x);                             \
    __m256i low = step((__m256i)sum.lo, (__m256i)weights.lo, both);  \
    __m256i high = step((__m256i)sum.hi, (__m256i)weights.hi, both); \
    __asm__("" : "+x"(low), "+x"(high));                             \
    return JOIN(Ints, low, high);                                    \
  }

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return __builtin_elementwise_fma(a, b, c);
}

INLINE Ints round_to_int(Floats x) {
  return JOIN(Ints, _mm256_cvtps_epi32(x.lo), _mm256_cvtps_epi32(x.hi));
}
