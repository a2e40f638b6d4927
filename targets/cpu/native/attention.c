// Splits attention into tasks. A task takes the queries of one KV head, so that they share each
// read of the KV cache. As in flash-decoding, keys are split at fixed positions and the splits are
// merged in order, so the result is the same whether one task takes all splits or each has its own.
#include "functions.h"
#include "softmax.h"

enum {
  SPLIT_KEYS = 512,
  TASK_QUERIES = 48,
  TASK_ELEMENTS = 24 * 256,  // wide heads get fewer queries, to bound the stack
  TASKS_PER_THREAD = 8,      // with fewer, each split of the keys is a task
};

typedef struct {
  const Attention *op;
  const Sequence *sequences;
  size_t splits;  // tasks for each batch of queries: 1, or the longest sequence's splits
} Job;

// Consecutive (token, head) pairs of one sequence and KV head.
typedef struct {
  const Sequence *sequence;
  size_t kv_head, first, count;
} Batch;

typedef Floats StateBatch[(TASK_QUERIES * sizeof(SoftmaxState) + TASK_ELEMENTS * sizeof(float)) /
                          sizeof(Floats)];

INLINE size_t n_rep(const Attention *op) { return op->heads / op->kv_heads; }
INLINE size_t batch_limit(const Attention *op) {
  return min_size(TASK_QUERIES, TASK_ELEMENTS / padded_dim(op));
}

static size_t batches_per_head(const Attention *op, const Sequence *sequence) {
  return ceil_div(sequence->rows * n_rep(op), batch_limit(op));
}

static Batch batch_at(const Job *job, size_t index) {
  const Attention *op = job->op;
  const Sequence *sequence = job->sequences;
  size_t batches;
  for (; index >= (batches = batches_per_head(op, sequence)) * op->kv_heads; sequence++)
    index -= batches * op->kv_heads;
  size_t first = index % batches * batch_limit(op);
  size_t count = min_size(sequence->rows * n_rep(op) - first, batch_limit(op));
  return (Batch){sequence, index / batches, first, count};
}

// Where a batch's next query is.
typedef struct {
  size_t token, member;
} Cursor;

INLINE Cursor first_of(const Attention *op, Batch batch) {
  return (Cursor){batch.first / n_rep(op), batch.first % n_rep(op)};
}

INLINE Cursor after(Cursor at, size_t group) {
  return at.member + 1 < group ? (Cursor){at.token, at.member + 1} : (Cursor){at.token + 1, 0};
}

// The keys that a query sees. Neither bound falls as the position rises.

INLINE size_t first_key_of(const Sequence *sequence, size_t position) {
  size_t earlier = sequence->chunk ? position % sequence->chunk : position;
  return position - (sequence->window ? min_size(earlier, sequence->window - 1) : earlier);
}

INLINE size_t end_key_of(const Sequence *sequence, size_t position) {
  if (sequence->lookahead)
    return position + 1 + sequence->lookahead[position - sequence->first_position];
  if (sequence->causal) return position + 1;
  return sequence->window ? min_size(position + sequence->window, sequence->rows) : sequence->rows;
}

static void read_queries(const Attention *op, Batch batch, Query *queries, Quant *quants) {
  const Sequence *sequence = batch.sequence;
  const size_t group = n_rep(op), dim = op->head_dim;
  // The rows are too far apart for the hardware prefetcher.
  for (size_t token = batch.first / group; token * group < batch.first + batch.count; token++)
    for (size_t i = batch.kv_head * group * dim; i < (batch.kv_head + 1) * group * dim;
         i += LANES) {
      __builtin_prefetch(row_of(op->q, sequence->first_row + token) + i);
      __builtin_prefetch(row_of(op->out, sequence->first_row + token) + i);
    }
  Cursor at = first_of(op, batch);
  for (size_t r = 0; r < batch.count; r++, at = after(at, group), quants += padded_dim(op)) {
    size_t position = sequence->first_position + at.token;
    size_t head = batch.kv_head * group + at.member;
    _Alignas(CACHE_LINE) float buffer[MAX_HEAD_DIM];
    const float *q =
        prepared_head(op, op->q, sequence->first_row + at.token, head, batch.kv_head, buffer);
    float scale = QUANTIZED ? l2_norm(q, dim) * (1.0f / QNORM) : 1;
    queries[r] = (Query){.scale = scale * op->scale * LOG2_E,
                         .first_key = first_key_of(sequence, position),
                         .end_key = end_key_of(sequence, position),
                         .position = position,
                         .head = head,
                         .quants = quants};
    for (size_t i = 0; i < dim; i += LANES) {
      Quants vector = CONVERT(Quants, rounded(load_up_to(q + i, dim - i) * (1 / scale)));
      memcpy(quants + i, &vector, sizeof vector);
    }
  }
}

