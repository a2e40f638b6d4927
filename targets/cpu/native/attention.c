// Attention with an online softmax.
//
// A page holds one head's keys as [head_dim][BLOCK] and then its values as [BLOCK][padded
// head_dim], so both products are plain tiles with no sums across lanes. Keys are taken in spans
// that start at fixed positions, and a masked key adds an exact zero. A query therefore sees the
// same arithmetic however its request was cut into steps.
#include "attention.h"

#include <math.h>

#include "functions.h"
#include "tile.h"

enum {
  SPAN_BLOCKS = TILE_VECTORS,
  SPAN = SPAN_BLOCKS * BLOCK,
  TASK_QUERIES = 24,  // (token, head) pairs that share each span while it is in cache
  MAX_HEAD_DIM = 512,
};
_Static_assert((int)BLOCK == LANES, "a vector holds one column of a page's keys");
static const Element CACHED = AOT_CACHE_TYPE;

typedef struct {
  const Attention *op;
  SequenceAt *sequence_at;
  const void *source;
} Job;

INLINE size_t padded_dim(const Attention *op) { return ceil_div(op->head_dim, LANES) * LANES; }
INLINE size_t key_bytes(const Attention *op) {
  return op->head_dim * BLOCK * element_bytes(CACHED);
}
INLINE size_t value_row_bytes(const Attention *op) {
  return padded_dim(op) * element_bytes(CACHED);
}
size_t page_bytes(const Attention *op) { return key_bytes(op) + BLOCK * value_row_bytes(op); }

INLINE uint8_t *page_of(const Pages *pages, size_t index, size_t kv_head) {
  size_t block = pages->blocks ? (size_t)pages->blocks[index] : index;
  return pages->base + block * pages->block_stride + kv_head * pages->head_stride;
}

INLINE void store_cached(void *to, Floats x) {
  if (CACHED == F32) return store(to, x);
  Halves halves = to_f16(x);
  memcpy(to, &halves, sizeof halves);
}

static void store_token(const void *argument, size_t row) {
  const Job *job = argument;
  const Attention *op = job->op;
  Sequence sequence = job->sequence_at(job->source, 0);
  for (size_t next = 1; row >= sequence.first_row + sequence.rows; next++)
    sequence = job->sequence_at(job->source, next);
  size_t position = sequence.first_position + row - sequence.first_row, slot = position % BLOCK;
  size_t size = element_bytes(CACHED);
  for (size_t head = 0; head < op->kv_heads; head++) {
    uint8_t *keys = page_of(&sequence.pages, position / BLOCK, head);
    uint8_t *value = keys + key_bytes(op) + slot * value_row_bytes(op);
    for (size_t i = 0; i < op->head_dim; i += LANES) {
      size_t column = head * op->head_dim + i, count = min_size(op->head_dim - i, LANES);
      uint8_t key[sizeof(Floats)];
      store_cached(key, load_up_to(row_of(op->k, row) + column, count));
      for (size_t j = 0; j < count; j++)
        memcpy(keys + ((i + j) * BLOCK + slot) * size, key + j * size, size);
      store_cached(value + i * size, load_up_to(row_of(op->v, row) + column, count));
    }
  }
}

// One query head of one token, part way through its softmax.
typedef struct {
  Floats total;  // of the weights so far, lane by lane
  float peak;
  int32_t first_key, end_key;
} Query;

// The keys from `start` that some query of a tile can see: those from `first` to `end`.
typedef struct {
  const uint8_t *const *pages;
  int32_t start, first, end;
} Span;

INLINE void score(int rows, const Attention *op, const float *q, Span span,
                  Floats scores[][SPAN_BLOCKS]) {
  const int vectors = tile_vectors(rows, SPAN_BLOCKS);
  for (int first = 0; first < SPAN_BLOCKS; first += vectors) {
    Floats sums[TILE_ROWS][TILE_VECTORS];
    FOR_TILE(r, rows, v, vectors) sums[r][v] = 0;
    if (first * BLOCK < span.end) {
      Operand keys = {.type = CACHED, .stride = BLOCK * element_bytes(CACHED)};
      UNROLLED for (int v = 0; v < vectors; v++) keys.columns[v] = span.pages[first + v];
      multiply_tile(rows, vectors, sums, q, padded_dim(op), keys, op->head_dim);
    }
    FOR_TILE(r, rows, v, vectors) scores[r][first + v] = sums[r][v];
  }
}

