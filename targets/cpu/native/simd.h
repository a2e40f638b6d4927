// Every kernel is written once, over vectors of 16 lanes that the compiler maps to one, two or
// four registers. The header that AOT_ISA names supplies what differs between instruction sets:
//
//   ACCUMULATORS         how many vectors a tile may keep in registers
//   fused_multiply_add   a * b + c
//   round_to_int         to nearest even
//   dot_words(sum, w, x) adds to each lane the products of its two 16-bit words with those of x
//
// and, where one instruction multiplies bytes, both of:
//
//   dot_bytes(sum, w, x) the same for four bytes; those of x are signed
//   UNSIGNED_WEIGHTS     whether those of w are unsigned
//
// and otherwise:
//
//   dot_byte_pairs(sum, w, x)  adds to each 16-bit half of a lane the products of its two unsigned
//                              bytes with those of x. A pair must fit in 16 bits; the sum may wrap.
//
// With a unit that multiplies whole matrices of bytes, it adds:
//
//   MATRIX_ROWS, FEWEST_MATRIX_ROWS           the rows of its tile, and the fewest that it pays for
//   multiply_matrices(rows, in, ahead, sums)  dot_bytes' sums, which may read rows in sixteens
//   claim_matrix_unit(), release_matrix_unit()
#pragma once

#include "operands.h"
// The instruction set's header needs those types.
#include AOT_ISA

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

static const Ints LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// For the end of a row: lanes past `count` read as zero, and are not written.
#if __has_builtin(__builtin_masked_load)
typedef bool Mask __attribute__((ext_vector_type(LANES)));
#define lanes_below(count) CONVERT(Mask, LANE_NUMBERS < (int32_t)(count))

INLINE Floats load_part(const float *from, size_t count) {
  return __builtin_masked_load(lanes_below(count), from, (Floats)0);
}

INLINE void store_part(float *to, Floats x, size_t count) {
  __builtin_masked_store(lanes_below(count), x, to);
}
#else  // before clang 22
INLINE Floats load_part(const float *from, size_t count) {
  float part[LANES] = {};
  return load(memcpy(part, from, count * sizeof *from));
}

INLINE void store_part(float *to, Floats x, size_t count) { memcpy(to, &x, count * sizeof *to); }
#endif

INLINE Floats load_up_to(const float *from, size_t count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  return load_part(from, count);
}

INLINE void store_up_to(float *to, Floats x, size_t count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, x);
  store_part(to, x, count);
}

INLINE Floats from_bf16(Halves x) { return BITS_AS(Floats, CONVERT(Ints, x) << 16); }

INLINE Floats max_of(Floats a, Floats b) { return a > b ? a : b; }

// Compared as integers, the magnitudes of floats keep their order, and a NaN is the largest.
INLINE Ints absmax_update(Ints largest, Floats x) {
  return __builtin_elementwise_max(largest, BITS_AS(Ints, x) & INT32_MAX);
}

INLINE float absmax_reduce(Ints magnitudes) {
  return BITS_AS(float, __builtin_reduce_max(magnitudes));
}

INLINE float sum_lanes(Floats x) {
  __auto_type eight = x.lo + x.hi;
  __auto_type four = eight.lo + eight.hi;
  return (four.x + four.z) + (four.y + four.w);
}

INLINE float max_lane(Floats x) {
  __auto_type eight = x.lo > x.hi ? x.lo : x.hi;
  __auto_type four = eight.lo > eight.hi ? eight.lo : eight.hi;
  __auto_type two = four.lo > four.hi ? four.lo : four.hi;
  return two.x > two.y ? two.x : two.y;
}
