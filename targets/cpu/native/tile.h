// The register tile under every floating-point product: linear layers, scores and values.
// An output element is one chain of multiply-adds in index order, whatever the tile's shape.
// That is why a row's result does not depend on the rows beside it.
#pragma once

#include "simd.h"

enum { TILE_ROWS = ACCUMULATORS < 6 ? ACCUMULATORS : 6, TILE_VECTORS = 4 };

typedef enum { F32, BF16, F16 } Element;

INLINE size_t element_bytes(Element type) { return type == F32 ? 4 : 2; }

INLINE Floats load_elements(Element type, const void *from) {
  if (type == F32) return load(from);
  return type == BF16 ? from_bf16(LOAD(Halves, from)) : from_f16(LOAD(Halves, from));
}

// The widest tile of this many rows that fits the registers, up to `limit` vectors.
INLINE int tile_vectors(int rows, int limit) {
  int vectors = 4 * rows <= ACCUMULATORS ? 4 : 2 * rows <= ACCUMULATORS ? 2 : 1;
  return vectors < limit ? vectors : limit;
}

// Calls function(rows, ...) with `rows` as a constant, so that its loops unroll into registers.
#define WITH_CONSTANT_ROWS(rows, function, ...) \
  switch (rows) {                               \
    ROWS_CASE(1, function, __VA_ARGS__)         \
    ROWS_CASE(2, function, __VA_ARGS__)         \
    ROWS_CASE(3, function, __VA_ARGS__)         \
    ROWS_CASE(4, function, __VA_ARGS__)         \
    ROWS_CASE(5, function, __VA_ARGS__)         \
    ROWS_CASE(6, function, __VA_ARGS__)         \
  }
#define ROWS_CASE(rows, function, ...)                  \
  case rows:                                            \
    if (rows <= TILE_ROWS) function(rows, __VA_ARGS__); \
    break;

#define FOR_TILE(r, rows, v, vectors) \
  UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)

// The right-hand side of a product: vector v of row i is at columns[v] + i * stride.
typedef struct {
  Element type;
  const uint8_t *columns[TILE_VECTORS];
  size_t stride;
  size_t prefetch;  // how many bytes ahead to fetch, or 0
} Operand;

// sums[r][v] += a[r][i] * b[i][v], for i from 0 to depth.
INLINE void multiply_tile(int rows, int vectors, Floats sums[][TILE_VECTORS], const float *a,
                          size_t a_stride, Operand b, size_t depth) {
  for (size_t i = 0; i < depth; i++) {
    Floats right[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) {
      const uint8_t *from = b.columns[v] + i * b.stride;
      right[v] = load_elements(b.type, from);
      if (b.prefetch) __builtin_prefetch(from + b.prefetch);
    }
    FOR_TILE(r, rows, v, vectors) {
      sums[r][v] = fused_multiply_add(a[r * a_stride + i], right[v], sums[r][v]);
    }
  }
}
