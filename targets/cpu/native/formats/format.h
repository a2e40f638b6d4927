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

struct WeightFormat {
  size_t (*panel_bytes)(size_t inputs);
  // For a format that multiplies integers: rounds part of a Linear's input, held in `x`.
  void (*round_inputs)(void *rounded, const Region *region, View x);
  // The products of up to BLOCK_ROWS rows with one panel. The first is a tile's first.
  void (*multiply)(const Linear *op, const uint8_t *panel, size_t first_row, size_t rows,
                   Floats products[][PANEL_VECTORS]);
  // One column of a panel, which is one row of the original matrix.
  void (*read_column)(const uint8_t *panel, size_t inputs, size_t column, float *out);
};
