// Every kernel is written once, over vectors of 16 lanes that the compiler maps to one, two or
// four registers. The header that AOT_ISA names supplies what differs between instruction sets:
//
//   ACCUMULATORS          how many vectors a tile may keep in registers
//   DOT_DEPTH             4 if dot() multiplies bytes, 2 if it multiplies 16-bit words
//   fused_multiply_add    a * b + c
//   from_f16, to_f16      conversions that round to nearest even
//   round_to_int          to nearest even
//   dot(sum, w, x)        adds to each lane the products of its DOT_DEPTH weights with those of x
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")

enum { LANES = 16 };

typedef float Floats __attribute__((ext_vector_type(LANES)));
typedef int32_t Ints __attribute__((ext_vector_type(LANES)));
typedef uint16_t Halves __attribute__((ext_vector_type(LANES)));

#define BITS_AS(type, value) __builtin_bit_cast(type, value)
#define CONVERT(type, value) __builtin_convertvector(value, type)
#define LOAD(type, address)                  \
  ({                                         \
    type loaded;                             \
    memcpy(&loaded, address, sizeof loaded); \
    loaded;                                  \
  })

#include AOT_ISA

INLINE size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

INLINE Floats load(const float *from) { return LOAD(Floats, from); }
INLINE void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }

// For the end of a row: lanes past `count` read as zero, and are not written.
INLINE Floats load_up_to(const float *from, size_t count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  float lanes[LANES] = {0};
  memcpy(lanes, from, count * sizeof *from);
  return load(lanes);
}

INLINE void store_up_to(float *to, Floats x, size_t count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, x);
  float lanes[LANES];
  store(lanes, x);
  memcpy(to, lanes, count * sizeof *to);
}

INLINE Floats from_bf16(Halves x) { return BITS_AS(Floats, CONVERT(Ints, x) << 16); }

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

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
