// The kernels that generated code calls. builder/ops/ specifies what each computes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "abi.h"
#include "pool.h"

// Some columns of a row-major matrix. A stride of 0 repeats one row.
typedef struct {
  float *data;
  size_t stride;
} View;

static inline float *row_of(View view, size_t row) { return view.data + row * view.stride; }

// An index that was computed as a float may be anything, even NaN. This is always below `count`.
static inline size_t nearest_index(float index, size_t count) {
  return index >= count ? count - 1 : index > 0 ? (size_t)index : 0;
}

typedef enum { IDENTITY, SILU, GELU, GELU_TANH, QUICK_GELU, RELU, SIGMOID, TANH } Activation;

// linear.c

typedef struct WeightFormat WeightFormat;
extern const WeightFormat FORMAT_F32, FORMAT_BF16, FORMAT_INT8, FORMAT_INT4;

typedef struct {
  const WeightFormat *format;
  const uint8_t *panels;
  size_t outputs, inputs;
  bool rotated;            // its rows are stored as hadamard.h leaves them
  const float *smoothing;  // optional, if rotated: what each input's column was divided by
} Matrix;

// out = activation(x @ weight.T + bias) + residual
typedef struct {
  size_t rows;
  View out, x, residual;    // the residual is optional
  const struct Norm *norm;  // optional: a fused norm, which writes each row of x
  Matrix weight;
  const float *bias;  // optional; padded and ordered like the panels' columns
  Activation activation;
  bool gated;  // a GLU: the activated half of each panel multiplies its other half
  // Of a GLU: a limit, unless 0, clamps both halves, and then the other half gains the offset.
  float limit, offset;
  bool squared;   // the activation's result is squared
  void *scratch;  // for x, quantized
} Linear;
void linear(Pool *pool, const Linear *op);

// A layer of float weights for each head. The next head's panels and outputs follow the first's.
typedef struct {
  Linear first;
  size_t heads, head_dim;
} LinearByHead;
void linear_by_head(Pool *pool, const LinearByHead *op);

typedef struct {
  size_t rows;
  View out;
  const int32_t *ids;
  Matrix weight;
} Embedding;
void embedding(Pool *pool, const Embedding *op);

// rowwise.c

// Normalizes each run of `span` columns.
typedef struct Norm {
  size_t rows, width, span;
  View out, x;
  const float *weight, *bias;  // the bias is optional
  float epsilon;
  bool centered;
} Norm;
void norm(Pool *pool, const Norm *op);
Task normalize_row;

typedef struct {
  size_t rows, width;
  View out, x;
  const int32_t *indices;
  View otherwise;  // optional: where an index is 0, the row comes from here
} SelectRows;
void select_rows(Pool *pool, const SelectRows *op);

typedef struct {
  size_t rows, width, taps;
  View out, shares;
  const int32_t *ids;
  const float *table;
} EmbeddingBag;
void embedding_bag(Pool *pool, const EmbeddingBag *op);

typedef struct {
  size_t rows, axes, pairs;
  View out;
  const int32_t *positions;
  const float *frequencies;
  float scale;
} RotaryTable;
void rotary_table(Pool *pool, const RotaryTable *op);

typedef struct {
  size_t rows, width, head_dim, pairs;
  View out, x, table;
} Rotary;
void apply_rotary_emb(Pool *pool, const Rotary *op);
void rotate_head(float *out, const float *x, const float *table_row, size_t head_dim, size_t pairs);

// columns.c

typedef struct {
  size_t rows, width;
  View out, x;
} CopyColumns;
void copy_columns(Pool *pool, const CopyColumns *op);

typedef struct {
  size_t rows, width;
  View out, x;
  const int32_t *sources;
} TakeColumns;
void take_columns(Pool *pool, const TakeColumns *op);

// In these three, a row of x is `runs` runs of `run` columns each.

typedef struct {
  size_t rows, runs, run;
  View out, x;
  enum { REDUCE_SUM, REDUCE_MAX } kind;
} ReduceRuns;
void reduce_runs(Pool *pool, const ReduceRuns *op);

typedef struct {
  size_t rows, runs, run, count;
  View out, x;
} TopK;
void top_k(Pool *pool, const TopK *op);

typedef struct {
  size_t rows, runs, run, count;
  View out, x, indices;  // `count` indices in each row
} GatherRuns;
void gather_runs(Pool *pool, const GatherRuns *op);

// experts.c

typedef struct {
  size_t rows, experts, top_k;
  View out, x, ids, shares;
  // The first expert's two layers, with no rows or places yet. Each next expert's panels and
  // biases follow those of the one before.
  Linear up, down;
  // Scratch, with top_k entries for each row.
  uint32_t *slots;  // for each choice of an expert, its row of `wide` and of `inner`
  float *wide, *inner;
} Experts;
void routed_experts(Pool *pool, const Experts *op);

// sequences.c

typedef struct {
  size_t rows, heads, kv_heads, head_dim;
  View out, q, k, v;
  float scale, softcap;
  View rotary_table;  // optional: RoPE, applied to q and k as they are read
  size_t rotary_pairs;
  const float *smoothing;  // optional [2][kv_heads][head_dim]: factors for q's columns, then k's
  // Optional, with a number for each head: ALiBi's slopes, and the scores of sinks.
  const float *slopes, *sinks;
  const float *position_bias;  // optional [heads][2 * reach + 1], by key's position - query's
  size_t reach;
  bool is_cached;  // an earlier layer has stored these keys and values, so k and v are not read
  void *partials;  // optional scratch for split-KV, which shares keys among threads
  size_t partials_bytes;
} Attention;

// Which rows of a step belong to which request, and where each request's cache is.
typedef struct {
  aot_tensor query_starts, context_lengths, block_table, cache;
} Paging;
const char *check_paging(Paging paging, int64_t rows);
const char *check_lookahead(aot_tensor lookahead, aot_tensor query_starts);

typedef struct {
  Attention attention;
  Paging paging;
  size_t block_offset;       // of this layer's pages in a block
  size_t window, chunk;      // 0 for none
  const int32_t *lookahead;  // optional: how many later rows each row sees too
} PagedAttention;
void paged_attention(Pool *pool, const PagedAttention *op);

const char *check_bounds(aot_tensor bounds, int64_t rows);
const char *check_queries(aot_tensor query_starts, aot_tensor context_lengths, int64_t rows);

typedef struct {
  Attention attention;
  aot_tensor bounds;
  size_t window;     // 0 for none
  uint8_t *scratch;  // pages for twice the rows, in whole blocks
  bool in_bytes;     // long segments may take tower_attention.c, which has no window or bias
} EncoderAttention;
void mm_encoder_attention(Pool *pool, const EncoderAttention *op);
