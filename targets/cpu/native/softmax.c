// KV tiles start at fixed positions, and a masked key adds an exact zero. So a query gets the same
// arithmetic however its prefill was chunked.
#include "softmax.h"

#include "functions.h"
#include "tile.h"

enum { KV_BLOCKS = 8, KV_TILE = KV_BLOCKS * BLOCK };
// The square root of KV_TILE is below 11.4.
_Static_assert(QNORM * 114ll * QMAX / 10 < INT32_MAX && 114 * 114 > 100 * KV_TILE,
               "sums fit int32");

// KV_TILE keys from `start`. Only those from `first` to `end` are unmasked for some query.
typedef struct {
  uint8_t *pages[2 * KV_BLOCKS];  // its own, then the next tile's to prefetch
  int32_t start, first, end;
} KvTile;

typedef struct {
  Floats scores[TILE_ROWS][KV_BLOCKS];
  Quants probs[TILE_ROWS][KV_BLOCKS];
  Floats prob_scale, rescale;  // a lane for each row; `rescale` is exp2(old max - new max)
} ScoreTile;

// For x up to 0. Exactly 1 at 0, and exactly 0 far below, where squares would be subnormal.
INLINE Floats vexp2(Floats x) {
  const int degree = QUANTIZED ? 4 : 6;  // quantization loses more than the last two terms
  return x < (QUANTIZED ? -36.f : -126.f) ? 0 : power_of_two(x, EXP2_TAYLOR, degree);
}

// Calls function(rows, vectors, at, ...) over the vectors from `first` to `end`, in wide tiles.
#define FOR_EACH_TILE(rows, first, end, function, ...)                                \
  do {                                                                                \
    const int widest = tile_vectors(rows, TILE_VECTORS);                              \
    size_t at = first;                                                                \
    for (; at + widest <= end; at += widest) function(rows, widest, at, __VA_ARGS__); \
    if (widest > 2 && at + 2 <= end) function(rows, 2, at, __VA_ARGS__), at += 2;     \
    if (widest > 1 && at < end) function(rows, 1, at, __VA_ARGS__);                   \
  } while (0)

INLINE void gemm_qk(int rows, int vectors, size_t block, const Attention *op, const Query *queries,
                    const KvTile *kv, ScoreTile *tile) {
  const size_t dim = padded_dim(op);
  Sums sums[TILE_ROWS][TILE_VECTORS], keys[TILE_VECTORS];
  FOR_TILE(r, rows, v, vectors) sums[r][v] = 0;
  ROLLED for (size_t i = 0; i < op->head_dim; i += PACK) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      keys[v] = load_kv(keys_of(kv->pages[block + v]) + i * BLOCK);
      __builtin_prefetch(values_of(kv->pages[block + v], dim) + i * BLOCK);
    }
    FOR_TILE(r, rows, v, vectors) {
      sums[r][v] = add_products(sums[r][v], keys[v], LOAD(Packed, queries[r].quants + i));
    }
  }
  FOR_TILE(r, rows, v, vectors) {
    Floats scale = QUANTIZED ? load(key_scales(kv->pages[block + v])) : 1;
    tile->scores[r][block + v] = CONVERT(Floats, sums[r][v]) * scale * queries[r].scale;
  }
}

INLINE Ints mask_of(const Query *query, const KvTile *kv, int block) {
  Ints key = LANE_NUMBERS + (kv->start + block * BLOCK);
  return (key >= query->first_key) & (key < query->end_key);
}

// The table's entries from `column` on. Past either end, its nearest entry repeats.
INLINE Floats load_clamped(const float *table, int64_t columns, int64_t column) {
  if (column >= 0 && column + LANES <= columns) return load(table + column);
  if (column + LANES <= 0) return table[0];
  if (column >= columns) return table[columns - 1];
  Floats entries;
  for (int64_t i = 0, at = column; i < LANES; i++, at++)
    entries[i] = table[at < 0 ? 0 : at < columns ? at : columns - 1];
  return entries;
}

