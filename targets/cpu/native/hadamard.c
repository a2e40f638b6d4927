// Flips fixed signs, and then applies a fast Walsh-Hadamard transform to runs of columns.
#include "hadamard.h"

#include "simd.h"

static const uint32_t GOLDEN_RATIO = 0x9e3779b1;
enum { WIDEST_RADIX = ACCUMULATORS > 8 ? 8 : 4 };

// Column i's sign is the top bit of i * i * GOLDEN_RATIO, which is found by finite differences.
static void scale_and_flip(float *out, const float *x, const float *factors, size_t first,
                           size_t count) {
  const Bits columns = CONVERT(Bits, LANE_NUMBERS) + (uint32_t)first;
  Bits hash = columns * columns * GOLDEN_RATIO, step = (2 * columns + LANES) * LANES * GOLDEN_RATIO;
  for (size_t i = 0; i < count; i += LANES) {
    Floats value = load_up_to(x + i, count - i);
    if (factors) value *= load_up_to(factors + first + i, count - i);
    store_up_to(out + i, BITS_AS(Floats, BITS_AS(Bits, value) ^ (hash & 0x80000000)), count - i);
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

// Mixes each `radix` vectors that lie `distance` columns apart. A run's first pass also scales each
// vector, and mixes its lanes.
INLINE void mix_vectors(int radix, bool is_first, float *x, size_t run, size_t distance) {
  const float scale = 1 / __builtin_sqrtf(run);
  for (float *start = x; start < x + run; start += radix * distance)
    for (float *at = start; at < start + distance; at += LANES) {
      Floats v[8];
      UNROLLED for (int i = 0; i < radix; i++) {
        v[i] = is_first ? mix_lanes(load(at + i * distance) * scale) : load(at + i * distance);
      }
      UNROLLED for (int bit = 1; bit < radix; bit *= 2) UNROLLED for (int i = 0; i < radix; i++) {
        if (i & bit) continue;
        Floats sum = v[i] + v[i + bit];
        v[i + bit] = v[i] - v[i + bit], v[i] = sum;
      }
      UNROLLED for (int i = 0; i < radix; i++) store(at + i * distance, v[i]);
    }
}

// The widest pass that is left of a run. Gives the next one's distance.
INLINE size_t mix_once(bool is_first, float *x, size_t run, size_t distance) {
  const size_t radix = min_size(run / distance, WIDEST_RADIX);
  if (radix == 8) mix_vectors(8, is_first, x, run, distance);
  if (radix == 4) mix_vectors(4, is_first, x, run, distance);
  if (radix == 2) mix_vectors(2, is_first, x, run, distance);
  if (radix == 1) mix_vectors(1, is_first, x, run, distance);
  return radix * distance;
}

// The runs are powers of two, the longest first. The columns that fill no vector stay as they are.
static void transform(float *x, size_t count) {
  while (count >= LANES) {
    const size_t run = 1u << (31 - __builtin_clz(count));
    for (size_t distance = mix_once(true, x, run, LANES); distance < run;)
      distance = mix_once(false, x, run, distance);
    x += run, count -= run;
  }
}

void rotate_span(float *out, const float *x, const float *factors, size_t first, size_t count) {
  scale_and_flip(out, x, factors, first, count);
  transform(out, count);
}

void unrotate_span(float *x, const float *factors, size_t first, size_t count) {
  transform(x, count);
  scale_and_flip(x, x, factors, first, count);
}
