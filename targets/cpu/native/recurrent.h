// The kernels of recurrent layers. builder/recurrent_ops.py specifies what each computes.
#pragma once

#include "kernels.h"

// Which rows belong to which request, and where each request keeps one op's state.
typedef struct {
  aot_tensor query_starts, context_lengths, state_slots, state;
  size_t offset;  // in a slot
} Slots;
const char *check_slots(Slots slots, int64_t rows);

// Its state is the last taps - 1 rows of x.
typedef struct {
  size_t width, taps;
  View out, x;
  const float *weights, *bias;  // [taps][width]; the bias is optional
  Activation activation;
  Slots slots;
} CausalConv;
void causal_conv1d(Pool *pool, const CausalConv *op);

// A head's state is a matrix of [key_dim][value_dim], kept as whole strips of STATE_STRIP columns.
// Each token decays it, adds an outer product of its key, and multiplies its query by it.
enum { STATE_STRIP = 32 };
typedef struct {
  size_t heads, key_heads, key_dim, value_dim;
  View out, queries, keys, values;
  Slots slots;
} Scan;

typedef struct {
  Scan scan;
  View steps;
  const float *rates, *skip;
  float min_step, max_step;
} SsdScan;
void ssd_scan(Pool *pool, const SsdScan *op);

typedef struct {
  Scan scan;
  View log_decay, beta;
  float epsilon;
} GatedDelta;
void gated_delta(Pool *pool, const GatedDelta *op);