// Adds what depends on how far each key is from the query. It is not inlined, so that plain
// attention's loop stays small.
__attribute__((noinline)) static void add_biases(const Attention *op, const Query *query,
                                                 const KvTile *kv, Floats *scores) {
  const int64_t columns = 2 * op->reach + 1;
  for (int b = kv->first / BLOCK; b * BLOCK < kv->end; b++) {
    int32_t offset = kv->start + b * BLOCK - query->position;
    if (op->slopes)
      scores[b] += CONVERT(Floats, LANE_NUMBERS + offset) * (op->slopes[query->head] * LOG2_E);
    if (op->position_bias) {
      const float *table = op->position_bias + query->head * columns;
      scores[b] += load_clamped(table, columns, (int64_t)op->reach + offset) * LOG2_E;
    }
  }
}

// Turns scores into probabilities. Each stage takes all rows, to hide the latency of its chain.
static void softmax_step(const Attention *op, size_t rows, const Query *queries, const KvTile *kv,
                         SoftmaxState *states, ScoreTile *tile) {
  const int first = kv->first / BLOCK, end = ceil_div(kv->end, BLOCK);
  const bool unmasked = queries[rows - 1].first_key <= kv->start + first * BLOCK &&
                        queries[0].end_key >= kv->start + end * BLOCK;
  const float cap = op->softcap * LOG2_E;
  const bool biased = op->slopes || op->position_bias;
  _Alignas(Floats) float max_deltas[LANES] = {}, squares[LANES] = {};
  for (size_t r = 0; r < rows; r++) {
    Floats *scores = tile->scores[r];
    SoftmaxState *state = state_at(op, states, r);
    for (int b = first; cap && b < end; b++) scores[b] = hyperbolic_tangent(scores[b] / cap) * cap;
    if (biased) add_biases(op, queries + r, kv, scores);
    for (int b = first; !unmasked && b < end; b++)
      scores[b] = mask_of(queries + r, kv, b) ? scores[b] : -__builtin_inff();
    Floats largest = state->max;
    for (int b = first; b < end; b++) largest = max_of(largest, scores[b]);
    float max = max_lane(largest);
    max_deltas[r] = state->max - max;
    state->max = max;
  }
  tile->rescale = vexp2(load(max_deltas));
  for (size_t r = 0; r < rows; r++) {
    SoftmaxState *state = state_at(op, states, r);
    Floats sum = state->sum * tile->rescale[r], square = 0, max = state->max;
    for (int b = first; b < end; b++) {
      Floats prob = vexp2(tile->scores[r][b] - max);
      sum += prob;
      // An unused slot of the cache may hold a NaN.
      if (QUANTIZED) prob = prob == 0 ? 0 : prob * load(value_scales(kv->pages[b]));
      square = fused_multiply_add(prob, prob, square);
      tile->scores[r][b] = prob;
    }
    state->sum = sum;
    if (QUANTIZED) squares[r] = sum_lanes(square);
  }
  Floats norms = __builtin_elementwise_sqrt(load(squares) + NORM_EPSILON);
  Floats factors = QUANTIZED ? (float)QNORM / norms : 1;
  tile->prob_scale = QUANTIZED ? norms * (1.0f / QNORM / QMAX) : 1;
  for (size_t r = 0; r < rows; r++)
    for (int b = first; b < end; b++)
      tile->probs[r][b] = CONVERT(Quants, rounded(tile->scores[r][b] * factors[r]));
}

