// What a weight format supplies. A matrix is a sequence of panels of PANEL output columns, and a
// format decides what is inside one. Its twin in build/packing.py writes them.
#pragma once

#include "../kernels.h"
#include "../tile.h"

enum {
  PANEL = 32,
  PANEL_VECTORS = PANEL / LANES,
  BLOCK_ROWS = 96,  // rows that meet a panel while it is in cache
  PREFETCH_BYTES = 2048,
};

struct WeightFormat {
  size_t (*panel_bytes)(size_t inputs);
  // Optional: converts a row of a Linear's x into its scratch, before any multiply.
  Task *prepare_row;
  // The products of up to BLOCK_ROWS rows with one panel.
  void (*multiply)(const Linear *op, const uint8_t *panel, size_t first_row, size_t rows,
                   Floats products[][PANEL_VECTORS]);
  // One column of a panel, which is one row of the original matrix.
  void (*read_column)(const uint8_t *panel, size_t inputs, size_t column, float *out);
};
