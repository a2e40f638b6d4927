// f32 and bf16 weights. A panel is [inputs][PANEL], and arithmetic is float32.
#include "format.h"

typedef enum { F32, BF16 } Element;

INLINE size_t element_bytes(Element type) { return type == F32 ? 4 : 2; }

INLINE Floats load_elements(Element type, const void *from) {
  return type == F32 ? load(from) : from_bf16(LOAD(Halves, from));
}

INLINE void gemm_tile(int rows, Element type, const Linear *op, const uint8_t *panel,
                      size_t first_row, Floats products[][PANEL_VECTORS]) {
  const int vectors = tile_vectors(rows, PANEL_VECTORS);
  const size_t vector_bytes = LANES * element_bytes(type), stride = op->x.stride;
  const float *x = row_of(op->x, first_row);
  for (int first = 0; first < PANEL_VECTORS; first += vectors) {
    Floats sums[TILE_ROWS][PANEL_VECTORS], weights[PANEL_VECTORS];
    FOR_TILE(r, rows, v, vectors) sums[r][v] = 0;
    for (size_t i = 0; i < op->weight.inputs; i++) {
      UNROLLED for (int v = 0; v < vectors; v++) {
        const uint8_t *from = panel + (i * PANEL_VECTORS + first + v) * vector_bytes;
        weights[v] = load_elements(type, from);
        __builtin_prefetch(from + PREFETCH_BYTES);
      }
      FOR_TILE(r, rows, v, vectors) {
        sums[r][v] = fused_multiply_add(x[r * stride + i], weights[v], sums[r][v]);
      }
    }
    FOR_TILE(r, rows, v, vectors) products[r][first + v] = sums[r][v];
  }
}

INLINE void gemm(Element type, const Linear *op, Block *block) {
  for (size_t r = 0; r < block->rows; r += TILE_ROWS) {
    size_t rows = min_size(block->rows - r, TILE_ROWS);
    prefetch_outputs(block, r, rows);
    WITH_CONSTANT_ROWS(rows, gemm_tile, type, op, block->panel, block->first_row + r,
                       block->products + r);
  }
}

#define FLOAT_KERNELS(type)                                                                        \
  static size_t panel_bytes_##type(size_t inputs) { return inputs * PANEL * element_bytes(type); } \
  static void gemm_##type(const Linear *op, Block *block) { gemm(type, op, block); }               \
  static void dequantize_row_##type(const uint8_t *panel, size_t inputs, size_t column,            \
                                    float *out) {                                                  \
    for (size_t i = 0; i < inputs; i++) {                                                          \
      size_t vector = i * PANEL_VECTORS + column / LANES;                                          \
      out[i] = load_elements(type, panel + vector * LANES * element_bytes(type))[column % LANES];  \
    }                                                                                              \
  }

FLOAT_KERNELS(F32)
FLOAT_KERNELS(BF16)

// Not in the macro, where build/c_names.py would miss them.
const WeightFormat FORMAT_F32 = {TILE_ROWS, panel_bytes_F32, NULL, gemm_F32, dequantize_row_F32};
const WeightFormat FORMAT_BF16 = {TILE_ROWS, panel_bytes_BF16, NULL, gemm_BF16,
                                  dequantize_row_BF16};
