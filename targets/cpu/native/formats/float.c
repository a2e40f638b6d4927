// f32 and bf16 weights. A panel is [inputs][PANEL], and arithmetic is float32.
#include "format.h"

INLINE void multiply_rows(int rows, Element type, const Linear *op, const uint8_t *panel,
                          size_t first_row, Floats products[][PANEL_VECTORS]) {
  const int vectors = tile_vectors(rows, PANEL_VECTORS);
  const size_t vector_bytes = LANES * element_bytes(type);
  for (int first = 0; first < PANEL_VECTORS; first += vectors) {
    const uint8_t *columns = panel + first * vector_bytes;
    Operand weights = {
        type, {columns, columns + vector_bytes}, PANEL_VECTORS * vector_bytes, PREFETCH_BYTES};
    Floats sums[TILE_ROWS][TILE_VECTORS];
    FOR_TILE(r, rows, v, vectors) sums[r][v] = 0;
    multiply_tile(rows, vectors, sums, row_of(op->x, first_row), op->x.stride, weights,
                  op->weight.inputs);
    FOR_TILE(r, rows, v, vectors) products[r][first + v] = sums[r][v];
  }
}

#define FLOAT_FORMAT(type)                                                                         \
  static size_t panel_bytes_##type(size_t inputs) { return inputs * PANEL * element_bytes(type); } \
  static void multiply_##type(const Linear *op, const uint8_t *panel, size_t first_row,            \
                              size_t rows, Floats products[][PANEL_VECTORS]) {                     \
    for (size_t r = 0; r < rows; r += TILE_ROWS)                                                   \
      WITH_CONSTANT_ROWS(min_size(rows - r, TILE_ROWS), multiply_rows, type, op, panel,            \
                         first_row + r, products + r);                                             \
  }                                                                                                \
  static void read_column_##type(const uint8_t *panel, size_t inputs, size_t column, float *out) { \
    for (size_t i = 0; i < inputs; i++) {                                                          \
      size_t vector = i * PANEL_VECTORS + column / LANES;                                          \
      out[i] = load_elements(type, panel + vector * LANES * element_bytes(type))[column % LANES];  \
    }                                                                                              \
  }                                                                                                \
  const WeightFormat FORMAT_##type = {panel_bytes_##type, NULL, multiply_##type,                   \
                                      read_column_##type};

FLOAT_FORMAT(F32)
FLOAT_FORMAT(BF16)
