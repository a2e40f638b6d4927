// What a weight format supplies. A matrix is a sequence of panels of PANEL output columns, and a
// format decides what is inside one. Its twin in build/packing.py writes them.
#pragma once

#include "../kernels.h"
#include "../tile.h"

enum {
  PANEL = 32,
  PANEL_VECTORS = PANEL / LANES,
  GROUP = 64,       // inputs that share a scale
  BLOCK_ROWS = 96,  // rows that meet a panel while it is in cache
  PREFETCH_BYTES = 4096,
};

// Some rows and columns of a matrix. The columns begin at a group's first.
typedef struct {
  size_t all_rows, all_columns;
  size_t first_row, rows, first_column, columns;
} Region;

// Some rows' products with one panel: a task's share of a Linear.
typedef struct {
  const uint8_t *panel;
  size_t first_row, rows;  // the first is a tile's first
  View out, residual;      // from the block's first row and column; the residual is optional
  Floats products[BLOCK_ROWS][PANEL_VECTORS];
} Block;

// Before a tile's products, so that finishing them does not wait for memory.
INLINE void fetch_results(const Block *block, size_t first, size_t rows) {
  for (size_t r = first; r < first + rows; r++) UNROLLED for (size_t i = 0; i < PANEL; i += LANES) {
      __builtin_prefetch(row_of(block->out, r) + i);
      if (block->residual.data) __builtin_prefetch(row_of(block->residual, r) + i);
    }
}

struct WeightFormat {
  size_t (*panel_bytes)(size_t inputs);
  // For a format that multiplies integers: rounds part of a Linear's input, held in `x`.
  void (*round_inputs)(void *rounded, const Region *region, View x);
  void (*multiply)(const Linear *op, Block *block);
  // One column of a panel, which is one row of the original matrix.
  void (*read_column)(const uint8_t *panel, size_t inputs, size_t column, float *out);
};
