// Linear layers and embeddings over packed panels, in any weight format.
#include "formats/format.h"
#include "functions.h"

static const uint8_t *panel_of(const Matrix *weight, size_t index) {
  return weight->panels + index * weight->format->panel_bytes(weight->inputs);
}

static size_t panel_count(const Linear *op) { return ceil_div(op->weight.outputs, PANEL); }

static void finish_row(const Linear *op, size_t panel, size_t row, Floats products[PANEL_VECTORS]) {
  size_t vectors = op->gated ? 1 : PANEL_VECTORS;
  size_t width = op->gated ? op->weight.outputs / 2 : op->weight.outputs;
  if (op->bias)
    for (size_t v = 0; v < PANEL_VECTORS; v++)
      products[v] += load(op->bias + panel * PANEL + v * LANES);
  for (size_t v = 0, column = panel * vectors * LANES; v < vectors && column < width;
       v++, column += LANES) {
    Floats y = activate(op->activation, products[v]);
    if (op->gated) y *= products[1];
    if (op->residual.data) y += load_up_to(row_of(op->residual, row) + column, width - column);
    store_up_to(row_of(op->out, row) + column, y, width - column);
  }
}

// Consecutive tasks take consecutive panels, so that a thread reads one forward stream.
static void multiply_block(const void *job, size_t index) {
  const Linear *op = job;
  size_t panel = index % panel_count(op), block = index / panel_count(op);
  size_t tiles = ceil_div(op->rows, TILE_ROWS), blocks = ceil_div(op->rows, BLOCK_ROWS);
  size_t first = tiles * block / blocks * TILE_ROWS;
  size_t rows = min_size(tiles * (block + 1) / blocks * TILE_ROWS, op->rows) - first;
  Floats products[BLOCK_ROWS][PANEL_VECTORS];
  op->weight.format->multiply(op, panel_of(&op->weight, panel), first, rows, products);
  for (size_t r = 0; r < rows; r++) finish_row(op, panel, first + r, products[r]);
}

void linear(Pool *pool, const Linear *op) {
  Task *prepare_row = op->weight.format->prepare_row;
  if (prepare_row) pool_run_rows(pool, prepare_row, op, op->rows, op->weight.inputs);
  pool_run(pool, multiply_block, op, ceil_div(op->rows, BLOCK_ROWS) * panel_count(op));
}

static void embed_row(const void *job, size_t row) {
  const Embedding *op = job;
  size_t id = op->ids[row];
  op->weight.format->read_column(panel_of(&op->weight, id / PANEL), op->weight.inputs, id % PANEL,
                                 row_of(op->out, row));
}

void embedding(Pool *pool, const Embedding *op) {
  pool_run_rows(pool, embed_row, op, op->rows, op->weight.inputs);
}
