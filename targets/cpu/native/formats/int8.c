// int8 weights. Activations are int8 (W8A8) where the CPU has a byte dot product, such as VNNI, and
// int16 elsewhere.
#include "format.h"

enum { QUAD = 4, ZERO_POINT = 128 };

typedef struct {
  Halves scales[PANEL_VECTORS];             // bfloat16
  Ints quads[GROUP / QUAD][PANEL_VECTORS];  // a lane: four inputs' weights, plus ZERO_POINT
} WeightGroup;

#ifdef UNSIGNED_WEIGHTS

typedef int8_t Quant;
typedef Quant Quants __attribute__((ext_vector_type(LANES)));
enum { SUBGROUP = 32, QMAX = INT8_MAX, CARRIED_ZERO_POINT = UNSIGNED_WEIGHTS ? ZERO_POINT : 0 };
#define accumulate dot_bytes

INLINE Quants in_step_order(Quants x) { return x; }

INLINE Ints step_weights(const WeightGroup *group, size_t step, int v) {
  return group->quads[step][v] ^ (UNSIGNED_WEIGHTS ? 0 : (int32_t)0x80808080);
}

#else

typedef int16_t Quant;
typedef Quant Quants __attribute__((ext_vector_type(LANES)));
enum { SUBGROUP = 64, QMAX = INT16_MAX, CARRIED_ZERO_POINT = ZERO_POINT };
#define accumulate dot_words

// A quad unpacks to its even bytes and then its odd ones, so activations are shuffled to match.
INLINE Quants in_step_order(Quants x) { return x.s021346578a9bcedf; }

INLINE Ints step_weights(const WeightGroup *group, size_t step, int v) {
  typedef uint16_t Pairs __attribute__((ext_vector_type(2 * LANES)));
  Pairs quad = BITS_AS(Pairs, group->quads[step / 2][v]);
  return BITS_AS(Ints, step % 2 ? quad >> 8 : quad & 0xff);
}

#endif

INLINE int32_t zero_point_term(int32_t total) { return -CARRIED_ZERO_POINT * total; }
INLINE Ints init_sum(const WeightGroup *, int, int32_t offset) { return offset; }
INLINE Ints finish_sum(Ints sum, const WeightGroup *, int, int32_t) { return sum; }
INLINE Floats scales_of(const WeightGroup *group, int v) { return from_bf16(group->scales[v]); }

#include "integer.h"

static void dequantize_row(const uint8_t *panel, size_t inputs, size_t column, float *out) {
  for (size_t i = 0; i < inputs; i++) {
    const WeightGroup *group = (const WeightGroup *)panel + i / GROUP;
    const uint8_t *quad = (const uint8_t *)group->quads[i % GROUP / QUAD] + column * QUAD;
    uint32_t scale_bits = (uint32_t)((const uint16_t *)group->scales)[column] << 16;
    out[i] = (quad[i % QUAD] - ZERO_POINT) * BITS_AS(float, scale_bits);
  }
}

const WeightFormat FORMAT_INT8 = {panel_bytes, quantize_inputs, gemm, dequantize_row};
