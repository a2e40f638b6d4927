// Keys are taken in spans that start at fixed positions, and a masked key adds an exact zero. A
// query therefore sees the same arithmetic however its request was cut into steps.
#include "softmax.h"

#include "functions.h"
#include "tile.h"

enum { SPAN_BLOCKS = 8, SPAN = SPAN_BLOCKS * BLOCK };
_Static_assert(LENGTH * 11.4 * TOP_LEVEL < INT32_MAX && 11.4 * 11.4 > SPAN, "a span's sum fits");

// The keys from `start` that some query of a tile can see: those from `first` to `end`.
typedef struct {
  uint8_t *pages[2 * SPAN_BLOCKS];  // its own, and the next span's to fetch early
  int32_t start, first, end;
} Span;

typedef struct {
  Floats scores[TILE_ROWS][SPAN_BLOCKS];
  Levels weights[TILE_ROWS][SPAN_BLOCKS];
  Floats weight_scale, shrink;  // a lane for each row. Earlier weights are multiplied by `shrink`.
} Tile;

// For x up to 0. Exactly 1 at 0, and exactly 0 far below, where squares would be subnormal.
INLINE Floats power_of_two(Floats x) {
  const float taylor[] = {
      1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
  const int first_term = IS_SCALED ? 2 : 0;  // rounding the weights loses more than these two
  Floats shifted = x + (0x1.8p23f + 127), rest = x - (shifted - (0x1.8p23f + 127));
  Floats series = taylor[first_term];
  UNROLLED for (int i = first_term + 1; i < 7; i++) series =
      fused_multiply_add(series, rest, taylor[i]);
  return x < (IS_SCALED ? -36.f : -126.f) ? 0
                                          : series * BITS_AS(Floats, BITS_AS(Bits, shifted) << 23);
}

// Calls function(rows, vectors, at, ...) over the vectors from `first` to `end`, in wide tiles.
#define ACROSS(rows, first, end, function, ...)                                       \
  do {                                                                                \
    const int widest = tile_vectors(rows, TILE_VECTORS);                              \
    size_t at = first;                                                                \
    for (; at + widest <= end; at += widest) function(rows, widest, at, __VA_ARGS__); \
    if (widest > 2 && at + 2 <= end) function(rows, 2, at, __VA_ARGS__), at += 2;     \
    if (widest > 1 && at < end) function(rows, 1, at, __VA_ARGS__);                   \
  } while (0)

INLINE void score_blocks(int rows, int vectors, size_t block, const Attention *op,
                         const Query *queries, const Span *span, Tile *tile) {
  const size_t dim = padded_dim(op);
  Sums sums[TILE_ROWS][TILE_VECTORS], keys[TILE_VECTORS];
  FOR_TILE(r, rows, v, vectors) sums[r][v] = 0;
  ROLLED for (size_t i = 0; i < op->head_dim; i += PACK) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      keys[v] = load_stored(keys_of(span->pages[block + v]) + i * BLOCK);
      __builtin_prefetch(values_of(span->pages[block + v], dim) + i * BLOCK);
    }
    FOR_TILE(r, rows, v, vectors) {
      sums[r][v] = add_products(sums[r][v], keys[v], LOAD(Factor, queries[r].levels + i));
    }
  }
  FOR_TILE(r, rows, v, vectors) {
    Floats scale = IS_SCALED ? load(key_scales(span->pages[block + v])) : 1;
    tile->scores[r][block + v] = CONVERT(Floats, sums[r][v]) * scale * queries[r].scale;
  }
}

INLINE Ints visible_in(const Query *query, const Span *span, int block) {
  Ints key = LANE_NUMBERS + (span->start + block * BLOCK);
  return (key >= query->first_key) & (key < query->end_key);
}

// Turns scores into weights. Each stage takes all rows, so that their long chains overlap.
static void weigh(const Attention *op, size_t rows, const Query *queries, const Span *span,
                  Gathered *gathered, Tile *tile) {
  const int first = span->first / BLOCK, end = ceil_div(span->end, BLOCK);
  const bool sees_all = queries[rows - 1].first_key <= span->start + first * BLOCK &&
                        queries[0].end_key >= span->start + end * BLOCK;
  const float cap = op->softcap * LOG2_E;
  _Alignas(Floats) float falls[LANES] = {}, squares[LANES] = {};
  for (size_t r = 0; r < rows; r++) {
    Floats *scores = tile->scores[r];
    Gathered *so_far = gathered_at(op, gathered, r);
    for (int b = first; cap && b < end; b++) scores[b] = hyperbolic_tangent(scores[b] / cap) * cap;
    for (int b = first; !sees_all && b < end; b++)
      scores[b] = visible_in(queries + r, span, b) ? scores[b] : -__builtin_inff();
    Floats largest = so_far->peak;
    for (int b = first; b < end; b++) largest = larger(largest, scores[b]);
    float peak = max_lane(largest);
    falls[r] = so_far->peak - peak;
    so_far->peak = peak;
  }
  tile->shrink = power_of_two(load(falls));
  for (size_t r = 0; r < rows; r++) {
    Gathered *so_far = gathered_at(op, gathered, r);
    Floats total = so_far->total * tile->shrink[r], square = 0, peak = so_far->peak;
    for (int b = first; b < end; b++) {
      Floats weight = power_of_two(tile->scores[r][b] - peak);
      total += weight;
      // What is left in an unused slot may be a NaN.
      if (IS_SCALED) weight = weight == 0 ? 0 : weight * load(value_scales(span->pages[b]));
      square = fused_multiply_add(weight, weight, square);
      tile->scores[r][b] = weight;
    }
    so_far->total = total;
    if (IS_SCALED) squares[r] = sum_lanes(square);
  }
  Floats lengths = __builtin_elementwise_sqrt(load(squares) + TINY_SQUARE);
  Floats factors = IS_SCALED ? (float)LENGTH / lengths : 1;
  tile->weight_scale = IS_SCALED ? lengths * (1.0f / LENGTH / TOP_LEVEL) : 1;
  for (size_t r = 0; r < rows; r++)
    for (int b = first; b < end; b++)
      tile->weights[r][b] = CONVERT(Levels, rounded(tile->scores[r][b] * factors[r]));
}

