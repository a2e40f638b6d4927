// The vector types. They are apart from simd.h so that generated code need not include an
// instruction set's intrinsics, which are slow to compile.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "builtins.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")

enum { LANES = 16 };

typedef float Floats __attribute__((ext_vector_type(LANES)));
typedef int32_t Ints __attribute__((ext_vector_type(LANES)));
typedef uint32_t Bits __attribute__((ext_vector_type(LANES)));
typedef int16_t Words __attribute__((ext_vector_type(2 * LANES)));
typedef uint16_t Halves __attribute__((ext_vector_type(LANES)));

#define BITS_AS(type, value) __builtin_bit_cast(type, value)
#define CONVERT(type, value) __builtin_convertvector(value, type)
#define LOAD(type, address)                  \
  ({                                         \
    type loaded;                             \
    memcpy(&loaded, address, sizeof loaded); \
    loaded;                                  \
  })

INLINE Floats load(const float *from) { return LOAD(Floats, from); }
INLINE void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }
