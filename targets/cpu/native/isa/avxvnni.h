// VNNI on 256-bit registers, as in laptops that have no AVX-512.
#include "ymm.h"

#define UNSIGNED_WEIGHTS true

DOT_BY_HALVES(dot_words, _mm256_dpwssd_avx_epi32)
DOT_BY_HALVES(dot_bytes, _mm256_dpbusd_avx_epi32)