INLINE void mix_values(int rows, int vectors, size_t column, const Attention *op, const Span *span,
                       const Tile *tile, Gathered *gathered) {
  const size_t dim = padded_dim(op);
  Sums sums[TILE_ROWS][TILE_VECTORS], values[TILE_VECTORS];
  FOR_TILE(r, rows, v, vectors) sums[r][v] = 0;
  for (size_t key = span->first / PACK * PACK; key < (size_t)span->end;) {
    size_t block = key / BLOCK, end = min_size(span->end, (block + 1) * BLOCK);
    size_t offset = key % BLOCK * dim + column * LANES * PACK;
    const Stored *from = values_of(span->pages[block], dim);
    const Stored *next_keys = keys_of(span->pages[SPAN_BLOCKS + block]);
    ROLLED for (; key < end; key += PACK, offset += PACK * dim) {
      UNROLLED for (int v = 0; v < vectors; v++) {
        values[v] = load_stored(from + offset + v * LANES * PACK);
        __builtin_prefetch(next_keys + offset + v * LANES * PACK);
      }
      FOR_TILE(r, rows, v, vectors) {
        Factor weight = LOAD(Factor, (const Level *)tile->weights[r] + key);
        sums[r][v] = add_products(sums[r][v], values[v], weight);
      }
    }
  }
  FOR_TILE(r, rows, v, vectors) {
    Floats *out = gathered_at(op, gathered, r)->values + column + v;
    *out = fused_multiply_add(CONVERT(Floats, sums[r][v]), tile->weight_scale[r],
                              *out * tile->shrink[r]);
  }
}

INLINE void gather_span(int rows, const Attention *op, const Query *queries, const Span *span,
                        Gathered *gathered) {
  Tile tile;
  ACROSS(rows, span->first / BLOCK, ceil_div(span->end, BLOCK), score_blocks, op, queries, span,
         &tile);
  weigh(op, rows, queries, span, gathered, &tile);
  ACROSS(rows, 0, padded_dim(op) / LANES, mix_values, op, span, &tile, gathered);
}

void gather(const Attention *op, const Pages *pages, size_t kv_head, const Query *queries,
            size_t count, int32_t start, int32_t end, Gathered *gathered) {
  for (size_t r = 0; r < count; r++) {
    Gathered *empty = gathered_at(op, gathered, r);
    empty->total = 0, empty->peak = -__FLT_MAX__;
    for (size_t v = 0; v < padded_dim(op) / LANES; v++) empty->values[v] = 0;
  }
  const int32_t end_key = queries[count - 1].end_key, last_block = (end_key - 1) / BLOCK;
  Span span;
  for (span.start = start; span.start < end && span.start < end_key; span.start += SPAN) {
    // After a head's last span, a thread most likely takes the next head's first.
    bool is_last = span.start + SPAN >= end_key && kv_head + 1 < op->kv_heads && count <= TILE_ROWS;
    for (int b = 0; b < SPAN_BLOCKS; b++) {
      size_t next = (is_last ? 0 : span.start / BLOCK + SPAN_BLOCKS) + b;
      span.pages[b] = page_of(pages, min_size(span.start / BLOCK + b, last_block), kv_head);
      span.pages[SPAN_BLOCKS + b] = page_of(pages, min_size(next, last_block), kv_head + is_last);
    }
    for (size_t r = 0; r < count; r += TILE_ROWS) {
      size_t rows = min_size(count - r, TILE_ROWS);
      span.first = __builtin_elementwise_max(queries[r].first_key - span.start, 0);
      span.end =
          __builtin_elementwise_min(queries[r + rows - 1].end_key - span.start, (int32_t)SPAN);
      if (span.first >= span.end) continue;
      WITH_CONSTANT_ROWS(rows, gather_span, op, queries + r, &span, gathered_at(op, gathered, r));
    }
  }
}

void merge(const Attention *op, Gathered *earlier, const Gathered *later) {
  float peak = later->peak > earlier->peak ? later->peak : earlier->peak;
  Floats first = power_of_two(earlier->peak - peak), second = power_of_two(later->peak - peak);
  earlier->peak = peak;
  earlier->total = earlier->total * first + later->total * second;
  for (size_t v = 0; v < padded_dim(op) / LANES; v++)
    earlier->values[v] = earlier->values[v] * first + later->values[v] * second;
}
