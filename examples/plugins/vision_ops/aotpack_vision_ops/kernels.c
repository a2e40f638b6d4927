// This goes into the generated file, after the target's own headers.
#include <math.h>

typedef struct {
  Task *kernel;
  size_t rows, width, inputs, head_dim, group, pairs;
  View out, x, k, v, table;
  const int32_t *bounds;
  const float *weight, *bias;
  float scale;
} VendorOp;

static void for_each_row(Pool *pool, const VendorOp *op) {
  pool_run(pool, op->kernel, op, op->rows);
}

static double vendor_dot(const float *a, const float *b, size_t count) {
  double sum = 0;
  for (size_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
  return sum;
}

static void vendor_attention(const void *job, size_t row) {
  const VendorOp *op = job;
  const int32_t *segment = op->bounds;
  while ((size_t)segment[1] <= row) segment++;
  for (size_t dim = op->head_dim, head = 0; head < op->width / dim; head++) {
    const float *q = row_of(op->x, row) + head * dim;
    float *out = row_of(op->out, row) + head * dim;
    size_t shared = head / op->group * dim;
    double peak = -INFINITY, total = 0;
    for (size_t i = 0; i < dim; i++) out[i] = 0;
    for (int32_t key = segment[0]; key < segment[1]; key++) {
      double score = vendor_dot(q, row_of(op->k, key) + shared, dim) * op->scale;
      double higher = fmax(peak, score), shrink = exp(peak - higher), share = exp(score - higher);
      for (size_t i = 0; i < dim; i++)
        out[i] = out[i] * shrink + row_of(op->v, key)[shared + i] * share;
      total = total * shrink + share;
      peak = higher;
    }
    for (size_t i = 0; i < dim; i++) out[i] /= total;
  }
}

static void vendor_rotary(const void *job, size_t row) {
  const VendorOp *op = job;
  const float *x = row_of(op->x, row), *cosines = row_of(op->table, row);
  for (size_t pairs = op->pairs, column = 0; column < op->width; column++) {
    size_t i = column % op->head_dim;
    float value = x[column];
    if (i < 2 * pairs) {
      float partner = i < pairs ? -x[column + pairs] : x[column - pairs];
      value = value * cosines[i % pairs] + partner * cosines[pairs + i % pairs];
    }
    row_of(op->out, row)[column] = value;
  }
}

static void vendor_conv(const void *job, size_t row) {
  const VendorOp *op = job;
  for (size_t i = 0; i < op->width; i++) {
    double sum = vendor_dot(row_of(op->x, row), op->weight + i * op->inputs, op->inputs);
    row_of(op->out, row)[i] = sum + (op->bias ? op->bias[i] : 0);
  }
}
