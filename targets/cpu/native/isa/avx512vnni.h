// AVX-512 with VNNI, which multiplies unsigned weight bytes by signed activation bytes.
#include <immintrin.h>

#define ACCUMULATORS 24
#define DOT_DEPTH 4

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return __builtin_elementwise_fma(a, b, c);
}

INLINE Floats from_f16(Halves x) { return (Floats)_mm512_cvtph_ps((__m256i)x); }

INLINE Halves to_f16(Floats x) {
  return (Halves)_mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT);
}

INLINE Ints round_to_int(Floats x) { return (Ints)_mm512_cvtps_epi32((__m512)x); }

INLINE Ints dot(Ints sum, Ints weights, int32_t x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, _mm512_set1_epi32(x));
}
