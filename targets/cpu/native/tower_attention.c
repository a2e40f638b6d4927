// Attention in 8 bits, for a vision tower's long segments, where every query sees every key.
// Keys are centred and rotated, as in SageAttention, and values are centred within each tile.
// A lane holds a query, so the softmax needs no horizontal sums, and keys are not transposed.
#include "formats/integer.h"
#include "functions.h"
#include "page.h"

#ifndef UNSIGNED_WEIGHTS

bool suits_tower_attention(const EncoderAttention *, size_t) { return false; }
void tower_attention(Pool *, const EncoderAttention *, size_t, size_t) {}

#else

enum {
  KEYS = 128,  // in a tile
  WIDEST_HEAD = 128,
  SAMPLED_KEYS = 16,
  PREFETCH_ROWS = 8,
  ROWS = FEW_REGISTERS ? 4 : 8,  // of a register tile: keys, or columns of the values
  VECTORS = FEW_REGISTERS ? 1 : 2,
  QUERIES = VECTORS * LANES,  // in a task
  QUERY_ZERO_POINT = UNSIGNED_WEIGHTS ? 128 : 0,
  HIGHEST_PROB = UNSIGNED_WEIGHTS ? UINT8_MAX : INT8_MAX,
};

_Static_assert(KEYS <= 128, "a ragged tile fits the scratch");

// One head's keys and values for KEYS tokens. A short tile repeats its last key, with no value.
typedef struct {
  float *key_scales;
  int32_t *zero_point_terms;
  float *value_scales, *value_means;  // of each column
  int32_t *keys;                      // [KEYS][dim / QUAD]
  int32_t *values;                    // [KEYS / QUAD][dim]
} Tile;

typedef struct {
  const Attention *op;
  size_t first_row, rows;
  uint8_t *tiles;  // [kv_heads][tiles]
} Segment;

// The scratch has 4 * (dim + 4) bytes or more for each head of each row, in whole blocks of rows.
// That is enough, even for a segment that is one row longer than a tile.
INLINE size_t kv_tile_bytes(size_t dim) { return 2 * ((KEYS + dim) * sizeof(float) + KEYS * dim); }

INLINE Tile tile_at(const Segment *segment, size_t index) {
  const size_t dim = padded_dim(segment->op);
  float *scales = (float *)(segment->tiles + index * kv_tile_bytes(dim)),
        *columns = scales + 2 * KEYS;
  int32_t *keys = (int32_t *)(columns + 2 * dim);
  return (Tile){scales, (int32_t *)scales + KEYS, columns, columns + dim,
                keys,   keys + KEYS * dim / QUAD};
}

// The rows are too far apart for the hardware prefetcher.
INLINE void prefetch_head(const Attention *op, View x, size_t row, size_t head) {
  for (size_t i = 0; i < op->head_dim; i += LANES)
    __builtin_prefetch(row_of(x, row) + head * op->head_dim + i);
}

INLINE Bits join_bytes(const Ints four[QUAD]) {
  Bits joined = 0;
  UNROLLED for (int i = 0; i < QUAD; i++) joined |= BITS_AS(Bits, four[i]) << 8 * i;
  return joined;
}

// Rounds a query or a key, less `centre`. Gives its scale, and in `total` the sum of its bytes.
static float quantize_head(const Attention *op, const float *x, const Floats *centre,
                           int32_t *quads, int32_t *total) {
  const size_t vectors = padded_dim(op) / LANES;
  Floats head[WIDEST_HEAD / LANES];
  for (size_t v = 0; v < vectors; v++)
    head[v] = load_up_to(x + v * LANES, op->head_dim - v * LANES) - centre[v];
  rotate_span((float *)head, (float *)head, NULL, 0, op->head_dim);
  Ints largest = 0, totals = 0;
  for (size_t v = 0; v < vectors; v++) largest = absmax_update(largest, head[v]);
  const float scale = absmax_reduce(largest) * (1.0f / INT8_MAX), inverse = inverse_scale(scale);
  for (size_t v = 0; v < vectors; v++)
    totals += round_to_bytes((int8_t *)quads + v * LANES, head[v] * inverse);
  *total = __builtin_reduce_add(totals);
  return scale;
}

static void store_keys(const Segment *segment, size_t head, size_t first, size_t count, Tile tile) {
  const Attention *op = segment->op;
  const size_t dim = op->head_dim;
  _Alignas(Floats) float buffer[WIDEST_HEAD];
  // Any centre shifts a query's scores alike, so a sample's mean will do.
  Floats centre[WIDEST_HEAD / LANES] = {};
  for (size_t sample = 0; sample < SAMPLED_KEYS; sample++) {
    size_t row = segment->first_row + (segment->rows - 1) * sample / (SAMPLED_KEYS - 1);
    const float *key = prepared_head(op, op->k, row, head, op->kv_heads + head, buffer);
    for (size_t i = 0; i < dim; i += LANES)
      centre[i / LANES] += load_up_to(key + i, dim - i) * (1.0f / SAMPLED_KEYS);
  }
  for (size_t key = 0; key < KEYS; key++) {
    const size_t row = first + min_size(key, count - 1);
    prefetch_head(op, op->k, first + min_size(key + PREFETCH_ROWS, count - 1), head);
    prefetch_head(op, op->v, row, head);
    const float *x = prepared_head(op, op->k, row, head, op->kv_heads + head, buffer);
    int32_t *quads = tile.keys + key * padded_dim(op) / QUAD, total;
    tile.key_scales[key] = quantize_head(op, x, centre, quads, &total);
    tile.zero_point_terms[key] = -QUERY_ZERO_POINT * total;
  }
}

