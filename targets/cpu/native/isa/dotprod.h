// NEON with the dot product of Armv8.2, as in a Raspberry Pi 5, Graviton 2 or any Arm Mac.
#include "neon_registers.h"

#define UNSIGNED_WEIGHTS false

INLINE Ints dot_bytes(Ints sum, Ints weights, int32_t x) {
  Quarters s = BITS_AS(Quarters, sum), w = BITS_AS(Quarters, weights);
  int8x8_t four = vreinterpret_s8_s32(vdup_n_s32(x));
  FOR_QUARTERS(i)
  s.parts[i] = vdotq_lane_s32(s.parts[i], vreinterpretq_s8_s32(w.parts[i]), four, 0);
  return BITS_AS(Ints, s);
}
