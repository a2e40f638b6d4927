// Paged attention with an online softmax.
//
// A page holds one head's keys as [head_dim][BLOCK] and then its values as [BLOCK][padded
// head_dim], so both products are plain tiles with no sums across lanes. Keys are taken in spans
// that start at fixed positions, and a masked key adds an exact zero. A query therefore sees the
// same arithmetic however its request was cut into steps.
#include <math.h>

#include "functions.h"
#include "tile.h"

enum {
  BLOCK = LANES,
  SPAN_BLOCKS = TILE_VECTORS,
  SPAN = SPAN_BLOCKS * BLOCK,
  TASK_QUERIES = 24,  // (token, head) pairs that share each span while it is in cache
  MAX_HEAD_DIM = 512,
};
static const Element CACHED = AOT_CACHE_TYPE;

typedef struct {
  size_t first_row, rows, first_position;
  const int32_t *blocks;
} Sequence;

static Sequence sequence_at(const Paging *paging, size_t index) {
  const int32_t *starts = paging->query_starts.data, *lengths = paging->context_lengths.data;
  const int32_t *table = paging->block_table.data;
  size_t rows = starts[index + 1] - starts[index];
  return (Sequence){starts[index], rows, lengths[index] - rows,
                    table + index * paging->block_table.columns};
}

const char *check_paging(Paging paging, int64_t rows) {
  const int32_t *starts = paging.query_starts.data, *lengths = paging.context_lengths.data;
  int64_t count = paging.context_lengths.rows;
  if (paging.query_starts.rows != count + 1 || paging.block_table.rows != count)
    return "query_starts, context_lengths and block_table disagree on the number of requests";
  if (starts[0] != 0 || starts[count] != rows) return "query_starts does not cover the tokens";
  for (int64_t i = 0; i < count; i++) {
    if (starts[i + 1] <= starts[i]) return "query_starts does not increase";
    if (lengths[i] < starts[i + 1] - starts[i]) return "a context is shorter than its query";
    int64_t blocks = ceil_div(lengths[i], BLOCK);
    if (blocks > paging.block_table.columns) return "a context is longer than its block table";
    const int32_t *table = sequence_at(&paging, i).blocks;
    for (int64_t b = 0; b < blocks; b++)
      if (table[b] < 0 || table[b] >= paging.cache.rows) return "a block number is out of range";
  }
  return NULL;
}

INLINE size_t padded_dim(const PagedAttention *op) { return ceil_div(op->head_dim, LANES) * LANES; }
INLINE size_t key_bytes(const PagedAttention *op) {
  return op->head_dim * BLOCK * element_bytes(CACHED);
}
INLINE size_t value_row_bytes(const PagedAttention *op) {
  return padded_dim(op) * element_bytes(CACHED);
}
INLINE size_t page_bytes(const PagedAttention *op) {
  return key_bytes(op) + BLOCK * value_row_bytes(op);
}

INLINE uint8_t *page_of(const PagedAttention *op, size_t block, size_t kv_head) {
  aot_tensor cache = op->paging.cache;
  return (uint8_t *)cache.data + block * cache.columns + op->block_offset +
         kv_head * page_bytes(op);
}

INLINE void store_cached(void *to, Floats x) {
  if (CACHED == F32) return store(to, x);
  Halves halves = to_f16(x);
  memcpy(to, &halves, sizeof halves);
}

static void cache_token(const void *job, size_t row) {
  const PagedAttention *op = job;
  const int32_t *starts = op->paging.query_starts.data;
  size_t index = 0, size = element_bytes(CACHED);
  while ((size_t)starts[index + 1] <= row) index++;
  Sequence sequence = sequence_at(&op->paging, index);
  size_t position = sequence.first_position + row - sequence.first_row, slot = position % BLOCK;
  for (size_t head = 0; head < op->kv_heads; head++) {
    uint8_t *keys = page_of(op, sequence.blocks[position / BLOCK], head);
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

INLINE void score(int rows, const PagedAttention *op, const float *q, Span span,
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
static float weigh(const PagedAttention *op, Query *query, int32_t start,
                   Floats scores[SPAN_BLOCKS]) {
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

INLINE void mix_values(int rows, int vectors, const PagedAttention *op, Span span,
                       const float *weights, const float *shrink, float *out, size_t column) {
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

INLINE void attend_span(int rows, const PagedAttention *op, Query *queries, const float *q,
                        Span span, float *out) {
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
static void attend(const PagedAttention *op, const int32_t *blocks, size_t kv_head, Query *queries,
                   size_t count, const float *q, float *out) {
  int32_t end_key = queries[count - 1].end_key, last_block = (end_key - 1) / BLOCK;
  for (int32_t start = queries[0].first_key / SPAN * SPAN; start < end_key; start += SPAN) {
    const uint8_t *pages[SPAN_BLOCKS];
    for (int b = 0; b < SPAN_BLOCKS; b++)
      pages[b] = page_of(op, blocks[min_size(start / BLOCK + b, last_block)], kv_head);
    for (size_t r = 0; r < count; r += TILE_ROWS) {
      size_t rows = min_size(count - r, TILE_ROWS), offset = r * padded_dim(op);
      int32_t first = queries[r].first_key - start, end = queries[r + rows - 1].end_key - start;
      Span span = {pages, start, first > 0 ? first : 0, end < SPAN ? end : SPAN};
      if (span.first >= span.end) continue;
      WITH_CONSTANT_ROWS(rows, attend_span, op, queries + r, q + offset, span, out + offset);
    }
  }
}

static size_t tasks_per_head(const PagedAttention *op, Sequence sequence) {
  return ceil_div(sequence.rows * (op->heads / op->kv_heads), TASK_QUERIES);
}

static void attend_task(const void *job, size_t task) {
  const PagedAttention *op = job;
  Sequence sequence = sequence_at(&op->paging, 0);
  for (size_t next = 1; task >= tasks_per_head(op, sequence) * op->kv_heads; next++) {
    task -= tasks_per_head(op, sequence) * op->kv_heads;
    sequence = sequence_at(&op->paging, next);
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
    size_t row = sequence.first_row + token, end = sequence.first_position + token + 1;
    size_t visible = op->window ? min_size(op->window, end) : end;
    queries[r] = (Query){.peak = -__FLT_MAX__, .first_key = end - visible, .end_key = end};
    results[r] = row_of(op->out, row) + column;
    for (size_t i = 0; i < dim; i += LANES) {
      store(q + r * stride + i, load_up_to(row_of(op->q, row) + column + i, dim - i) * op->scale);
      store(out + r * stride + i, 0);
    }
  }
  attend(op, sequence.blocks, kv_head, queries, count, q, out);
  for (size_t r = 0; r < count; r++) {
    float inverse = 1 / sum_lanes(queries[r].total);
    for (size_t i = 0; i < dim; i += LANES)
      store_up_to(results[r] + i, load(out + r * stride + i) * inverse, dim - i);
  }
}

void paged_attention(Pool *pool, const PagedAttention *op) {
  pool_run_rows(pool, cache_token, op, op->rows, 4 * op->kv_heads * op->head_dim);
  size_t tasks = 0;
  for (int64_t i = 0; i < op->paging.context_lengths.rows; i++)
    tasks += tasks_per_head(op, sequence_at(&op->paging, i)) * op->kv_heads;
  pool_run(pool, attend_task, op, tasks);
}