// Turns scores into weights, and returns the factor by which earlier weights shrink.
static float weigh(const Attention *op, Query *query, int32_t start, Floats scores[SPAN_BLOCKS]) {
  if (op->softcap)
    for (int b = 0; b < SPAN_BLOCKS; b++)
      scores[b] = hyperbolic_tangent(scores[b] / op->softcap) * op->softcap;
  if (start < query->first_key || start + SPAN > query->end_key)
    for (int b = 0; b < SPAN_BLOCKS; b++) {
      Ints key = (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + start + b * BLOCK;
      Ints visible = (key >= query->first_key) & (key < query->end_key);
      scores[b] = visible ? scores[b] : -INFINITY;
    }
  Floats largest = query->peak;
  UNROLLED for (int b = 0; b < SPAN_BLOCKS; b++) largest = larger(largest, scores[b]);
  float peak = max_lane(largest);
  float shrink = peak == query->peak ? 1 : exponential(query->peak - peak).x;
  query->peak = peak;
  query->total *= shrink;
  UNROLLED for (int b = 0; b < SPAN_BLOCKS; b++) {
    scores[b] = exponential(scores[b] - peak);
    query->total += scores[b];
  }
  return shrink;
}

INLINE void mix_values(int rows, int vectors, const Attention *op, Span span, const float *weights,
                       const float *shrink, float *out, size_t column) {
  Floats sums[TILE_ROWS][TILE_VECTORS];
  FOR_TILE(r, rows, v, vectors) {
    sums[r][v] = load(out + r * padded_dim(op) + column + v * LANES) * shrink[r];
  }
  for (int32_t key = span.first, end; key < span.end; key = end) {
    end = min_size(span.end, (key / BLOCK + 1) * BLOCK);
    Operand values = {.type = CACHED, .stride = value_row_bytes(op)};
    const uint8_t *row = span.pages[key / BLOCK] + key_bytes(op) + key % BLOCK * values.stride;
    UNROLLED for (int v = 0; v < vectors; v++) {
      values.columns[v] = row + (column + v * LANES) * element_bytes(CACHED);
    }
    multiply_tile(rows, vectors, sums, weights + key, SPAN, values, end - key);
  }
  FOR_TILE(r, rows, v, vectors) store(out + r * padded_dim(op) + column + v * LANES, sums[r][v]);
}

INLINE void attend_span(int rows, const Attention *op, Query *queries, const float *q, Span span,
                        float *out) {
  Floats weights[TILE_ROWS][SPAN_BLOCKS];
  float shrink[TILE_ROWS];
  score(rows, op, q, span, weights);
  for (int r = 0; r < rows; r++) shrink[r] = weigh(op, queries + r, span.start, weights[r]);
  const int vectors = tile_vectors(rows, TILE_VECTORS);
  size_t column = 0;
  for (; column + vectors * LANES <= padded_dim(op); column += vectors * LANES)
    mix_values(rows, vectors, op, span, (float *)weights, shrink, out, column);
  for (; vectors > 1 && column < padded_dim(op); column += LANES)
    mix_values(rows, 1, op, span, (float *)weights, shrink, out, column);
}

// Queries are in order of position, so the first and last bound what any of them sees.
static void attend(const Attention *op, const Pages *all_pages, size_t kv_head, Query *queries,
                   size_t count, const float *q, float *out) {
  int32_t end_key = queries[count - 1].end_key, last_block = (end_key - 1) / BLOCK;
  for (int32_t start = queries[0].first_key / SPAN * SPAN; start < end_key; start += SPAN) {
    const uint8_t *pages[SPAN_BLOCKS];
    for (int b = 0; b < SPAN_BLOCKS; b++)
      pages[b] = page_of(all_pages, min_size(start / BLOCK + b, last_block), kv_head);
    for (size_t r = 0; r < count; r += TILE_ROWS) {
      size_t rows = min_size(count - r, TILE_ROWS), offset = r * padded_dim(op);
      int32_t first = queries[r].first_key - start, end = queries[r + rows - 1].end_key - start;
      Span span = {pages, start, first > 0 ? first : 0, end < SPAN ? end : SPAN};
      if (span.first >= span.end) continue;
      WITH_CONSTANT_ROWS(rows, attend_span, op, queries + r, q + offset, span, out + offset);
    }
  }
}

static size_t tasks_per_head(const Attention *op, Sequence sequence) {
  return ceil_div(sequence.rows * (op->heads / op->kv_heads), TASK_QUERIES);
}

static void attend_task(const void *argument, size_t task) {
  const Job *job = argument;
  const Attention *op = job->op;
  Sequence sequence = job->sequence_at(job->source, 0);
  for (size_t next = 1; task >= tasks_per_head(op, sequence) * op->kv_heads; next++) {
    task -= tasks_per_head(op, sequence) * op->kv_heads;
    sequence = job->sequence_at(job->source, next);
  }
  size_t group = op->heads / op->kv_heads, dim = op->head_dim, stride = padded_dim(op);
  size_t kv_head = task / tasks_per_head(op, sequence);
  size_t first = task % tasks_per_head(op, sequence) * TASK_QUERIES;
  size_t count = min_size(sequence.rows * group - first, TASK_QUERIES);

  Query queries[TASK_QUERIES];
  _Alignas(CACHE_LINE) float q[TASK_QUERIES * MAX_HEAD_DIM], out[TASK_QUERIES * MAX_HEAD_DIM];
  float *results[TASK_QUERIES];
  for (size_t r = 0; r < count; r++) {
    size_t token = (first + r) / group, column = (kv_head * group + (first + r) % group) * dim;
    size_t row = sequence.first_row + token;
    size_t end = sequence.first_position + (sequence.causal ? token + 1 : sequence.rows);
    size_t visible = sequence.causal ? end : sequence.rows;
    if (sequence.window) visible = min_size(sequence.window, visible);
    queries[r] = (Query){.peak = -__FLT_MAX__, .first_key = end - visible, .end_key = end};
    results[r] = row_of(op->out, row) + column;
    for (size_t i = 0; i < dim; i += LANES) {
      store(q + r * stride + i, load_up_to(row_of(op->q, row) + column + i, dim - i) * op->scale);
      store(out + r * stride + i, 0);
    }
  }
  attend(op, &sequence.pages, kv_head, queries, count, q, out);
  for (size_t r = 0; r < count; r++) {
    float inverse = 1 / sum_lanes(queries[r].total);
    for (size_t i = 0; i < dim; i += LANES)
      store_up_to(results[r] + i, load(out + r * stride + i) * inverse, dim - i);
  }
}

void attention(Pool *pool, const Attention *op, SequenceAt *sequence_at, const void *source,
               size_t sequences) {
  Job job = {op, sequence_at, source};
  pool_run_rows(pool, store_token, &job, op->rows, 4 * op->kv_heads * op->head_dim);
  size_t tasks = 0;
  for (size_t i = 0; i < sequences; i++)
    tasks += tasks_per_head(op, sequence_at(source, i)) * op->kv_heads;
  pool_run(pool, attend_task, &job, tasks);
}
