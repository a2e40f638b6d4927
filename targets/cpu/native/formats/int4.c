// W4A8: int4 weights with a scale and a zero point for every group, and int8 activations.
#include "integer.h"

enum { OCTET = 8, LOWEST_EXPONENT = 100, HIGHEST_LEVEL = 15, SUBGROUP = GROUP, UNPACKS = true };

typedef struct {
  // The high 12 bits are a bfloat16 scale, less LOWEST_EXPONENT. The low 4 are the zero point.
  Halves headers[PANEL_VECTORS];
  // Each lane has four inputs' weights in its low nibbles, and the next four in its high nibbles.
  Bits octets[GROUP / OCTET][PANEL_VECTORS];
} WeightGroup;

#define SCALE_BITS(header) ((header >> 4 << 16) + (LOWEST_EXPONENT << 23))

INLINE Ints header_of(const WeightGroup *group, int v) { return CONVERT(Ints, group->headers[v]); }
INLINE Floats scales_of(Ints header) { return BITS_AS(Floats, SCALE_BITS(header)); }

INLINE Ints step_weights(const WeightGroup *group, size_t step, int v) {
  return BITS_AS(Ints, group->octets[step / 2][v] >> (step % 2 * 4) & 0x0f0f0f0f);
}

typedef struct {
  float scale;
  int32_t negated_total;  // in its low 16 bits
} InputHeader;

INLINE Ints init_sum(InputHeader) { return 0; }

INLINE Ints subtract_zero_points(Ints sum, Ints header, InputHeader input) {
  return dot_words(sum, header & 15, input.negated_total);
}

INLINE float scale_by_absmax(const Floats x[GROUP / LANES]) {
  Ints largest = 0;
  UNROLLED for (int v = 0; v < GROUP / LANES; v++) largest = absmax_update(largest, x[v]);
  return absmax_reduce(largest) * (1.0f / INT8_MAX);
}

#ifdef UNSIGNED_WEIGHTS

#define input_scale scale_by_absmax
#define accumulate dot_bytes
#define finish_sum subtract_zero_points

#else

// Each half of a lane sums 32 products in 16 bits. They fit if the activations' magnitudes add up
// to no more than this, before each is rounded by up to a half.
enum { INPUT_TOTAL = INT16_MAX / HIGHEST_LEVEL - GROUP / 4 };

INLINE float input_scale(const Floats x[GROUP / LANES]) {
  Floats magnitudes = 0;
  UNROLLED for (int v = 0; v < GROUP / LANES; v++) magnitudes += __builtin_elementwise_abs(x[v]);
  const FloatPair totals = BY_HALF(PLUS, magnitudes) * (1.0f / INPUT_TOTAL);
  return LARGER(scale_by_absmax(x), LARGER(totals.x, totals.y));
}

#define accumulate dot_byte_pairs

INLINE Ints finish_sum(Ints halves, Ints header, InputHeader input) {
  return subtract_zero_points(dot_words(0, halves, 0x10001), header, input);
}

#endif

INLINE InputHeader quantize_subgroup(int8_t *quants, const float *x) {
  Floats values[GROUP / LANES];
  memcpy(values, x, sizeof values);
  const float scale = input_scale(values);
  Ints totals = 0;
  UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
    totals += round_to_bytes(quants + v * LANES, values[v] * inverse_scale(scale));
  }
  return (InputHeader){scale, (uint16_t)-__builtin_reduce_add(totals)};
}

#include "grouped_gemm.h"

static void gemm(const Linear *op, Block *block) {
  multiply(op, (const WeightGroup *)block->panel, block);
}

static size_t panel_bytes(size_t inputs) { return ceil_div(inputs, GROUP) * sizeof(WeightGroup); }

static void dequantize_row(const uint8_t *panel, size_t inputs, size_t column, float *out) {
  for (size_t i = 0; i < inputs; i++) {
    const WeightGroup *group = (const WeightGroup *)panel + i / GROUP;
    const uint8_t *octet = (const uint8_t *)group->octets[i % GROUP / OCTET] + column * QUAD;
    int32_t header = ((const uint16_t *)group->headers)[column];
    int32_t quant = octet[i % QUAD] >> (i % OCTET / QUAD * 4) & 15;
    out[i] = (quant - (header & 15)) * BITS_AS(float, SCALE_BITS(header));
  }
}

const WeightFormat FORMAT_INT4 = {ROWS_AT_ONCE, panel_bytes, quantize_inputs, gemm, dequantize_row};
