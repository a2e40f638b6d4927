// What Arm's instruction sets share. A vector is four of the 32 registers.
#include <arm_neon.h>

#define ACCUMULATORS 6

typedef struct {
  int32x4_t parts[LANES / 4];
} Quarters;

#define FOR_QUARTERS(i) UNROLLED for (int i = 0; i < LANES / 4; i++)

// An optimization barrier. Without it, the compiler hoists the products and spills the tile.
INLINE Ints pinned(Quarters sums) {
  FOR_QUARTERS(i) __asm__("" : "+w"(sums.parts[i]));
  return BITS_AS(Ints, sums);
}

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return __builtin_elementwise_fma(a, b, c);
}

INLINE Ints round_to_int(Floats x) {
  Quarters q = BITS_AS(Quarters, x);
  FOR_QUARTERS(i) q.parts[i] = vcvtnq_s32_f32(vreinterpretq_f32_s32(q.parts[i]));
  return BITS_AS(Ints, q);
}

// The rows of a tile share the unzipping, and then each multiply-add takes one instruction.
INLINE Ints dot_words(Ints sum, Ints weights, int32_t x) {
  Quarters s = BITS_AS(Quarters, sum), w = BITS_AS(Quarters, weights);
  int16x4_t pair = vreinterpret_s16_s32(vdup_n_s32(x));
  UNROLLED for (int i = 0; i < LANES / 4; i += 2) {
    int16x8x2_t words =
        vuzpq_s16(vreinterpretq_s16_s32(w.parts[i]), vreinterpretq_s16_s32(w.parts[i + 1]));
    s.parts[i] = vmlal_lane_s16(s.parts[i], vget_low_s16(words.val[0]), pair, 0);
    s.parts[i + 1] = vmlal_high_lane_s16(s.parts[i + 1], words.val[0], pair, 0);
    s.parts[i] = vmlal_lane_s16(s.parts[i], vget_low_s16(words.val[1]), pair, 1);
    s.parts[i + 1] = vmlal_high_lane_s16(s.parts[i + 1], words.val[1], pair, 1);
  }
  return pinned(s);
}
