// Flips fixed signs, and then applies a fast Walsh-Hadamard transform to runs of columns.
#include "hadamard.h"

#include "simd.h"

static const uint32_t GOLDEN_RATIO = 0x9e3779b1;

// Column i takes the top bit of i * i * GOLDEN_RATIO, which is found by finite differences.
static void flip_signs(float *x, size_t first, size_t count) {
  const Bits columns = CONVERT(Bits, LANE_NUMBERS) + (uint32_t)first;
  Bits hash = columns * columns * GOLDEN_RATIO, step = (2 * columns + LANES) * LANES * GOLDEN_RATIO;
  for (size_t i = 0; i < count; i += LANES) {
    Bits flipped = BITS_AS(Bits, load_up_to(x + i, count - i)) ^ (hash & 0x80000000);
    store_up_to(x + i, BITS_AS(Floats, flipped), count - i);
    hash += step, step += 2 * LANES * LANES * GOLDEN_RATIO;
  }
}

INLINE Floats butterfly(Floats x, Floats partners, int distance) {
  const Floats signs = (LANE_NUMBERS & distance) != 0 ? (Floats)-1 : (Floats)1;
  return fused_multiply_add(x, signs, partners);
}

INLINE Floats mix_lanes(Floats x) {
  x = butterfly(x, x.s1032547698badcfe, 1);
  x = butterfly(x, x.s23016745ab89efcd, 2);
  x = butterfly(x, x.s45670123cdef89ab, 4);
  return butterfly(x, x.s89abcdef01234567, 8);
}

// Mixes each `radix` vectors that lie `distance` columns apart.
INLINE void mix_vectors(int radix, float *x, size_t count, size_t distance) {
  for (float *start = x; start < x + count; start += radix * distance)
    for (float *at = start; at < start + distance; at += LANES) {
      Floats v[4];
      UNROLLED for (int i = 0; i < radix; i++) v[i] = load(at + i * distance);
      UNROLLED for (int bit = 1; bit < radix; bit *= 2) UNROLLED for (int i = 0; i < radix; i++) {
        if (i & bit) continue;
        Floats sum = v[i] + v[i + bit];
        v[i + bit] = v[i] - v[i + bit], v[i] = sum;
      }
      UNROLLED for (int i = 0; i < radix; i++) store(at + i * distance, v[i]);
    }
}

// The runs are powers of two, the longest first. The columns that fill no vector stay as they are.
static void transform(float *x, size_t count) {
  for (size_t run = SPAN; run >= LANES; run /= 2) {
    if (!(count & run)) continue;
    const float scale = 1 / __builtin_sqrtf(run);
    for (size_t i = 0; i < run; i += LANES) store(x + i, mix_lanes(load(x + i) * scale));
    size_t distance = LANES;
    for (; 4 * distance <= run; distance *= 4) mix_vectors(4, x, run, distance);
    if (distance < run) mix_vectors(2, x, run, distance);
    x += run;
  }
}

void rotate_span(float *x, size_t first, size_t count) {
  flip_signs(x, first, count);
  transform(x, count);
}

void unrotate_span(float *x, size_t first, size_t count) {
  transform(x, count);
  flip_signs(x, first, count);
}
