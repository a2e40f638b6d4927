// W4A8: int4 weights with a scale and a zero point for every group, and int8 activations.
#include "format.h"

enum { QUAD = 4, OCTET = 8, LOWEST_EXPONENT = 100 };

typedef struct {
  // The high 12 bits are a bfloat16 scale, less LOWEST_EXPONENT. The low 4 are the zero point.
  Halves headers[PANEL_VECTORS];
  // Each lane has four inputs' weights in its low nibbles, and the next four in its high nibbles.
  Bits octets[GROUP / OCTET][PANEL_VECTORS];
} WeightGroup;

typedef int8_t Quant;
typedef Quant Quants __attribute__((ext_vector_type(LANES)));
enum { QMAX = INT8_MAX };

#define SCALE_BITS(header) ((header >> 4 << 16) + (LOWEST_EXPONENT << 23))

INLINE Floats scales_of(const WeightGroup *group, int v) {
  return BITS_AS(Floats, SCALE_BITS(CONVERT(Ints, group->headers[v])));
}

INLINE Ints step_weights(const WeightGroup *group, size_t step, int v) {
  return BITS_AS(Ints, group->octets[step / 2][v] >> (step % 2 * 4) & 0x0f0f0f0f);
}

INLINE Quants in_step_order(Quants x) { return x; }
INLINE int32_t zero_point_term(int32_t total) { return (uint16_t)-total; }

INLINE Ints subtract_zero_points(Ints sum, const WeightGroup *group, int v, int32_t offset) {
  return dot_words(sum, CONVERT(Ints, group->headers[v]) & 15, offset);
}

INLINE Ints init_sum(const WeightGroup *, int, int32_t) { return 0; }

#ifdef UNSIGNED_WEIGHTS

enum { SUBGROUP = 64 };
#define accumulate dot_bytes
#define finish_sum subtract_zero_points

#else

enum { SUBGROUP = 32 };  // the longest whose sums fit in 16 bits
#define accumulate dot_nibbles

INLINE Ints finish_sum(Ints halves, const WeightGroup *group, int v, int32_t offset) {
  return subtract_zero_points(dot_words(0, halves, 0x10001), group, v, offset);
}

#endif

#include "integer.h"

static void dequantize_row(const uint8_t *panel, size_t inputs, size_t column, float *out) {
  for (size_t i = 0; i < inputs; i++) {
    const WeightGroup *group = (const WeightGroup *)panel + i / GROUP;
    const uint8_t *octet = (const uint8_t *)group->octets[i % GROUP / OCTET] + column * QUAD;
    int32_t header = ((const uint16_t *)group->headers)[column];
    int32_t quant = octet[i % QUAD] >> (i % OCTET / QUAD * 4) & 15;
    out[i] = (quant - (header & 15)) * BITS_AS(float, SCALE_BITS(header));
  }
}

const WeightFormat FORMAT_INT4 = {panel_bytes, quantize_inputs, gemm, dequantize_row};
