// A mixture of experts. Rows are sorted by expert, so each chosen expert's weights are read once.
#include "formats/format.h"

static size_t expert_of(const Experts *op, size_t row, size_t rank) {
  return nearest_index(row_of(op->ids, row)[rank], op->experts);
}

// A counting sort. Expert e gets the slots from starts[e] to starts[e + 1].
static void assign_slots(const Experts *op, size_t *starts) {
  memset(starts, 0, (op->experts + 1) * sizeof *starts);
  for (size_t row = 0; row < op->rows; row++)
    for (size_t rank = 0; rank < op->top_k; rank++)
      op->slots[row * op->top_k + rank] = starts[expert_of(op, row, rank) + 1]++;
  for (size_t e = 0; e < op->experts; e++) starts[e + 1] += starts[e];
  for (size_t row = 0; row < op->rows; row++)
    for (size_t rank = 0; rank < op->top_k; rank++)
      op->slots[row * op->top_k + rank] += starts[expert_of(op, row, rank)];
}

static void scatter_row(const void *job, size_t row) {
  const Experts *op = job;
  size_t width = op->up.weight.inputs;
  for (size_t i = row * op->top_k; i < (row + 1) * op->top_k; i++)
    memcpy(op->wide + op->slots[i] * width, row_of(op->x, row), width * sizeof(float));
}

// Sums the experts' outputs in order of rank, so that the result is batch invariant.
static void combine_row(const void *job, size_t row) {
  const Experts *op = job;
  size_t width = op->up.weight.inputs;
  const uint32_t *slots = op->slots + row * op->top_k;
  const float *shares = row_of(op->shares, row);
  for (size_t i = 0; i < width; i += LANES) {
    Floats sum = 0;
    for (size_t rank = 0; rank < op->top_k; rank++)
      sum += load_up_to(op->wide + slots[rank] * width + i, width - i) * shares[rank];
    store_up_to(row_of(op->out, row) + i, sum, width - i);
  }
}

static void run_layer(Pool *pool, Linear layer, size_t expert, size_t rows, View x, View out) {
  size_t earlier_panels = expert * ceil_div(layer.weight.outputs, PANEL);
  layer.weight.panels += earlier_panels * layer.weight.format->panel_bytes(layer.weight.inputs);
  if (layer.bias) layer.bias += earlier_panels * PANEL;
  layer.rows = rows, layer.x = x, layer.out = out;
  linear(pool, &layer);
}

// The layers' scratch holds op->rows rows. An expert has more only if bad ids name it twice.
static void run_expert(Pool *pool, const Experts *op, size_t expert, size_t start, size_t end) {
  for (size_t slot = start; slot < end; slot += op->rows) {
    size_t rows = min_size(end - slot, op->rows);
    View wide = {op->wide + slot * op->up.weight.inputs, op->up.weight.inputs};
    View inner = {op->inner + slot * op->down.weight.inputs, op->down.weight.inputs};
    run_layer(pool, op->up, expert, rows, wide, inner);
    run_layer(pool, op->down, expert, rows, inner, wide);
  }
}

void routed_experts(Pool *pool, const Experts *op) {
  size_t starts[op->experts + 1];
  assign_slots(op, starts);
  size_t row_elements = op->top_k * op->up.weight.inputs;
  pool_run_rows(pool, scatter_row, op, op->rows, row_elements);
  for (size_t e = 0; e < op->experts; e++) run_expert(pool, op, e, starts[e], starts[e + 1]);
  pool_run_rows(pool, combine_row, op, op->rows, row_elements);
}
