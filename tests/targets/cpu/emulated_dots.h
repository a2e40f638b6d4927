// The VNNI instructions, written out as Intel documents them, for a machine with only AVX2.
#include <immintrin.h>

INLINE Ints emulated_round(Floats x) {
  Ints y = 0;
  y.lo = (typeof(y.lo))_mm256_cvtps_epi32(x.lo);
  y.hi = (typeof(y.hi))_mm256_cvtps_epi32(x.hi);
  return y;
}

INLINE Ints emulated_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (unsigned_bytes >> shift & 0xff) * (((signed_bytes >> shift & 0xff) ^ 0x80) - 0x80);
  return sum;
}

INLINE Ints low_word(Ints x) { return ((x & 0xffff) ^ 0x8000) - 0x8000; }

INLINE Ints emulated_words(Ints sum, Ints a, Ints b) {
  return sum + low_word(a) * low_word(b) + (a >> 16) * (b >> 16);
}

#define _mm512_cvtps_epi32(x) emulated_round((Floats)(x))
#define _mm512_set1_epi32(x) ((Ints)(x))
#define _mm512_dpbusd_epi32(sum, a, b) emulated_bytes((Ints)(sum), (Ints)(a), (Ints)(b))
#define _mm512_dpwssd_epi32(sum, a, b) (__m512i) emulated_words((Ints)(sum), (Ints)(a), (Ints)(b))

INLINE Ints widened(__m256i half) {
  Ints whole = 0;
  whole.lo = (typeof(whole.lo))half;
  return whole;
}

#define _mm256_dpbusd_avx_epi32(sum, a, b) \
  (__m256i) emulated_bytes(widened(sum), widened(a), widened(b)).lo
#define _mm256_dpwssd_avx_epi32(sum, a, b) \
  (__m256i) emulated_words(widened(sum), widened(a), widened(b)).lo
