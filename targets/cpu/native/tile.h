// Register tiles for every GEMM: linear layers, Q @ K.T and P @ V.
// An output element is one chain of multiply-adds in index order, whatever the tile's shape.
// That makes results batch invariant.
#pragma once

#include "simd.h"

enum { TILE_ROWS = ACCUMULATORS < 6 ? ACCUMULATORS : 6, TILE_VECTORS = 4 };

// The widest tile of this many rows that fits the registers, up to `limit` vectors.
INLINE int tile_vectors(int rows, int limit) {
  int vectors = 4 * rows <= ACCUMULATORS ? 4 : 2 * rows <= ACCUMULATORS ? 2 : 1;
  return vectors < limit ? vectors : limit;
}

// Calls function(rows, ...) with `rows` as a constant, so that its loops unroll into registers.
#define WITH_CONSTANT_ROWS(rows, ...) WITH_ROWS_UP_TO(TILE_ROWS, rows, __VA_ARGS__)
#define WITH_ROWS_UP_TO(most, rows, ...) \
  switch (rows) {                        \
    ROWS_CASE(most, 1, __VA_ARGS__)      \
    ROWS_CASE(most, 2, __VA_ARGS__)      \
    ROWS_CASE(most, 3, __VA_ARGS__)      \
    ROWS_CASE(most, 4, __VA_ARGS__)      \
    ROWS_CASE(most, 5, __VA_ARGS__)      \
    ROWS_CASE(most, 6, __VA_ARGS__)      \
    ROWS_CASE(most, 7, __VA_ARGS__)      \
    ROWS_CASE(most, 8, __VA_ARGS__)      \
  }
#define ROWS_CASE(most, rows, function, ...)       \
  case rows:                                       \
    if (rows <= most) function(rows, __VA_ARGS__); \
    break;

#define FOR_TILE(r, rows, v, vectors) \
  UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