static void write_results(const Attention *op, Batch batch, SoftmaxState *states) {
  const size_t group = n_rep(op), dim = op->head_dim;
  Cursor at = first_of(op, batch);
  for (size_t r = 0; r < batch.count; r++, at = after(at, group)) {
    const SoftmaxState *state = state_at(op, states, r);
    size_t head = batch.kv_head * group + at.member;
    float *out = row_of(op->out, batch.sequence->first_row + at.token) + head * dim;
    float sum = sum_lanes(state->sum);
    // A sink has no value. It joins the sum here, once, however the keys were split.
    if (op->sinks) sum += exponential(op->sinks[head] - state->max / LOG2_E).x;
    float inverse = 1 / sum;
    for (size_t i = 0; i < dim; i += LANES)
      store_up_to(out + i, state->values[i / LANES] * inverse, dim - i);
  }
}

static void merge_all(const Attention *op, size_t count, SoftmaxState *into, SoftmaxState *from) {
  for (size_t r = 0; r < count; r++) merge_states(op, state_at(op, into, r), state_at(op, from, r));
}

static void attend_batch(const void *argument, size_t index) {
  const Job *job = argument;
  const Attention *op = job->op;
  const Batch batch = batch_at(job, index);
  Query queries[TASK_QUERIES];
  _Alignas(CACHE_LINE) Quant quants[TASK_ELEMENTS];
  StateBatch all, split;
  read_queries(op, batch, queries, quants);
  const int32_t first = queries[0].first_key / SPLIT_KEYS * SPLIT_KEYS;
  for (int32_t start = first; start < queries[batch.count - 1].end_key; start += SPLIT_KEYS) {
    online_softmax(op, &batch.sequence->pages, batch.kv_head, queries, batch.count, start,
                   start + SPLIT_KEYS, (SoftmaxState *)(start == first ? all : split));
    if (start > first) merge_all(op, batch.count, (SoftmaxState *)all, (SoftmaxState *)split);
  }
  write_results(op, batch, (SoftmaxState *)all);
}

// The scratch holds a SoftmaxState for each query and split, as [batches][splits][queries].
static SoftmaxState *partials_of(const Job *job, Batch batch, size_t split) {
  const Attention *op = job->op;
  size_t earlier = (batch.sequence->first_row - job->sequences->first_row) * op->heads +
                   batch.kv_head * batch.sequence->rows * n_rep(op) + batch.first;
  return state_at(op, op->partials, earlier * job->splits + split * batch.count);
}

static void attend_split(const void *argument, size_t index) {
  const Job *job = argument;
  const Batch batch = batch_at(job, index / job->splits);
  const size_t split = index % job->splits;
  Query queries[TASK_QUERIES];
  _Alignas(CACHE_LINE) Quant quants[TASK_ELEMENTS];
  read_queries(job->op, batch, queries, quants);
  online_softmax(job->op, &batch.sequence->pages, batch.kv_head, queries, batch.count,
                 split * SPLIT_KEYS, (split + 1) * SPLIT_KEYS, partials_of(job, batch, split));
}

static void merge_splits(const void *argument, size_t index) {
  const Job *job = argument;
  const Batch batch = batch_at(job, index);
  for (size_t split = 1; split < job->splits; split++)
    merge_all(job->op, batch.count, partials_of(job, batch, 0), partials_of(job, batch, split));
  write_results(job->op, batch, partials_of(job, batch, 0));
}

static void store_row(const void *argument, size_t index) {
  const Job *job = argument;
  const Sequence *sequence = job->sequences;
  const size_t row = sequence->first_row + index;
  while (row >= sequence->first_row + sequence->rows) sequence++;
  store_kv(job->op, sequence, row);
}

void attention(Pool *pool, const Attention *op, const Sequence *sequences, size_t count) {
  size_t rows = 0, batches = 0, splits = 1;
  for (const Sequence *sequence = sequences; sequence < sequences + count; sequence++) {
    rows += sequence->rows;
    batches += batches_per_head(op, sequence) * op->kv_heads;
    splits = __builtin_elementwise_max(
        splits, ceil_div(sequence->first_position + sequence->rows, SPLIT_KEYS));
  }
  bool split_kv = splits > 1 && batches < TASKS_PER_THREAD * pool_threads(pool) &&
                  rows * op->heads * splits * softmax_state_bytes(op) <= op->partials_bytes;
  Job job = {op, sequences, split_kv ? splits : 1};
  if (!op->is_cached) pool_run_rows(pool, store_row, &job, rows, 4 * op->kv_heads * op->head_dim);
  pool_run(pool, split_kv ? attend_split : attend_batch, &job, batches * job.splits);
  if (split_kv) pool_run_rows(pool, merge_splits, &job, batches, splits * n_rep(op) * op->head_dim);
}
