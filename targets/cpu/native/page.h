// A page holds one head's keys and values for BLOCK tokens, laid out so that both of attention's
// products are plain tiles with no sums across lanes:
//
//   float key_scales[BLOCK], value_scales[BLOCK]   for integers only
//   Stored keys[padded head_dim / PACK][BLOCK][PACK]
//   Stored values[BLOCK / PACK][padded head_dim][PACK]
//
// Integers with a scale for each token multiply twice as fast as floats. With their columns
// balanced (build/balance.py), they are about as exact as float16.
#pragma once

#include "attention.h"
#include "simd.h"

_Static_assert((int)BLOCK == LANES, "a vector holds one column of a page's keys");

#if AOT_CACHE_BITS == 32

typedef float Stored;
typedef float Level;   // of a query, or of the weights of the values
typedef float Factor;  // PACK levels
typedef Floats Sums;
enum { PACK = 1, IS_SCALED = false };

INLINE Sums load_stored(const Stored *from) { return load(from); }
INLINE Sums add_products(Sums sum, Sums stored, Factor x) {
  return fused_multiply_add(x, stored, sum);
}
INLINE Sums rounded(Floats x) { return x; }

#else

#if AOT_CACHE_BITS == 16
typedef int16_t Stored;
#else
typedef int8_t Stored;
#endif
typedef int16_t Level;
typedef int32_t Factor;
typedef Ints Sums;
enum { PACK = 2, IS_SCALED = true };

INLINE Sums load_stored(const Stored *from) {
  typedef Stored Pairs __attribute__((ext_vector_type(2 * LANES)));
  return BITS_AS(Ints, CONVERT(Words, LOAD(Pairs, from)));
}
#define add_products dot_words
#define rounded round_to_int

#endif

typedef Level Levels __attribute__((ext_vector_type(LANES)));

// No sum overflows. Queries, 16-bit keys and a span's weights are scaled to a Euclidean length of
// LENGTH, and the rest to a largest magnitude of TOP_LEVEL.
enum { LENGTH = 32700, TOP_LEVEL = AOT_CACHE_BITS == 8 ? 127 : 5700 };
static const float TINY_SQUARE = 1e-36f;  // keeps the length of zeros above zero

INLINE size_t padded_dim(const Attention *op) { return ceil_div(op->head_dim, LANES) * LANES; }

INLINE float *key_scales(uint8_t *page) { return (float *)page; }
INLINE float *value_scales(uint8_t *page) { return (float *)page + BLOCK; }
INLINE Stored *keys_of(uint8_t *page) { return (Stored *)((float *)page + IS_SCALED * 2 * BLOCK); }
INLINE Stored *values_of(uint8_t *page, size_t dim) { return keys_of(page) + BLOCK * dim; }

INLINE size_t page_bytes(const Attention *op) {
  return 2 * BLOCK * (IS_SCALED * sizeof(float) + padded_dim(op) * sizeof(Stored));
}

INLINE uint8_t *page_of(const Pages *pages, size_t index, size_t kv_head) {
  size_t block = pages->blocks ? (size_t)pages->blocks[index] : index;
  return pages->base + block * pages->block_stride + kv_head * pages->head_stride;
}

// A head of q or k, turned and balanced in `buffer` if the op asks for that.
INLINE const float *prepared_head(const Attention *op, View x, size_t row, size_t head,
                                  size_t balance_row, float *buffer) {
  const size_t dim = op->head_dim;
  const float *from = row_of(x, row) + head * dim;
  if (op->rotary_table.data) {
    rotate_head(buffer, from, row_of(op->rotary_table, row), dim, op->rotary_pairs);
    from = buffer;
  }
  if (!op->balance) return from;
  const float *factors = op->balance + balance_row * dim;
  for (size_t i = 0; i < dim; i += LANES)
    store_up_to(buffer + i, load_up_to(from + i, dim - i) * load_up_to(factors + i, dim - i),
                dim - i);
  return buffer;
}

INLINE float length_of(const float *x, size_t count) {
  Floats squares = 0;
  for (size_t i = 0; i < count; i += LANES) {
    Floats value = load_up_to(x + i, count - i);
    squares = fused_multiply_add(value, value, squares);
  }
  return __builtin_sqrtf(sum_lanes(squares) + TINY_SQUARE);
}

void store_token(const Attention *op, const Sequence *sequence, size_t row);
