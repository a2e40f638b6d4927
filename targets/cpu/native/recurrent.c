// Recurrent layers. A task owns some columns of one request's state and takes its tokens in order.
//
// The state is float32 both while a task runs and between steps, and every token takes the same
// arithmetic. So a row's result does not depend on its batch, its chunks or the threads.
#include "recurrent.h"

#include <math.h>

#include "functions.h"

enum {
  CONV_COLUMNS = 512,
  STRIP_VECTORS = STATE_STRIP / LANES,
  CHUNK_TOKENS = 32,  // tokens that reuse one strip of state while it is in L1
};

typedef struct {
  size_t first_row, rows;
  float *state;
  bool is_new;  // if so, its slot still holds another request's state
} Request;

static Request request_at(const Slots *slots, size_t index) {
  const int32_t *starts = slots->query_starts.data, *lengths = slots->context_lengths.data;
  size_t rows = starts[index + 1] - starts[index];
  size_t slot = ((const int32_t *)slots->state_slots.data)[index];
  uint8_t *state = (uint8_t *)slots->state.data + slot * slots->state.columns + slots->offset;
  return (Request){starts[index], rows, (float *)state, (size_t)lengths[index] == rows};
}

const char *check_slots(Slots slots, int64_t rows) {
  const int32_t *numbers = slots.state_slots.data;
  if (slots.state_slots.rows != slots.context_lengths.rows)
    return "context_lengths and state_slots disagree on the number of requests";
  const char *fault = check_queries(slots.query_starts, slots.context_lengths, rows);
  if (fault) return fault;
  for (int64_t i = 0; i < slots.state_slots.rows; i++) {
    if (numbers[i] < 0 || numbers[i] >= slots.state.rows) return "a state slot is out of range";
    for (int64_t other = 0; other < i; other++)
      if (numbers[other] == numbers[i]) return "two requests share a state slot";
  }
  return NULL;
}

// Indexes the convolution's input: the taps - 1 rows in the state, then this step's rows.
INLINE float *input_row(const CausalConv *op, Request request, size_t index) {
  size_t kept = op->taps - 1;
  return index < kept ? request.state + index * op->width
                      : row_of(op->x, request.first_row + index - kept);
}

static void convolve_columns(const void *job, size_t task) {
  const CausalConv *op = job;
  size_t parts = ceil_div(op->width, CONV_COLUMNS), first = task % parts * CONV_COLUMNS;
  size_t end = min_size(first + CONV_COLUMNS, op->width), bytes = (end - first) * sizeof(float);
  Request request = request_at(&op->slots, task / parts);
  for (size_t i = 0; request.is_new && i < op->taps - 1; i++)
    memset(input_row(op, request, i) + first, 0, bytes);

  for (size_t row = 0; row < request.rows; row++) {
    const float *window[op->taps];
    for (size_t tap = 0; tap < op->taps; tap++) window[tap] = input_row(op, request, row + tap);
    float *out = row_of(op->out, request.first_row + row);
    for (size_t i = first; i < end; i += LANES) {
      Floats sum = op->bias ? load_up_to(op->bias + i, end - i) : 0;
      for (size_t tap = 0; tap < op->taps; tap++) {
        Floats weights = load_up_to(op->weights + tap * op->width + i, end - i);
        sum = fused_multiply_add(weights, load_up_to(window[tap] + i, end - i), sum);
      }
      store_up_to(out + i, activate(op->activation, sum), end - i);
    }
  }
  for (size_t i = 0; i < op->taps - 1; i++)
    memcpy(input_row(op, request, i) + first, input_row(op, request, request.rows + i) + first,
           bytes);
}

void causal_conv1d(Pool *pool, const CausalConv *op) {
  size_t tasks = op->slots.context_lengths.rows * ceil_div(op->width, CONV_COLUMNS);
  pool_run(pool, convolve_columns, op, tasks);
}

// One head of one request.
typedef struct {
  size_t index, first_row, end_row;
  float *state;
  View out, queries, keys, values;  // from this head's first column
} Head;

INLINE View from_column(View view, size_t column) {
  return (View){view.data + column, view.stride};
}

static Head head_at(const Scan *op, size_t task) {
  Request request = request_at(&op->slots, task / op->heads);
  size_t index = task % op->heads, key_column = index / (op->heads / op->key_heads) * op->key_dim;
  size_t size = op->key_dim * ceil_div(op->value_dim, STATE_STRIP) * STATE_STRIP;
  float *state = request.state + index * size;
  if (request.is_new) memset(state, 0, size * sizeof *state);
  return (Head){index,
                request.first_row,
                request.first_row + request.rows,
                state,
                from_column(op->out, index * op->value_dim),
                from_column(op->queries, key_column),
                from_column(op->keys, key_column),
                from_column(op->values, index * op->value_dim)};
}

// A row's part of one strip. Columns past the head's width read as zero, and are not written.
typedef struct {
  Floats vectors[STRIP_VECTORS];
} Strip;
#define FOR_STRIP(v) UNROLLED for (size_t v = 0; v < STRIP_VECTORS; v++)

INLINE Strip load_strip(const float *from, size_t count) {
  Strip strip = {0};
  FOR_STRIP(v) {
    if (v * LANES < count) strip.vectors[v] = load_up_to(from + v * LANES, count - v * LANES);
  }
  return strip;
}

INLINE void store_strip(float *to, Strip strip, size_t count) {
  FOR_STRIP(v) {
    if (v * LANES < count) store_up_to(to + v * LANES, strip.vectors[v], count - v * LANES);
  }
}