static void store_values(const Attention *op, size_t head, size_t first, size_t count, Tile tile) {
  for (size_t i = 0; i < op->head_dim; i += LANES) {
    Floats values[KEYS], mean = 0;
    for (size_t key = 0; key < count; key++) {
      const float *value = row_of(op->v, first + key) + head * op->head_dim;
      mean += values[key] = load_up_to(value + i, op->head_dim - i);
    }
    mean /= (float)count;
    Ints largest = BITS_AS(int32_t, 1e-18f);
    for (size_t key = 0; key < KEYS; key++) {
      values[key] = key < count ? values[key] - mean : 0;
      largest = absmax_update(largest, values[key]);
    }
    const Floats scales = BITS_AS(Floats, largest) * (1.0f / INT8_MAX), inverses = 1 / scales;
    store(tile.value_means + i, mean);
    store(tile.value_scales + i, scales);
    for (size_t key = 0; key < KEYS; key += QUAD) {
      Ints four[QUAD];
      UNROLLED for (int j = 0; j < QUAD; j++) {
        four[j] = round_to_int(values[key + j] * inverses) & UINT8_MAX;
      }
      const Bits quads = join_bytes(four);
      memcpy(tile.values + key / QUAD * padded_dim(op) + i, &quads, sizeof quads);
    }
  }
}

static void store_tile(const void *job, size_t index) {
  const Segment *segment = job;
  const size_t tiles = ceil_div(segment->rows, KEYS), start = index % tiles * KEYS;
  const size_t first = segment->first_row + start, count = min_size(segment->rows - start, KEYS);
  store_keys(segment, index / tiles, first, count, tile_at(segment, index));
  store_values(segment->op, index / tiles, first, count, tile_at(segment, index));
}

// A task's queries, and their online softmax. The scores are in base 2.
typedef struct {
  Ints quads[WIDEST_HEAD / QUAD][VECTORS];
  Floats scales[VECTORS], max[VECTORS], sum[VECTORS];
  Floats out[WIDEST_HEAD][VECTORS];
} Queries;

// One tile's probabilities, in units of its own largest, which keeps the most of their 8 bits.
typedef struct {
  Floats scores[KEYS][VECTORS], max[VECTORS];  // before the queries' scales
  Ints quads[KEYS / QUAD][VECTORS];
  Floats unit[VECTORS], sum[VECTORS], rescale[VECTORS];
} Probs;

INLINE void add_byte_products(Ints sums[ROWS][VECTORS], const Ints lanes[][VECTORS], size_t steps,
                              const int32_t *x, size_t row_stride, size_t step_stride) {
  ROLLED for (size_t step = 0; step < steps; step++, x += step_stride) {
    FOR_TILE(r, ROWS, v, VECTORS)
    sums[r][v] = dot_bytes(sums[r][v], lanes[step][v], x[r * row_stride]);
  }
}

static void score(const Attention *op, const Queries *queries, Tile tile, size_t count,
                  Probs *probs) {
  const size_t stride = padded_dim(op) / QUAD, steps = ceil_div(op->head_dim, QUAD);
  Floats max[VECTORS];
  UNROLLED for (int v = 0; v < VECTORS; v++) max[v] = -__FLT_MAX__;
  for (size_t key = 0; key < count; key += ROWS) {
    Ints sums[ROWS][VECTORS];
    FOR_TILE(r, ROWS, v, VECTORS) sums[r][v] = tile.zero_point_terms[key + r];
    add_byte_products(sums, queries->quads, steps, tile.keys + key * stride, stride, 1);
    FOR_TILE(r, ROWS, v, VECTORS) {
      probs->scores[key + r][v] = CONVERT(Floats, sums[r][v]) * tile.key_scales[key + r];
      max[v] = max_of(max[v], probs->scores[key + r][v]);
    }
  }
  memcpy(probs->max, max, sizeof max);
}

// HIGHEST_PROB * exp2(x), for x up to 0. Its error of 0.2% is less than the rounding that follows.
INLINE Floats prob_levels(Floats x) {
  const float terms[] = {HIGHEST_PROB, 0.70294f * HIGHEST_PROB, 0.23986f * HIGHEST_PROB};
  return power_of_two(max_of(-64, x), terms, 2);
}

