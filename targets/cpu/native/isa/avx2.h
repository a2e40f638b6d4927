// AVX2 with FMA. Its byte multiply (maddubs) gives 16 bits, so the formats keep their sums small.
#include "ymm.h"

INLINE __m256i add_word_products(__m256i sum, __m256i weights, __m256i x) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(weights, x));
}
DOT_BY_HALVES(dot_words, add_word_products)

INLINE __m256i add_byte_products(__m256i sum, __m256i weights, __m256i x) {
  return _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, x));
}
DOT_BY_HALVES(dot_byte_pairs, add_byte_products)
