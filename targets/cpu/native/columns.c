// Kernels that move, reduce and rank the columns of each row.
#include <math.h>

#include "pointwise.h"
#include "simd.h"

static void copy_row(const void *job, size_t row) {
  const CopyColumns *op = job;
  memcpy(row_of(op->out, row), row_of(op->x, row), op->width * sizeof(float));
}

void copy_columns(Pool *pool, const CopyColumns *op) {
  pool_run_rows(pool, copy_row, op, op->rows, op->width);
}

static void take_from_row(const void *job, size_t row) {
  const TakeColumns *op = job;
  const float *x = row_of(op->x, row);
  float *out = row_of(op->out, row);
  for (size_t i = 0; i < op->width; i++) out[i] = x[op->sources[i]];
}

void take_columns(Pool *pool, const TakeColumns *op) {
  pool_run_rows(pool, take_from_row, op, op->rows, op->width);
}

static float sum_of_run(const float *x, size_t count) {
  Floats sum = 0;
  for (size_t i = 0; i < count; i += LANES) sum += load_up_to(x + i, count - i);
  return sum_lanes(sum);
}

static float max_of_run(const float *x, size_t count) {
  Floats largest = -INFINITY;
  for (size_t i = 0; i < count; i += LANES) {
    Ints is_in_run = LANE_NUMBERS < (int32_t)(count - i);
    largest = is_in_run ? vector_maximum(largest, load_up_to(x + i, count - i)) : largest;
  }
  return __builtin_reduce_or(largest != largest) ? NAN : max_lane(largest);
}

static void reduce_row(const void *job, size_t row) {
  const ReduceRuns *op = job;
  const float *x = row_of(op->x, row);
  for (size_t i = 0; i < op->runs; i++, x += op->run)
    row_of(op->out, row)[i] =
        op->kind == REDUCE_SUM ? sum_of_run(x, op->run) : max_of_run(x, op->run);
}

void reduce_runs(Pool *pool, const ReduceRuns *op) {
  pool_run_rows(pool, reduce_row, op, op->rows, op->runs * op->run);
}

// A NaN is the largest, as in PyTorch. So it is chosen, and reaches the row's result.
INLINE bool outranks(float a, float b) { return !(a <= b) && b == b; }

// An insertion sort that keeps only the first `count` places.
static void rank_run(const float *x, size_t run, float *places, size_t count) {
  for (size_t column = 0; column < run; column++) {
    size_t rank = min_size(column, count);
    for (; rank > 0 && outranks(x[column], x[(int32_t)places[rank - 1]]); rank--)
      if (rank < count) places[rank] = places[rank - 1];
    if (rank < count) places[rank] = column;
  }
}

static void rank_row(const void *job, size_t row) {
  const TopK *op = job;
  for (size_t i = 0; i < op->runs; i++)
    rank_run(row_of(op->x, row) + i * op->run, op->run, row_of(op->out, row) + i * op->count,
             op->count);
}

void top_k(Pool *pool, const TopK *op) {
  pool_run_rows(pool, rank_row, op, op->rows, op->runs * op->run * op->count);
}

static void gather_from_row(const void *job, size_t row) {
  const GatherRuns *op = job;
  for (size_t i = 0; i < op->count; i++) {
    size_t index = nearest_index(row_of(op->indices, row)[i], op->runs);
    memcpy(row_of(op->out, row) + i * op->run, row_of(op->x, row) + index * op->run,
           op->run * sizeof(float));
  }
}

void gather_runs(Pool *pool, const GatherRuns *op) {
  pool_run_rows(pool, gather_from_row, op, op->rows, op->count * op->run);
}
