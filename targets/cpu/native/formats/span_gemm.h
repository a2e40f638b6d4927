// The int8 GEMM for CPUs with a byte dot product. Activations have one scale for a whole SPAN, so
// the inner loop only multiplies. A span's integer sum is exact, and spans are added in order, so
// neither tiling nor a matrix unit changes a result.
#include "../hadamard.h"

enum {
  SPAN_TILE_ROWS = ACCUMULATORS >= 8 * PANEL_VECTORS ? 8 : TILE_ROWS,
  STEP_BYTES = PANEL * QUAD,
  CARRIED_ZERO_POINT = UNSIGNED_WEIGHTS ? ZERO_POINT : 0,
};

// One span of one row's quantized activations. Stored as [rows][spans].
typedef struct {
  float scale;
  int32_t zero_point_term;
  _Alignas(CACHE_LINE) int8_t quants[];
} InputSpan;

INLINE size_t row_bytes(const Linear *op) {
  const size_t inputs = op->weight.inputs;
  return ceil_div(inputs, SPAN) * sizeof(InputSpan) + ceil_div(inputs, GROUP) * GROUP;
}

INLINE InputSpan *span_at(const Linear *op, size_t row, size_t first) {
  const size_t offset = row * row_bytes(op) + first + first / SPAN * sizeof(InputSpan);
  return (InputSpan *)((uint8_t *)op->scratch + offset);
}

static void quantize_inputs(const Linear *op, size_t row, size_t first, size_t count,
                            const float *x) {
  InputSpan *span = span_at(op, row, first);
  Ints largest = 0, totals = 0;
  for (size_t i = 0; i < count; i += LANES) largest = absmax_update(largest, load(x + i));
  span->scale = absmax_reduce(largest) * (1.0f / INT8_MAX);
  const float inverse = inverse_scale(span->scale);
  for (size_t i = 0; i < count; i += LANES)
    totals += round_to_bytes(span->quants + i, load(x + i) * inverse);
  span->zero_point_term = -CARRIED_ZERO_POINT * __builtin_reduce_add(totals);
}

// One span of some rows, and of one panel.
typedef struct {
  const int8_t *quants;  // of the first row
  size_t row_bytes, steps;
  const Ints *weights;
} Operands;

INLINE void dot_tile(int rows, Operands in, Prefetcher *shared, Ints sums[][PANEL_VECTORS]) {
  const int vectors = tile_vectors(rows, PANEL_VECTORS);
  Prefetcher ahead = *shared;
  ROLLED for (int first = 0; first < PANEL_VECTORS; first += vectors) {
    Ints tile[SPAN_TILE_ROWS][PANEL_VECTORS];
    FOR_TILE(r, rows, v, vectors) tile[r][v] = 0;
    _Pragma("clang loop unroll_count(2)") for (size_t step = 0; step < in.steps; step++) {
      prefetch(&ahead, vectors);
      FOR_TILE(r, rows, v, vectors) {
        Ints weights = in.weights[step * PANEL_VECTORS + first + v];
        if (!UNSIGNED_WEIGHTS) weights ^= (int32_t)0x80808080;
        int32_t x = LOAD(int32_t, in.quants + r * in.row_bytes + step * QUAD);
        tile[r][v] = dot_bytes(tile[r][v], weights, x);
      }
    }
    FOR_TILE(r, rows, v, vectors) sums[r][first + v] = tile[r][v];
  }
  *shared = ahead;
}

#ifdef MATRIX_ROWS
enum { ROWS_AT_ONCE = MATRIX_ROWS };
#else
enum { ROWS_AT_ONCE = SPAN_TILE_ROWS };
#endif

static void sum_products(size_t rows, Operands in, Prefetcher *ahead, Ints sums[][PANEL_VECTORS]) {
#ifdef MATRIX_ROWS
  if (rows >= FEWEST_MATRIX_ROWS)
    return multiply_matrices(rows, in.quants, in.row_bytes, in.weights, in.steps, ahead, sums);
#endif
  WITH_ROWS_UP_TO(SPAN_TILE_ROWS, rows, dot_tile, in, ahead, sums);
}

static void multiply(const Linear *op, const WeightGroup *groups, Block *block) {
  const size_t inputs = ceil_div(op->weight.inputs, GROUP) * GROUP;
  const size_t tiles = ceil_div(block->rows, ROWS_AT_ONCE);
  for (size_t first = 0; first < inputs; first += SPAN) {
    Operands in = {NULL, row_bytes(op), min_size(inputs - first, SPAN) / QUAD,
                   (const Ints *)(groups + first / GROUP)};
    Prefetcher ahead = {
        (uintptr_t)in.weights + (tiles == 1 ? PREFETCH_BYTES : in.steps * STEP_BYTES),
        ceil_div(CACHE_LINE, tiles)};
    for (size_t top = 0; top < block->rows; top += ROWS_AT_ONCE) {
      const size_t rows = min_size(block->rows - top, ROWS_AT_ONCE);
      if (first + SPAN >= inputs) prefetch_outputs(block, top, rows);
      Ints sums[ROWS_AT_ONCE][PANEL_VECTORS];
      in.quants = span_at(op, block->first_row + top, first)->quants;
      sum_products(rows, in, &ahead, sums);
      for (size_t r = 0; r < rows; r++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
          const InputSpan *span = span_at(op, block->first_row + top + r, first);
          Floats *total = &block->products[top + r][v];
          Floats product = CONVERT(Floats, sums[r][v] + span->zero_point_term) * span->scale;
          *total = first ? *total + product : product;
        }
    }
  }
}