INLINE void gemm_pv(int rows, int vectors, size_t column, const Attention *op, const KvTile *kv,
                    const ScoreTile *tile, SoftmaxState *states) {
  const size_t dim = padded_dim(op);
  Sums sums[TILE_ROWS][TILE_VECTORS], values[TILE_VECTORS];
  FOR_TILE(r, rows, v, vectors) sums[r][v] = 0;
  for (size_t key = kv->first / PACK * PACK; key < (size_t)kv->end;) {
    size_t block = key / BLOCK, end = min_size(kv->end, (block + 1) * BLOCK);
    size_t offset = key % BLOCK * dim + column * LANES * PACK;
    const KvType *from = values_of(kv->pages[block], dim);
    const KvType *next_keys = keys_of(kv->pages[KV_BLOCKS + block]);
    ROLLED for (; key < end; key += PACK, offset += PACK * dim) {
      UNROLLED for (int v = 0; v < vectors; v++) {
        values[v] = load_kv(from + offset + v * LANES * PACK);
        __builtin_prefetch(next_keys + offset + v * LANES * PACK);
      }
      FOR_TILE(r, rows, v, vectors) {
        Packed prob = LOAD(Packed, (const Quant *)tile->probs[r] + key);
        sums[r][v] = add_products(sums[r][v], values[v], prob);
      }
    }
  }
  FOR_TILE(r, rows, v, vectors) {
    Floats *out = state_at(op, states, r)->values + column + v;
    *out = fused_multiply_add(CONVERT(Floats, sums[r][v]), tile->prob_scale[r],
                              *out * tile->rescale[r]);
  }
}

INLINE void attend_tile(int rows, const Attention *op, const Query *queries, const KvTile *kv,
                        SoftmaxState *states) {
  ScoreTile tile;
  FOR_EACH_TILE(rows, kv->first / BLOCK, ceil_div(kv->end, BLOCK), gemm_qk, op, queries, kv, &tile);
  softmax_step(op, rows, queries, kv, states, &tile);
  FOR_EACH_TILE(rows, 0, padded_dim(op) / LANES, gemm_pv, op, kv, &tile, states);
}

void online_softmax(const Attention *op, const Pages *pages, size_t kv_head, const Query *queries,
                    size_t count, int32_t start, int32_t end, SoftmaxState *states) {
  for (size_t r = 0; r < count; r++) {
    SoftmaxState *empty = state_at(op, states, r);
    empty->sum = 0, empty->max = -__FLT_MAX__;
    for (size_t v = 0; v < padded_dim(op) / LANES; v++) empty->values[v] = 0;
  }
  const int32_t end_key = queries[count - 1].end_key, last_block = (end_key - 1) / BLOCK;
  KvTile kv;
  for (kv.start = start; kv.start < end && kv.start < end_key; kv.start += KV_TILE) {
    // After a head's last tile, a thread most likely takes the next head's first.
    bool is_last =
        kv.start + KV_TILE >= end_key && kv_head + 1 < op->kv_heads && count <= TILE_ROWS;
    for (int b = 0; b < KV_BLOCKS; b++) {
      size_t next = (is_last ? 0 : kv.start / BLOCK + KV_BLOCKS) + b;
      kv.pages[b] = page_of(pages, min_size(kv.start / BLOCK + b, last_block), kv_head);
      kv.pages[KV_BLOCKS + b] = page_of(pages, min_size(next, last_block), kv_head + is_last);
    }
    for (size_t r = 0; r < count; r += TILE_ROWS) {
      size_t rows = min_size(count - r, TILE_ROWS);
      kv.first = __builtin_elementwise_max(queries[r].first_key - kv.start, 0);
      kv.end =
          __builtin_elementwise_min(queries[r + rows - 1].end_key - kv.start, (int32_t)KV_TILE);
      if (kv.first >= kv.end) continue;
      WITH_CONSTANT_ROWS(rows, attend_tile, op, queries + r, &kv, state_at(op, states, r));
    }
  }
}

void merge_states(const Attention *op, SoftmaxState *earlier, const SoftmaxState *later) {
  float max = later->max > earlier->max ? later->max : earlier->max;
  Floats first = vexp2(earlier->max - max), second = vexp2(later->max - max);
  earlier->max = max;
  earlier->sum = earlier->sum * first + later->sum * second;
  for (size_t v = 0; v < padded_dim(op) / LANES; v++)
    earlier->values[v] = earlier->values[v] * first + later->values[v] * second;
}
