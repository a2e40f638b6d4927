// AVX2 with FMA. Its byte multiply (maddubs) saturates, and the workarounds cost as much as a
// 16-bit multiply, so it is used only for int4 weights.
#include "ymm.h"

INLINE __m256i add_word_products(__m256i sum, __m256i weights, __m256i x) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(weights, x));
}
DOT_BY_HALVES(dot_words, add_word_products)

INLINE __m256i add_nibble_products(__m256i sum, __m256i weights, __m256i x) {
  return _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, x));
}
DOT_BY_HALVES(dot_nibbles, add_nibble_products)
