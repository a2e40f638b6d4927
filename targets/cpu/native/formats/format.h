// The interface of a weight format. A matrix is packed as panels of PANEL output columns, and the
// format lays out each panel. build/packing.py writes them.
#pragma once

#include "../kernels.h"
#include "../tile.h"

enum {
  PANEL = 32,
  PANEL_VECTORS = PANEL / LANES,
  GROUP = 64,       // a row is padded to whole groups of inputs
  BLOCK_ROWS = 96,  // rows that reuse a panel while it is in cache
  PREFETCH_BYTES = 4096,
};

// A block of the GEMM's output: some rows times one panel.
typedef struct {
  const uint8_t *panel;
  size_t first_row, rows;  // first_row is a multiple of the format's tile_rows
  View out, residual;      // from the block's first row and column; the residual is optional
  Floats products[BLOCK_ROWS][PANEL_VECTORS];
} Block;

// Called before a tile's GEMM, so that the epilogue does not wait for memory.
INLINE void prefetch_outputs(const Block *block, size_t first, size_t rows) {
  for (size_t r = first; r < first + rows; r++) UNROLLED for (size_t i = 0; i < PANEL; i += LANES) {
      __builtin_prefetch(row_of(block->out, r) + i);
      if (block->residual.data) __builtin_prefetch(row_of(block->residual, r) + i);
    }
}

struct WeightFormat {
  size_t tile_rows;  // a divisor of BLOCK_ROWS
  size_t (*panel_bytes)(size_t inputs);
  // Integer formats only: quantizes one span of a row into the op's scratch. Zeros fill its last
  // group, and `count` includes them.
  void (*quantize_inputs)(const Linear *op, size_t row, size_t first, size_t count, const float *x);
  void (*gemm)(const Linear *op, Block *block);
  // One column of a panel, which is one row of the original matrix.
  void (*dequantize_row)(const uint8_t *panel, size_t inputs, size_t column, float *out);
};
