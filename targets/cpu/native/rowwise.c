// Kernels in which each output row depends on one input row.
#include <math.h>

#include "functions.h"

static float mean_of(const float *x, size_t count) {
  Floats sum = 0;
  for (size_t i = 0; i < count; i += LANES) sum += load_up_to(x + i, count - i);
  return sum_lanes(sum) / count;
}

static void normalize_span(const Norm *op, const float *x, float *out) {
  size_t span = op->span;
  if (op->centered) {
    float mean = mean_of(x, span);
    for (size_t i = 0; i < span; i++) out[i] = x[i] - mean;
    x = out;
  }
  Floats squares = 0;
  for (size_t i = 0; i < span; i += LANES) {
    Floats value = load_up_to(x + i, span - i);
    squares = fused_multiply_add(value, value, squares);
  }
  float scale = 1 / sqrtf(sum_lanes(squares) / span + op->epsilon);
  for (size_t i = 0; i < span; i += LANES) {
    Floats y = load_up_to(x + i, span - i) * scale * load_up_to(op->weight + i, span - i);
    if (op->bias) y += load_up_to(op->bias + i, span - i);
    store_up_to(out + i, y, span - i);
  }
}

void normalize_row(const void *job, size_t row) {
  const Norm *op = job;
  for (size_t i = 0; i < op->width; i += op->span)
    normalize_span(op, row_of(op->x, row) + i, row_of(op->out, row) + i);
}

void norm(Pool *pool, const Norm *op) {
  pool_run_rows(pool, normalize_row, op, op->rows, op->width);
}

static void select_row(const void *job, size_t row) {
  const SelectRows *op = job;
  size_t index = op->indices[row];
  const float *from =
      op->otherwise.data && !index ? row_of(op->otherwise, row) : row_of(op->x, index);
  memcpy(row_of(op->out, row), from, op->width * sizeof(float));
}

void select_rows(Pool *pool, const SelectRows *op) {
  pool_run_rows(pool, select_row, op, op->rows, op->width);
}

static void embedding_bag_row(const void *job, size_t row) {
  const EmbeddingBag *op = job;
  const int32_t *ids = op->ids + row * op->taps;
  for (size_t i = 0; i < op->width; i += LANES) {
    Floats sum = 0;
    for (size_t tap = 0; tap < op->taps; tap++)
      sum += load_up_to(op->table + ids[tap] * op->width + i, op->width - i) *
             row_of(op->shares, row)[tap];
    store_up_to(row_of(op->out, row) + i, sum, op->width - i);
  }
}

void embedding_bag(Pool *pool, const EmbeddingBag *op) {
  pool_run_rows(pool, embedding_bag_row, op, op->rows, op->width * op->taps);
}

static void cos_sin_row(const void *job, size_t row) {
  const RotaryTable *op = job;
  float *cosines = row_of(op->out, row), *sines = cosines + op->pairs;
  for (size_t i = 0; i < op->pairs; i++) {
    float angle = 0;
    for (size_t axis = 0; axis < op->axes; axis++)
      angle += (float)op->positions[row * op->axes + axis] * op->frequencies[axis * op->pairs + i];
    cosines[i] = cosf(angle) * op->scale;
    sines[i] = sinf(angle) * op->scale;
  }
}

void rotary_table(Pool *pool, const RotaryTable *op) {
  pool_run_rows(pool, cos_sin_row, op, op->rows, op->pairs * LANES);
}

void rotate_head(float *out, const float *x, const float *table_row, size_t head_dim,
                 size_t pairs) {
  const float *cosines = table_row, *sines = cosines + pairs;
  for (size_t i = 0; i < pairs; i += LANES) {
    size_t count = pairs - i;
    Floats cosine = load_up_to(cosines + i, count), sine = load_up_to(sines + i, count);
    Floats first = load_up_to(x + i, count), second = load_up_to(x + pairs + i, count);
    store_up_to(out + i, first * cosine - second * sine, count);
    store_up_to(out + pairs + i, second * cosine + first * sine, count);
  }
  for (size_t i = 2 * pairs; i < head_dim; i++) out[i] = x[i];
}

static void rotate_row(const void *job, size_t row) {
  const Rotary *op = job;
  for (size_t head = 0; head < op->width; head += op->head_dim)
    rotate_head(row_of(op->out, row) + head, row_of(op->x, row) + head, row_of(op->table, row),
                op->head_dim, op->pairs);
}

void apply_rotary_emb(Pool *pool, const Rotary *op) {
  pool_run_rows(pool, rotate_row, op, op->rows, op->width);
}
