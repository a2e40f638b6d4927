// AVX-512 with VNNI.
#include <immintrin.h>

#define ACCUMULATORS 24
#define UNSIGNED_WEIGHTS true

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return __builtin_elementwise_fma(a, b, c);
}

INLINE Ints round_to_int(Floats x) { return (Ints)_mm512_cvtps_epi32((__m512)x); }

INLINE Ints dot_words(Ints sum, Ints weights, int32_t x) {
  __m512i result = _mm512_dpwssd_epi32((__m512i)sum, (__m512i)weights, _mm512_set1_epi32(x));
  return (Ints)result;
}

INLINE Ints dot_bytes(Ints sum, Ints weights, int32_t x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, _mm512_set1_epi32(x));
}
