// The int8 GEMM for CPUs with a byte dot product. Activations have one scale for a whole SPAN, so
// the inner loop only multiplies. A span's integer sum is exact, and spans are added in order, so
// neither tiling nor a matrix unit changes a result.

enum {
  SPAN_TILE_ROWS = FEW_REGISTERS ? TILE_ROWS : 8,
  SPARSENESS = 2 * PANEL_VECTORS,  // one prefetch for each two steps, and not one for each load
  CARRIED_ZERO_POINT = UNSIGNED_WEIGHTS ? ZERO_POINT : 0,
};

// The scratch is [spans][rows].
INLINE InputSpan *span_at(const Linear *op, size_t row, size_t first) {
  return (InputSpan *)op->scratch + first / SPAN * op->rows + row;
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

// One span of some rows, times one panel.
typedef struct {
  Operands in;
  Prefetcher ahead;
  bool is_first;
  const Floats *scales;  // of the weights
  Floats (*products)[PANEL_VECTORS];
} Tile;

INLINE void add_sum(const Tile *tile, size_t row, int v, Ints sum) {
  const InputSpan *span = tile->in.rows + row;
  const Floats product =
      CONVERT(Floats, sum + span->zero_point_term) * span->scale * tile->scales[v];
  tile->products[row][v] = tile->is_first ? product : tile->products[row][v] + product;
}

INLINE void dot_tile(int rows, bool is_one_of_many, Tile *tile) {
  const int vectors = gemm_vectors(rows);
  const Operands in = tile->in;
  Prefetcher ahead = tile->ahead;
  ROLLED for (int first = 0; first < PANEL_VECTORS; first += vectors) {
    Ints sums[SPAN_TILE_ROWS][PANEL_VECTORS];
    FOR_TILE(r, rows, v, vectors) sums[r][v] = 0;
    ROLLED for (size_t steps = 0; steps < in.steps; steps += 2)
        UNROLLED for (int i = 0; i < 2; i++) {
      prefetch(&ahead, is_one_of_many ? !i : vectors);
      FOR_TILE(r, rows, v, vectors) {
        Ints weights = in.weights[steps + i][first + v];
        if (!UNSIGNED_WEIGHTS) weights ^= (int32_t)0x80808080;
        int32_t x = LOAD(int32_t, in.rows[r].quants + (steps + i) * QUAD);
        sums[r][v] = dot_bytes(sums[r][v], weights, x);
      }
    }
    FOR_TILE(r, rows, v, vectors) add_sum(tile, r, first + v, sums[r][v]);
  }
  tile->ahead = ahead;
}

#ifdef MATRIX_ROWS
enum { ROWS_AT_ONCE = MATRIX_ROWS };
#else
enum { ROWS_AT_ONCE = SPAN_TILE_ROWS };
#endif

static void multiply_tile(size_t rows, Tile *tile) {
#ifdef MATRIX_ROWS
  if (rows >= FEWEST_MATRIX_ROWS) {
    Ints sums[MATRIX_ROWS][PANEL_VECTORS];
    multiply_matrices(rows, tile->in, &tile->ahead, sums);
    for (size_t r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) add_sum(tile, r, v, sums[r][v]);
    return;
  }
#endif
  // Many tiles share the prefetching, so each can spend fewer of its loads on it.
  if (!FEW_REGISTERS && rows == SPAN_TILE_ROWS && tile->ahead.stride <= CACHE_LINE / SPARSENESS) {
    tile->ahead.stride *= SPARSENESS;
    dot_tile(SPAN_TILE_ROWS, true, tile);
    tile->ahead.stride /= SPARSENESS;
    return;
  }
  WITH_ROWS_UP_TO(SPAN_TILE_ROWS, rows, dot_tile, false, tile);
}

static void multiply_spans(const Linear *op, Block *block) {
  const Panel *panel = (const Panel *)block->panel;
  const size_t inputs = ceil_div(op->weight.inputs, GROUP) * GROUP;
  const size_t tiles = ceil_div(block->rows, ROWS_AT_ONCE);
  for (size_t first = 0; first < inputs; first += SPAN) {
    const size_t count = min_size(inputs - first, SPAN);
    const WeightGroup *weights = panel->groups + first / GROUP;
    Tile tile = {{NULL, weights->quads, count / QUAD}, .is_first = !first, .scales = panel->scales};
    tile.ahead.address = (uintptr_t)weights + (tiles == 1 ? PREFETCH_BYTES : count * PANEL);
    tile.ahead.stride = ceil_div(CACHE_LINE, tiles);
    for (size_t top = 0; top < block->rows; top += ROWS_AT_ONCE) {
      const size_t rows = min_size(block->rows - top, ROWS_AT_ONCE);
      if (first + count == inputs) prefetch_outputs(block, top, rows);
      tile.in.rows = span_at(op, block->first_row + top, first);
      tile.products = block->products + top;
      multiply_tile(rows, &tile);
    }
  }
}

static void gemm(const Linear *op, Block *block) {
#ifdef MATRIX_ROWS
  const bool uses_unit = block->rows >= FEWEST_MATRIX_ROWS;
  if (uses_unit) claim_matrix_unit();
  multiply_spans(op, block);
  if (uses_unit) release_matrix_unit();
#else
  multiply_spans(op, block);
#endif
}
