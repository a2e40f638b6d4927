// A mixture of experts. Rows are sorted by expert, so each chosen expert's weights are read once.
#include <math.h>

#include "formats/format.h"

typedef struct Choice {
  uint32_t expert, slot;  // the slot is a row of `wide` and of `inner`
  float weight;
} Choice;
_Static_assert(sizeof(Choice) == 12, "build/lowerings.py sizes the scratch");

static bool is_among(const Choice *choices, size_t count, size_t expert) {
  for (size_t i = 0; i < count; i++)
    if (choices[i].expert == expert) return true;
  return false;
}

// Top-k routing. NaN logits still choose distinct experts, and reach the result as NaN weights.
static void route_row(const void *job, size_t row) {
  const Experts *op = job;
  const float *logits = row_of(op->router_logits, row);
  Choice *choices = op->choices + row * op->top_k;
  float total = 0;
  for (size_t rank = 0; rank < op->top_k; rank++) {
    size_t best = op->experts;
    for (size_t e = 0; e < op->experts; e++)
      if ((best == op->experts || logits[e] > logits[best]) && !is_among(choices, rank, e))
        best = e;
    choices[rank].expert = best;
    total += choices[rank].weight = expf(logits[best] - logits[choices[0].expert]);
  }
  for (size_t e = 0; !op->normalize && e < op->experts; e++)
    if (!is_among(choices, op->top_k, e)) total += expf(logits[e] - logits[choices[0].expert]);
  for (size_t rank = 0; rank < op->top_k; rank++) choices[rank].weight /= total;
}

static void scatter_row(const void *job, size_t row) {
  const Experts *op = job;
  size_t width = op->gate_up.inputs;
  for (size_t i = row * op->top_k; i < (row + 1) * op->top_k; i++)
    memcpy(op->wide + op->choices[i].slot * width, row_of(op->x, row), width * sizeof(float));
}

// Sums the experts' outputs in order of rank, so that the result is batch invariant.
static void combine_row(const void *job, size_t row) {
  const Experts *op = job;
  size_t width = op->gate_up.inputs;
  const Choice *choices = op->choices + row * op->top_k;
  for (size_t i = 0; i < width; i += LANES) {
    Floats sum = 0;
    for (const Choice *choice = choices; choice < choices + op->top_k; choice++)
      sum += load_up_to(op->wide + choice->slot * width + i, width - i) * choice->weight;
    store_up_to(row_of(op->out, row) + i, sum, width - i);
  }
}

static Matrix of_expert(Matrix first, size_t expert) {
  first.panels += expert * ceil_div(first.outputs, PANEL) * first.format->panel_bytes(first.inputs);
  return first;
}

static void run_expert(Pool *pool, const Experts *op, size_t expert, size_t slot, size_t rows) {
  View wide = {op->wide + slot * op->gate_up.inputs, op->gate_up.inputs};
  View inner = {op->inner + slot * op->down.inputs, op->down.inputs};
  linear(pool, &(Linear){.rows = rows,
                         .out = inner,
                         .x = wide,
                         .weight = of_expert(op->gate_up, expert),
                         .activation = op->activation,
                         .gated = true,
                         .scratch = op->scratch});
  linear(pool, &(Linear){.rows = rows,
                         .out = wide,
                         .x = inner,
                         .weight = of_expert(op->down, expert),
                         .scratch = op->scratch});
}

void fused_moe(Pool *pool, const Experts *op) {
  pool_run_rows(pool, route_row, op, op->rows, op->experts * op->top_k);
  Choice *end = op->choices + op->rows * op->top_k;
  size_t starts[op->experts + 1];
  memset(starts, 0, sizeof starts);
  for (Choice *choice = op->choices; choice < end; choice++)
    choice->slot = starts[choice->expert + 1]++;
  for (size_t e = 0; e < op->experts; e++) starts[e + 1] += starts[e];
  for (Choice *choice = op->choices; choice < end; choice++) choice->slot += starts[choice->expert];

  size_t row_elements = op->top_k * op->gate_up.inputs;
  pool_run_rows(pool, scatter_row, op, op->rows, row_elements);
  for (size_t e = 0; e < op->experts; e++)
    if (starts[e] < starts[e + 1]) run_expert(pool, op, e, starts[e], starts[e + 1] - starts[e]);
  pool_run_rows(pool, combine_row, op, op->rows, row_elements);
}
