// W8A8: rotated int8 weights with one scale for each output, and int8 activations.
#include "integer.h"

enum { ZERO_POINT = 128 };

typedef struct {
  Ints quads[GROUP / QUAD][PANEL_VECTORS];  // a lane: four inputs' weights, plus ZERO_POINT
} WeightGroup;

typedef struct {
  Floats scales[PANEL_VECTORS];
  WeightGroup groups[];
} Panel;

#ifdef UNSIGNED_WEIGHTS

#include "span_gemm.h"

#else

// With no byte dot product, each half of a lane sums 16 products in 16 bits. They fit, since the
// builder holds those weights to an L2 norm of WEIGHT_NORM, and the activations get the rest.
enum { SUBGROUP = 32, WEIGHT_NORM = 208, NORM_OF_ROUNDING = 2, UNPACKS = false };
enum { INPUT_NORM = INT16_MAX / WEIGHT_NORM - NORM_OF_ROUNDING, SHARES = 4096 };

typedef uint16_t Pair __attribute__((ext_vector_type(2)));
typedef int32_t IntPair __attribute__((ext_vector_type(2)));

typedef struct {
  float scale;
  // For each half: what its sum starts from, and its own scale in units of `scale`.
  Pair zero_point_terms, shares;
} InputHeader;

// The least scale that each half may have. A pair's sum must fit in a byte too, or its product with
// unsigned weights would saturate.
INLINE FloatPair least_scales(Floats a, Floats b) {
  const Ints singles = absmax_update(absmax_update(0, a), b);
  const Ints largest =
      absmax_update(absmax_update(singles, a + a.s1032547698badcfe), b + b.s1032547698badcfe);
  const FloatPair norms = __builtin_elementwise_sqrt(BY_HALF(PLUS, a * a + b * b));
  const FloatPair peaks = BITS_AS(FloatPair, BY_HALF(__builtin_elementwise_max, largest));
  return LARGER(peaks * (1.0f / INT8_MAX), norms * (1.0f / INPUT_NORM));
}

INLINE InputHeader quantize_subgroup(int8_t *quants, const float *x) {
  const Floats a = load(x), b = load(x + LANES);
  const FloatPair least = least_scales(a, b);
  const float scale = (least.x + least.y) * (1.0f / SHARES);
  // No NaN reaches the conversion.
  const FloatPair wanted = least * inverse_scale(scale);
  const IntPair shares = CONVERT(IntPair, wanted > 0 ? wanted : 0) + 1;
  const Floats inverses = (inverse_scale(scale) / CONVERT(FloatPair, shares)).xxyyxxyyxxyyxxyy;
  const Ints totals =
      round_to_bytes(quants, a * inverses) + round_to_bytes(quants + LANES, b * inverses);
  // The sums wrap around on the way, and end within range.
  return (InputHeader){scale, CONVERT(Pair, BY_HALF(PLUS, totals) * -ZERO_POINT),
                       CONVERT(Pair, shares)};
}

INLINE Ints step_weights(const WeightGroup *group, size_t step, int v) {
  return group->quads[step][v];
}

INLINE Ints init_sum(InputHeader input) { return BITS_AS(int32_t, input.zero_point_terms); }
#define accumulate dot_byte_pairs

INLINE Ints finish_sum(Ints halves, Ints, InputHeader input) {
  return dot_words(0, halves, BITS_AS(int32_t, input.shares));
}

INLINE Ints header_of(const WeightGroup *, int) { return 0; }
INLINE Floats scales_of(Ints) { return 1; }

#include "grouped_gemm.h"

static void gemm(const Linear *op, Block *block) {
  const Panel *panel = (const Panel *)block->panel;
  multiply(op, panel->groups, block);
  for (size_t r = 0; r < block->rows; r++)
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) block->products[r][v] *= panel->scales[v];
}

#endif

static size_t panel_bytes(size_t inputs) {
  return sizeof(Panel) + ceil_div(inputs, GROUP) * sizeof(WeightGroup);
}

static void dequantize_row(const uint8_t *bytes, size_t inputs, size_t column, float *out) {
  const Panel *panel = (const Panel *)bytes;
  const float scale = ((const float *)panel->scales)[column];
  const uint8_t *quads = (const uint8_t *)panel->groups + column * QUAD;
  for (size_t i = 0; i < inputs; i++)
    out[i] = (quads[i / QUAD * QUAD * PANEL + i % QUAD] - ZERO_POINT) * scale;
}

const WeightFormat FORMAT_INT8 = {ROWS_AT_ONCE, panel_bytes, quantize_inputs, gemm, dequantize_row};