// key @ state
INLINE Strip read_state(const float *state, size_t key_dim, const float *key) {
  Strip sums = {0};
  for (size_t i = 0; i < key_dim; i++, state += STATE_STRIP) {
    FOR_STRIP(v) {
      sums.vectors[v] = fused_multiply_add(load(state + v * LANES), key[i], sums.vectors[v]);
    }
  }
  return sums;
}

// Sets state = decay * state + outer(key, delta), and returns query @ state. With `retrieved`, it
// also gives next_key @ state, which saves the next token a pass over the state.
INLINE Strip update_state(float *state, size_t key_dim, float decay, const float *key, Strip delta,
                          const float *query, const float *next_key, Strip *retrieved) {
  Strip output = {0}, next = {0};
  for (size_t i = 0; i < key_dim; i++, state += STATE_STRIP) {
    Floats of_key = key[i], of_query = query[i], of_next = retrieved ? next_key[i] : 0;
    FOR_STRIP(v) {
      Floats updated =
          fused_multiply_add(load(state + v * LANES), decay, of_key * delta.vectors[v]);
      store(state + v * LANES, updated);
      output.vectors[v] = fused_multiply_add(updated, of_query, output.vectors[v]);
      next.vectors[v] = fused_multiply_add(updated, of_next, next.vectors[v]);
    }
  }
  if (retrieved) *retrieved = next;
  return output;
}

static void ssd_head(const void *job, size_t task) {
  const SsdScan *op = job;
  size_t key_dim = op->scan.key_dim, value_dim = op->scan.value_dim;
  Head head = head_at(&op->scan, task);
  for (size_t column = 0; column < value_dim; column += STATE_STRIP)
    for (size_t row = head.first_row; row < head.end_row; row++) {
      float step = row_of(op->steps, row)[head.index];
      step = step < op->min_step ? op->min_step : step > op->max_step ? op->max_step : step;
      float decay = exponential(step * op->rates[head.index]).x;
      Strip x = load_strip(row_of(head.values, row) + column, value_dim - column), delta;
      FOR_STRIP(v) delta.vectors[v] = x.vectors[v] * step;
      Strip y = update_state(head.state + column * key_dim, key_dim, decay, row_of(head.keys, row),
                             delta, row_of(head.queries, row), NULL, NULL);
      FOR_STRIP(v) y.vectors[v] += x.vectors[v] * op->skip[head.index];
      store_strip(row_of(head.out, row) + column, y, value_dim - column);
    }
}

void ssd_scan(Pool *pool, const SsdScan *op) {
  pool_run(pool, ssd_head, op, op->scan.slots.context_lengths.rows * op->scan.heads);
}

// The L2 normalization of keys and queries is folded into these scales.
typedef struct {
  float decay, beta, key_scale, query_scale;
} Factors;

static float inverse_norm(const float *x, size_t count, float epsilon) {
  Floats squares = 0;
  for (size_t i = 0; i < count; i += LANES) {
    Floats value = load_up_to(x + i, count - i);
    squares = fused_multiply_add(value, value, squares);
  }
  return 1 / sqrtf(sum_lanes(squares) + epsilon);
}

static Factors factors_of(const GatedDelta *op, const Head *head, size_t row) {
  size_t key_dim = op->scan.key_dim;
  return (Factors){exponential(row_of(op->log_decay, row)[head->index]).x,
                   row_of(op->beta, row)[head->index],
                   inverse_norm(row_of(head->keys, row), key_dim, op->epsilon),
                   inverse_norm(row_of(head->queries, row), key_dim, op->epsilon) / sqrtf(key_dim)};
}

static void delta_rule_strip(const Scan *op, const Head *head, size_t column, size_t first,
                             size_t end, const Factors *factors) {
  size_t key_dim = op->key_dim, count = op->value_dim - column;
  float *state = head->state + column * key_dim;
  Strip retrieved = read_state(state, key_dim, row_of(head->keys, first));
  for (size_t row = first; row < end; row++, factors++) {
    Strip delta = load_strip(row_of(head->values, row) + column, count);
    FOR_STRIP(v) {
      delta.vectors[v] -= retrieved.vectors[v] * (factors->decay * factors->key_scale);
      delta.vectors[v] *= factors->beta * factors->key_scale;
    }
    const float *next_key = row_of(head->keys, min_size(row + 1, end - 1));
    Strip y = update_state(state, key_dim, factors->decay, row_of(head->keys, row), delta,
                           row_of(head->queries, row), next_key, &retrieved);
    FOR_STRIP(v) y.vectors[v] *= factors->query_scale;
    store_strip(row_of(head->out, row) + column, y, count);
  }
}

static void delta_rule_head(const void *job, size_t task) {
  const GatedDelta *op = job;
  Head head = head_at(&op->scan, task);
  for (size_t first = head.first_row; first < head.end_row; first += CHUNK_TOKENS) {
    size_t end = min_size(first + CHUNK_TOKENS, head.end_row);
    Factors factors[CHUNK_TOKENS];
    for (size_t row = first; row < end; row++) factors[row - first] = factors_of(op, &head, row);
    for (size_t column = 0; column < op->scan.value_dim; column += STATE_STRIP)
      delta_rule_strip(&op->scan, &head, column, first, end, factors);
  }
}

void gated_delta(Pool *pool, const GatedDelta *op) {
  pool_run(pool, delta_rule_head, op, op->scan.slots.context_lengths.rows * op->scan.heads);
}
