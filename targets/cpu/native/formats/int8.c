// int8 weights with a scale for every GROUP inputs. Activations are rounded to the integers that
// the instruction set multiplies, with a scale for every RUN of them. Sums within a run are exact
// integers, and runs are added in order, so no tiling changes a result.
#include "format.h"

enum { GROUP = 64, QUAD = 4, ZERO_POINT = 128 };

typedef struct {
  Halves scales[PANEL_VECTORS];             // bfloat16
  Ints quads[GROUP / QUAD][PANEL_VECTORS];  // a lane: four inputs' weights, plus ZERO_POINT
} WeightGroup;

#if DOT_DEPTH == 4
typedef int8_t Level;
enum { RUN = 32, TOP_LEVEL = INT8_MAX };
#else
typedef int16_t Level;
enum { RUN = 64, TOP_LEVEL = INT16_MAX };
#endif
typedef Level Levels __attribute__((ext_vector_type(LANES)));

enum { RUNS = GROUP / RUN, STEPS = QUAD / DOT_DEPTH };

// One row's share of a group. The scratch holds [groups][rows] of them.
typedef struct {
  int32_t levels[GROUP / QUAD][STEPS];
  float scales[RUNS];
  int32_t offsets[RUNS];  // cancel the weights' zero point
} InputGroup;
_Static_assert(sizeof(InputGroup) <= 136, "build/packing.py sizes the scratch");

// Words come out of a quad as its even bytes and then its odd ones. Activations match that.
INLINE Ints step_weights(Ints quad, int step) {
  typedef uint16_t Words __attribute__((ext_vector_type(2 * LANES)));
  if (STEPS == 1) return quad;
  return BITS_AS(Ints, step ? BITS_AS(Words, quad) >> 8 : BITS_AS(Words, quad) & 0xff);
}

INLINE Levels in_step_order(Levels x) { return STEPS == 1 ? x : x.s021346578a9bcedf; }

static void quantize_run(const float *x, size_t count, InputGroup *group, int run) {
  Floats values[RUN / LANES], largest = 0, poison = 0;
  UNROLLED for (size_t v = 0; v < RUN / LANES; v++) {
    values[v] = v * LANES < count ? load_up_to(x + v * LANES, count - v * LANES) : 0;
    largest = larger(largest, __builtin_elementwise_abs(values[v]));
    poison += values[v] * 0;  // integers have no NaN, so the scale carries it
  }
  float top = max_lane(largest), inverse = top > 1e-30f ? TOP_LEVEL / top : 0;
  Ints total = 0;
  UNROLLED for (size_t v = 0; v < RUN / LANES; v++) {
    Levels levels = CONVERT(Levels, round_to_int(values[v] * inverse));
    total += CONVERT(Ints, levels);
    levels = in_step_order(levels);
    memcpy(group->levels[(run * RUN + v * LANES) / QUAD], &levels, sizeof levels);
  }
  group->scales[run] = top / TOP_LEVEL + sum_lanes(poison);
  group->offsets[run] = -ZERO_POINT * __builtin_reduce_add(total);
}

static void quantize_row(const void *job, size_t row) {
  const Linear *op = job;
  size_t inputs = op->weight.inputs;
  for (size_t i = 0; i < ceil_div(inputs, GROUP) * GROUP; i += RUN) {
    InputGroup *group = (InputGroup *)op->scratch + i / GROUP * op->rows + row;
    size_t start = min_size(i, inputs);
    quantize_run(row_of(op->x, row) + start, inputs - start, group, i % GROUP / RUN);
  }
}

// A group's weights as dot() takes them, for when enough rows share the cost of widening.
typedef Ints Widened[GROUP / QUAD][STEPS][PANEL_VECTORS];

INLINE void multiply_group(int rows, const WeightGroup *weights, bool is_widened, Widened widened,
                           const InputGroup *x, Floats products[][PANEL_VECTORS]) {
  const int vectors = tile_vectors(rows, PANEL_VECTORS);
  for (int first = 0; first < PANEL_VECTORS; first += vectors) {
    for (int run = 0; run < RUNS; run++) {
      Ints sums[TILE_ROWS][PANEL_VECTORS];
      FOR_TILE(r, rows, v, vectors) sums[r][v] = x[r].offsets[run];
#pragma clang loop unroll_count(2)
      for (int quad = run * RUN / QUAD; quad < (run + 1) * RUN / QUAD; quad++) {
        const Ints *packed = weights->quads[quad] + first;
        UNROLLED for (int v = 0; v < vectors; v++)
            __builtin_prefetch((const uint8_t *)(packed + v) + PREFETCH_BYTES);
        UNROLLED for (int step = 0; step < STEPS; step++) FOR_TILE(r, rows, v, vectors) {
          Ints w = is_widened ? widened[quad][step][first + v] : step_weights(packed[v], step);
          sums[r][v] = dot(sums[r][v], w, x[r].levels[quad][step]);
        }
      }
      FOR_TILE(r, rows, v, vectors) {
        Floats scale = from_bf16(weights->scales[first + v]) * x[r].scales[run];
        Floats *product = &products[r][first + v];
        *product = fused_multiply_add(CONVERT(Floats, sums[r][v]), scale, *product);
      }
    }
  }
}

static void multiply(const Linear *op, const uint8_t *panel, size_t first_row, size_t rows,
                     Floats products[][PANEL_VECTORS]) {
  const WeightGroup *weights = (const WeightGroup *)panel;
  const WeightGroup *end = weights + ceil_div(op->weight.inputs, GROUP);
  const InputGroup *x = (const InputGroup *)op->scratch + first_row;
  memset(products, 0, rows * sizeof *products);
  for (; weights < end; weights++, x += op->rows) {
    if (rows == 1) {
      multiply_group(1, weights, false, NULL, x, products);
      continue;
    }
    Widened widened;
    if (STEPS > 1)
      for (int quad = 0; quad < GROUP / QUAD; quad++) FOR_TILE(step, STEPS, v, PANEL_VECTORS) {
          widened[quad][step][v] = step_weights(weights->quads[quad][v], step);
        }
    for (size_t r = 0; r < rows; r += TILE_ROWS)
      WITH_CONSTANT_ROWS(min_size(rows - r, TILE_ROWS), multiply_group, weights, STEPS > 1, widened,
                         x + r, products + r);
  }
}

static size_t panel_bytes(size_t inputs) { return ceil_div(inputs, GROUP) * sizeof(WeightGroup); }

static void read_column(const uint8_t *panel, size_t inputs, size_t column, float *out) {
  for (size_t i = 0; i < inputs; i++) {
    const WeightGroup *group = (const WeightGroup *)panel + i / GROUP;
    const uint8_t *quad = (const uint8_t *)group->quads[i % GROUP / QUAD] + column * QUAD;
    uint32_t scale_bits = (uint32_t)((const uint16_t *)group->scales)[column] << 16;
    out[i] = (quad[i % QUAD] - ZERO_POINT) * BITS_AS(float, scale_bits);
  }
}

const WeightFormat FORMAT_INT8 = {panel_bytes, quantize_row, multiply, read_column};
