// AVX2 with FMA and F16C. Its byte multiply saturates, and the ways around that cost as much as
// multiplying words, so activations keep 16 bits.
#include <immintrin.h>

#define ACCUMULATORS 6
#define DOT_DEPTH 2

#define JOIN(type, low, high)              \
  ({                                       \
    type joined = 0;                       \
    joined.lo = (typeof(joined.lo))(low);  \
    joined.hi = (typeof(joined.hi))(high); \
    joined;                                \
  })

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return __builtin_elementwise_fma(a, b, c);
}

INLINE Floats from_f16(Halves x) {
  return JOIN(Floats, _mm256_cvtph_ps((__m128i)x.lo), _mm256_cvtph_ps((__m128i)x.hi));
}

INLINE Halves to_f16(Floats x) {
  return JOIN(Halves, _mm256_cvtps_ph(x.lo, _MM_FROUND_TO_NEAREST_INT),
              _mm256_cvtps_ph(x.hi, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints round_to_int(Floats x) {
  return JOIN(Ints, _mm256_cvtps_epi32(x.lo), _mm256_cvtps_epi32(x.hi));
}

INLINE Ints dot(Ints sum, Ints weights, int32_t x) {
  __m256i both = _mm256_set1_epi32(x);
  __m256i low = _mm256_add_epi32((__m256i)sum.lo, _mm256_madd_epi16((__m256i)weights.lo, both));
  __m256i high = _mm256_add_epi32((__m256i)sum.hi, _mm256_madd_epi16((__m256i)weights.hi, both));
  // Left free to reorder integer sums, the compiler hoists the products and spills the tile.
  __asm__("" : "+x"(low), "+x"(high));
  return JOIN(Ints, low, high);
}
