// Linear layers (GEMM with a fused epilogue) and embeddings, over packed panels in any format.
#include "formats/format.h"
#include "functions.h"
#include "hadamard.h"

static const uint8_t *panel_of(const Matrix *weight, size_t index) {
  return weight->panels + index * weight->format->panel_bytes(weight->inputs);
}

INLINE size_t width_of(const Linear *op) { return op->weight.outputs / (op->gated ? 2 : 1); }
INLINE size_t panel_width(const Linear *op) { return op->gated ? LANES : PANEL; }

INLINE void activate_all(Activation kind, bool gated, size_t rows,
                         Floats products[][PANEL_VECTORS]) {
  for (size_t r = 0; r < rows; r++) {
    Floats first = activate(kind, products[r][0]);
    products[r][0] = gated ? first * products[r][1] : first;
    if (!gated) products[r][1] = activate(kind, products[r][1]);
  }
}

// The gate has no lower limit. These comparisons let a NaN through.
static void limit_and_offset(const Linear *op, size_t rows, Floats products[][PANEL_VECTORS]) {
  const float limit = op->limit ? op->limit : __builtin_inff();
  for (size_t r = 0; r < rows; r++) {
    Floats gate = products[r][0], up = products[r][1];
    products[r][0] = gate > limit ? limit : gate;
    products[r][1] = (up > limit ? limit : up < -limit ? -limit : up) + op->offset;
  }
}

INLINE void store_outputs(const Block *block, size_t columns) {
  const View out = block->out, residual = block->residual;
  const size_t rows = block->rows;
  for (size_t r = 0; r < rows; r++) UNROLLED for (size_t i = 0; i < PANEL; i += LANES) {
      if (i >= columns) break;
      Floats y = block->products[r][i / LANES];
      if (residual.data) y += load_up_to(row_of(residual, r) + i, columns - i);
      store_up_to(row_of(out, r) + i, y, columns - i);
    }
}

static void epilogue(const Linear *op, size_t column, Block *block) {
  const size_t rows = block->rows;
  Floats(*products)[PANEL_VECTORS] = block->products;
  if (op->bias) {
    Floats bias[PANEL_VECTORS];
    memcpy(bias, op->bias + column / panel_width(op) * PANEL, sizeof bias);
    for (size_t r = 0; r < rows; r++)
      UNROLLED for (size_t v = 0; v < PANEL_VECTORS; v++) products[r][v] += bias[v];
  }
  if (op->limit || op->offset) limit_and_offset(op, rows, products);
  // The common activations get their own loops, with no branch inside.
  if (op->activation == SILU && op->gated)
    activate_all(SILU, true, rows, products);
  else if (op->activation == GELU && !op->gated)
    activate_all(GELU, false, rows, products);
  else if (op->activation == GELU_TANH && !op->gated)
    activate_all(GELU_TANH, false, rows, products);
  else if (op->activation != IDENTITY || op->gated)
    activate_all(op->activation, op->gated, rows, products);
  for (size_t r = 0; op->squared && r < rows; r++)
    UNROLLED for (size_t v = 0; v < PANEL_VECTORS; v++) products[r][v] *= products[r][v];

  const size_t columns = min_size(width_of(op) - column, panel_width(op));
  // With a constant width, the bounds checks compile away.
  if (columns == PANEL)
    store_outputs(block, PANEL);
  else
    store_outputs(block, columns);
}

INLINE View subview(View view, size_t row, size_t column) {
  return (View){view.data ? row_of(view, row) + column : NULL, view.stride};
}

// Consecutive tasks take consecutive panels, so that a thread reads its weights sequentially.
static void gemm_task(const void *job, size_t index) {
  const Linear *op = job;
  const size_t across = ceil_div(width_of(op), panel_width(op)), down = index / across;
  const size_t column = index % across * panel_width(op), height = op->weight.format->tile_rows;
  const size_t tiles = ceil_div(op->rows, height), blocks = ceil_div(op->rows, BLOCK_ROWS);
  Block block;
  block.panel = panel_of(&op->weight, index % across);
  block.first_row = tiles * down / blocks * height;
  block.rows = min_size(tiles * (down + 1) / blocks * height, op->rows) - block.first_row;
  block.out = subview(op->out, block.first_row, column);
  block.residual = subview(op->residual, block.first_row, column);
  op->weight.format->gemm(op, &block);
  epilogue(op, column, &block);
}

static void quantize_row(const Linear *op, size_t row) {
  for (size_t first = 0; first < op->weight.inputs; first += SPAN) {
    const size_t count = min_size(op->weight.inputs - first, SPAN);
    const size_t padded = ceil_div(count, GROUP) * GROUP;
    _Alignas(Floats) float span[SPAN];
    const float *x = row_of(op->x, row) + first;
    if (op->weight.rotated)
      rotate_span(span, x, op->weight.smoothing, first, count);
    else
      memcpy(span, x, count * sizeof(float));
    memset(span + count, 0, (padded - count) * sizeof(float));
    op->weight.format->quantize_inputs(op, row, first, padded, span);
  }
}

static void prepare_row(const void *job, size_t row) {
  const Linear *op = job;
  // The next row is likely in another core's cache, and arrives while this one is worked on.
  for (size_t i = 0; row + 1 < op->rows && i < op->weight.inputs; i += LANES)
    __builtin_prefetch(row_of(op->norm ? op->norm->x : op->x, row + 1) + i);
  if (op->norm) normalize_row(op->norm, row);
  if (op->weight.format->quantize_inputs) quantize_row(op, row);
}

static size_t task_count(const Linear *op) {
  return ceil_div(op->rows, BLOCK_ROWS) * ceil_div(width_of(op), panel_width(op));
}

void linear(Pool *pool, const Linear *op) {
  // It makes several passes over a row.
  if (op->norm || op->weight.format->quantize_inputs)
    pool_run_rows(pool, prepare_row, op, op->rows, 4 * op->weight.inputs);
  pool_run(pool, gemm_task, op, task_count(op));
}

static void head_task(const void *job, size_t index) {
  const LinearByHead *op = job;
  Linear layer = op->first;
  const size_t head = index / task_count(&layer), outputs = layer.weight.outputs;
  layer.x.data += head * op->head_dim;
  layer.out.data += head * outputs;
  layer.weight.panels = panel_of(&layer.weight, head * ceil_div(outputs, PANEL));
  gemm_task(&layer, index % task_count(&layer));
}

void linear_by_head(Pool *pool, const LinearByHead *op) {
  pool_run(pool, head_task, op, op->heads * task_count(&op->first));
}

static void embed_row(const void *job, size_t row) {
  const Embedding *op = job;
  const size_t id = op->ids[row], width = op->weight.inputs;
  float *out = row_of(op->out, row);
  op->weight.format->dequantize_row(panel_of(&op->weight, id / PANEL), width, id % PANEL, out);
  for (size_t first = 0; op->weight.rotated && first < width; first += SPAN)
    unrotate_span(out + first, op->weight.smoothing, first, min_size(width - first, SPAN));
}

void embedding(Pool *pool, const Embedding *op) {
  pool_run_rows(pool, embed_row, op, op->rows, op->weight.inputs);
}