static void softmax(Queries *queries, size_t count, Probs *probs) {
  for (int v = 0; v < VECTORS; v++) {
    const Floats scale = queries->scales[v], top = probs->max[v];
    // Of the unrounded levels: what rounds to zero then still gets the mean of the tile's values.
    Floats sum = 0;
    for (size_t key = 0; key < count; key += QUAD) {
      Ints four[QUAD];
      Floats part = 0;
      UNROLLED for (size_t i = 0; i < QUAD; i++) {
        const Floats levels = prob_levels((probs->scores[key + i][v] - top) * scale);
        if (__builtin_expect(key + i < count, 1)) part = i ? part + levels : levels;
        four[i] = round_to_int(levels);
      }
      sum += part;
      probs->quads[key / QUAD][v] = BITS_AS(Ints, join_bytes(four));
    }
    const Floats max = max_of(queries->max[v], top * scale);
    probs->rescale[v] = exponential((queries->max[v] - max) / LOG2_E);
    probs->unit[v] = exponential((top * scale - max) / LOG2_E);
    probs->sum[v] = sum;
    queries->sum[v] = queries->sum[v] * probs->rescale[v] + sum * probs->unit[v];
    queries->max[v] = max;
  }
}

static void add_values(const Attention *op, Queries *queries, Tile tile, size_t count,
                       const Probs *probs) {
  for (size_t column = 0; column < op->head_dim; column += ROWS) {
    Ints sums[ROWS][VECTORS] = {};
    add_byte_products(sums, probs->quads, ceil_div(count, QUAD), tile.values + column, 1,
                      padded_dim(op));
    FOR_TILE(r, ROWS, v, VECTORS) {
      const Floats part =
          fused_multiply_add(CONVERT(Floats, sums[r][v]), tile.value_scales[column + r],
                             probs->sum[v] * tile.value_means[column + r]);
      Floats *out = &queries->out[column + r][v];
      *out = fused_multiply_add(part, probs->unit[v], *out * probs->rescale[v]);
    }
  }
}

// A short task repeats its last query.
static void read_queries(const Attention *op, size_t head, size_t first, size_t count,
                         Queries *queries) {
  static const Floats origin[WIDEST_HEAD / LANES];
  for (size_t r = 0; r < count; r++) prefetch_head(op, op->q, first + r, head);
  for (size_t r = 0; r < QUERIES; r++) {
    const size_t row = first + min_size(r, count - 1), kv_head = head * op->kv_heads / op->heads;
    _Alignas(Floats) float buffer[WIDEST_HEAD];
    int32_t quads[WIDEST_HEAD / QUAD], total;
    const float *q = prepared_head(op, op->q, row, head, kv_head, buffer);
    ((float *)queries->scales)[r] =
        quantize_head(op, q, origin, quads, &total) * op->scale * LOG2_E;
    for (size_t i = 0; i < ceil_div(op->head_dim, QUAD); i++)
      ((uint32_t *)queries->quads[i])[r] = quads[i] ^ QUERY_ZERO_POINT * 0x01010101u;
    prefetch_head(op, op->out, row, head);
  }
  for (int v = 0; v < VECTORS; v++) queries->max[v] = -__FLT_MAX__, queries->sum[v] = 0;
  memset(queries->out, 0, padded_dim(op) * sizeof *queries->out);
}

static void attend(const void *job, size_t index) {
  const Segment *segment = job;
  const Attention *op = segment->op;
  const size_t tasks = ceil_div(segment->rows, QUERIES), tiles = ceil_div(segment->rows, KEYS);
  const size_t head = index / tasks, start = index % tasks * QUERIES;
  const size_t first = segment->first_row + start, count = min_size(segment->rows - start, QUERIES);
  Queries queries;
  Probs probs;
  read_queries(op, head, first, count, &queries);
  for (size_t i = 0; i < tiles; i++) {
    const Tile tile = tile_at(segment, head * op->kv_heads / op->heads * tiles + i);
    const size_t keys = min_size(segment->rows - i * KEYS, KEYS);
    score(op, &queries, tile, keys, &probs);
    softmax(&queries, keys, &probs);
    add_values(op, &queries, tile, keys, &probs);
  }
  for (size_t column = 0; column < op->head_dim; column++)
    for (int v = 0; v < VECTORS; v++) queries.out[column][v] /= queries.sum[v];
  for (size_t r = 0; r < count; r++) {
    float *out = row_of(op->out, first + r) + head * op->head_dim;
    for (size_t column = 0; column < op->head_dim; column++)
      out[column] = ((const float *)queries.out[column])[r];
  }
}

bool suits_tower_attention(const EncoderAttention *op, size_t rows) {
  return op->in_bytes && rows >= KEYS && op->attention.head_dim <= WIDEST_HEAD;
}

void tower_attention(Pool *pool, const EncoderAttention *encoder, size_t first_row, size_t rows) {
  const Attention *op = &encoder->attention;
  const Segment segment = {op, first_row, rows, encoder->scratch};
  pool_run(pool, store_tile, &segment, op->kv_heads * ceil_div(rows, KEYS));
  pool_run(pool, attend, &segment, op->heads * ceil_div(rows, QUERIES));
}

#endif
