// A page of the KV cache holds one head's keys and values for BLOCK tokens. The layout makes
// both Q @ K.T and P @ V plain GEMM tiles, with no horizontal sums:
//
//   float key_scales[BLOCK], value_scales[BLOCK]   only if quantized
//   KvType keys[padded head_dim / PACK][BLOCK][PACK]
//   KvType values[BLOCK / PACK][padded head_dim][PACK]
//
// Integers with a scale for each token multiply twice as fast as floats. With outlier columns
// scaled down (build/smoothing.py), they are about as exact as float16.
#pragma once

#include "attention.h"
#include "simd.h"

_Static_assert((int)BLOCK == LANES, "a vector holds one column of a page's keys");

#if AOT_CACHE_BITS == 32

typedef float KvType;
typedef float Quant;   // an element of a query, or a softmax probability
typedef float Packed;  // PACK quants
typedef Floats Sums;
enum { PACK = 1, QUANTIZED = false };

INLINE Sums load_kv(const KvType *from) { return load(from); }
INLINE Sums add_products(Sums sum, Sums stored, Packed x) {
  return fused_multiply_add(x, stored, sum);
}
INLINE Sums rounded(Floats x) { return x; }

#else

#if AOT_CACHE_BITS == 16
typedef int16_t KvType;
#else
typedef int8_t KvType;
#endif
typedef int16_t Quant;
typedef int32_t Packed;
typedef Ints Sums;
enum { PACK = 2, QUANTIZED = true };

INLINE Sums load_kv(const KvType *from) {
  typedef KvType Pairs __attribute__((ext_vector_type(2 * LANES)));
  return BITS_AS(Ints, CONVERT(Words, LOAD(Pairs, from)));
}
#define add_products dot_words
#define rounded round_to_int

#endif

typedef Quant Quants __attribute__((ext_vector_type(LANES)));

// So that no int32 sum overflows, queries, 16-bit keys and a KV tile's probabilities are scaled to
// an L2 norm of QNORM, and the rest to an absmax of QMAX.
enum { QNORM = 32700, QMAX = AOT_CACHE_BITS == 8 ? 127 : 5700 };
static const float NORM_EPSILON = 1e-36f;  // keeps the norm of a zero vector positive

INLINE size_t padded_dim(const Attention *op) { return ceil_div(op->head_dim, LANES) * LANES; }

INLINE float *key_scales(uint8_t *page) { return (float *)page; }
INLINE float *value_scales(uint8_t *page) { return (float *)page + BLOCK; }
INLINE KvType *keys_of(uint8_t *page) { return (KvType *)((float *)page + QUANTIZED * 2 * BLOCK); }
INLINE KvType *values_of(uint8_t *page, size_t dim) { return keys_of(page) + BLOCK * dim; }

INLINE size_t page_bytes(const Attention *op) {
  return 2 * BLOCK * (QUANTIZED * sizeof(float) + padded_dim(op) * sizeof(KvType));
}

INLINE uint8_t *page_of(const Pages *pages, size_t index, size_t kv_head) {
  size_t block = pages->blocks ? (size_t)pages->blocks[index] : index;
  return pages->base + block * pages->block_stride + kv_head * pages->head_stride;
}

// A head of q or k. If the op has RoPE or smoothing factors, they are applied in `buffer`.
INLINE const float *prepared_head(const Attention *op, View x, size_t row, size_t head,
                                  size_t smoothing_row, float *buffer) {
  const size_t dim = op->head_dim;
  const float *from = row_of(x, row) + head * dim;
  if (op->rotary_table.data) {
    rotate_head(buffer, from, row_of(op->rotary_table, row), dim, op->rotary_pairs);
    from = buffer;
  }
  if (!op->smoothing) return from;
  const float *factors = op->smoothing + smoothing_row * dim;
  for (size_t i = 0; i < dim; i += LANES)
    store_up_to(buffer + i, load_up_to(from + i, dim - i) * load_up_to(factors + i, dim - i),
                dim - i);
  return buffer;
}

INLINE float l2_norm(const float *x, size_t count) {
  Floats squares = 0;
  for (size_t i = 0; i < count; i += LANES) {
    Floats value = load_up_to(x + i, count - i);
    squares = fused_multiply_add(value, value, squares);
  }
  return __builtin_sqrtf(sum_lanes(squares) + NORM_EPSILON);
}

void store_kv(const Attention *op, const Sequence *sequence, size_t row);
