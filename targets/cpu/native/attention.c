// Shares attention among threads. A task takes the queries of one KV head, so that they share each
// read of it. Keys are gathered in parts at fixed positions and merged in order, which gives the
// same result whether one task takes all of the parts or each has its own.
#include "functions.h"
#include "softmax.h"

enum {
  PART = 512,
  TASK_QUERIES = 48,
  TASK_ELEMENTS = 24 * 256,  // wide heads get fewer queries, to bound the stack
  TASKS_PER_THREAD = 8,      // with fewer, each part of the keys is a task
};

typedef struct {
  const Attention *op;
  const Sequence *sequences;
  size_t parts;  // tasks for each batch of queries: 1, or as many as the longest has parts
} Job;

// Consecutive (token, head) pairs of one sequence and KV head.
typedef struct {
  const Sequence *sequence;
  size_t kv_head, first, count;
} Batch;

typedef Floats GatheredBatch[(TASK_QUERIES * sizeof(Gathered) + TASK_ELEMENTS * sizeof(float)) /
                             sizeof(Floats)];

INLINE size_t group_of(const Attention *op) { return op->heads / op->kv_heads; }
INLINE size_t batch_limit(const Attention *op) {
  return min_size(TASK_QUERIES, TASK_ELEMENTS / padded_dim(op));
}

static size_t batches_per_head(const Attention *op, const Sequence *sequence) {
  return ceil_div(sequence->rows * group_of(op), batch_limit(op));
}

static Batch batch_at(const Job *job, size_t index) {
  const Attention *op = job->op;
  const Sequence *sequence = job->sequences;
  size_t batches;
  for (; index >= (batches = batches_per_head(op, sequence)) * op->kv_heads; sequence++)
    index -= batches * op->kv_heads;
  size_t first = index % batches * batch_limit(op);
  size_t count = min_size(sequence->rows * group_of(op) - first, batch_limit(op));
  return (Batch){sequence, index / batches, first, count};
}

// Where a batch's next query is.
typedef struct {
  size_t token, member;
} Cursor;

INLINE Cursor first_of(const Attention *op, Batch batch) {
  return (Cursor){batch.first / group_of(op), batch.first % group_of(op)};
}

INLINE Cursor after(Cursor at, size_t group) {
  return at.member + 1 < group ? (Cursor){at.token, at.member + 1} : (Cursor){at.token + 1, 0};
}

static void read_queries(const Attention *op, Batch batch, Query *queries, Level *levels) {
  const Sequence *sequence = batch.sequence;
  const size_t group = group_of(op), dim = op->head_dim;
  // The rows are far apart, so the processor would otherwise wait for each in turn.
  for (size_t token = batch.first / group; token * group < batch.first + batch.count; token++)
    for (size_t i = batch.kv_head * group * dim; i < (batch.kv_head + 1) * group * dim;
         i += LANES) {
      __builtin_prefetch(row_of(op->q, sequence->first_row + token) + i);
      __builtin_prefetch(row_of(op->out, sequence->first_row + token) + i);
    }
  Cursor at = first_of(op, batch);
  for (size_t r = 0; r < batch.count; r++, at = after(at, group), levels += padded_dim(op)) {
    size_t end = sequence->causal ? sequence->first_position + at.token + 1 : sequence->rows;
    size_t visible = sequence->window ? min_size(sequence->window, end) : end;
    _Alignas(CACHE_LINE) float buffer[MAX_HEAD_DIM];
    const float *q = prepared_head(op, op->q, sequence->first_row + at.token,
                                   batch.kv_head * group + at.member, batch.kv_head, buffer);
    float scale = IS_SCALED ? length_of(q, dim) * (1.0f / LENGTH) : 1;
    queries[r] = (Query){scale * op->scale * LOG2_E, end - visible, end, levels};
    for (size_t i = 0; i < dim; i += LANES) {
      Levels run = CONVERT(Levels, rounded(load_up_to(q + i, dim - i) * (1 / scale)));
      memcpy(levels + i, &run, sizeof run);
    }
  }
}

