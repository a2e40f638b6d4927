// The real AVX-512 header, with its few instructions written out as Intel documents them. It lets
// an AVX2 machine run that variant's tiles, layouts and 8-bit activations.
#include <immintrin.h>

INLINE Floats emulated_from_f16(Halves x) {
  Floats y = 0;
  for (int i = 0; i < LANES; i++) y[i] = _cvtsh_ss(x[i]);
  return y;
}

INLINE Halves emulated_to_f16(Floats x) {
  Halves y = 0;
  for (int i = 0; i < LANES; i++) y[i] = _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT);
  return y;
}

INLINE Ints emulated_round(Floats x) {
  Ints y = 0;
  y.lo = (typeof(y.lo))_mm256_cvtps_epi32(x.lo);
  y.hi = (typeof(y.hi))_mm256_cvtps_epi32(x.hi);
  return y;
}

INLINE Ints emulated_dot(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += (unsigned_bytes >> shift & 0xff) * (((signed_bytes >> shift & 0xff) ^ 0x80) - 0x80);
  return sum;
}

#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps(x) emulated_from_f16((Halves)(x))
#define _mm512_cvtps_ph(x, rounding) emulated_to_f16((Floats)(x))
#define _mm512_cvtps_epi32(x) emulated_round((Floats)(x))
#define _mm512_set1_epi32(x) ((Ints)(x))
#define _mm512_dpbusd_epi32(sum, a, b) emulated_dot((Ints)(sum), (Ints)(a), (Ints)(b))

#include "isa/avx512vnni.h"