static void write_results(const Attention *op, Batch batch, Gathered *gathered) {
  const size_t group = group_of(op), dim = op->head_dim;
  Cursor at = first_of(op, batch);
  for (size_t r = 0; r < batch.count; r++, at = after(at, group)) {
    const Gathered *one = gathered_at(op, gathered, r);
    float *out = row_of(op->out, batch.sequence->first_row + at.token) +
                 (batch.kv_head * group + at.member) * dim;
    float inverse = 1 / sum_lanes(one->total);
    for (size_t i = 0; i < dim; i += LANES)
      store_up_to(out + i, one->values[i / LANES] * inverse, dim - i);
  }
}

static void merge_all(const Attention *op, size_t count, Gathered *earlier, Gathered *later) {
  for (size_t r = 0; r < count; r++)
    merge(op, gathered_at(op, earlier, r), gathered_at(op, later, r));
}

static void attend_batch(const void *argument, size_t index) {
  const Job *job = argument;
  const Attention *op = job->op;
  const Batch batch = batch_at(job, index);
  Query queries[TASK_QUERIES];
  _Alignas(CACHE_LINE) Level levels[TASK_ELEMENTS];
  GatheredBatch all, part;
  read_queries(op, batch, queries, levels);
  const int32_t first = queries[0].first_key / PART * PART;
  for (int32_t start = first; start < queries[batch.count - 1].end_key; start += PART) {
    gather(op, &batch.sequence->pages, batch.kv_head, queries, batch.count, start, start + PART,
           (Gathered *)(start == first ? all : part));
    if (start > first) merge_all(op, batch.count, (Gathered *)all, (Gathered *)part);
  }
  write_results(op, batch, (Gathered *)all);
}

// The scratch holds [sequences][KV heads][queries][parts] of Gathered, a batch's part by part.
static Gathered *partials_of(const Job *job, Batch batch, size_t part) {
  const Attention *op = job->op;
  size_t earlier = (batch.sequence->first_row - job->sequences->first_row) * op->heads +
                   batch.kv_head * batch.sequence->rows * group_of(op) + batch.first;
  return gathered_at(op, op->partials, earlier * job->parts + part * batch.count);
}

static void attend_part(const void *argument, size_t index) {
  const Job *job = argument;
  const Batch batch = batch_at(job, index / job->parts);
  const size_t part = index % job->parts;
  Query queries[TASK_QUERIES];
  _Alignas(CACHE_LINE) Level levels[TASK_ELEMENTS];
  read_queries(job->op, batch, queries, levels);
  gather(job->op, &batch.sequence->pages, batch.kv_head, queries, batch.count, part * PART,
         (part + 1) * PART, partials_of(job, batch, part));
}

static void merge_parts(const void *argument, size_t index) {
  const Job *job = argument;
  const Batch batch = batch_at(job, index);
  for (size_t part = 1; part < job->parts; part++)
    merge_all(job->op, batch.count, partials_of(job, batch, 0), partials_of(job, batch, part));
  write_results(job->op, batch, partials_of(job, batch, 0));
}

static void store_row(const void *argument, size_t index) {
  const Job *job = argument;
  const Sequence *sequence = job->sequences;
  const size_t row = sequence->first_row + index;
  while (row >= sequence->first_row + sequence->rows) sequence++;
  store_token(job->op, sequence, row);
}

void attention(Pool *pool, const Attention *op, const Sequence *sequences, size_t count) {
  size_t rows = 0, batches = 0, parts = 1;
  for (const Sequence *sequence = sequences; sequence < sequences + count; sequence++) {
    rows += sequence->rows;
    batches += batches_per_head(op, sequence) * op->kv_heads;
    parts =
        __builtin_elementwise_max(parts, ceil_div(sequence->first_position + sequence->rows, PART));
  }
  bool splits = parts > 1 && batches < TASKS_PER_THREAD * pool_threads(pool) &&
                rows * op->heads * parts * gathered_bytes(op) <= op->partials_bytes;
  Job job = {op, sequences, splits ? parts : 1};
  pool_run_rows(pool, store_row, &job, rows, 4 * op->kv_heads * op->head_dim);
  pool_run(pool, splits ? attend_part : attend_batch, &job, batches * job.parts);
  if (splits) pool_run_rows(pool, merge_parts, &job, batches, parts * group_of(op) * op->head_dim);
}
