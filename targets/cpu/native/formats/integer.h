// The GEMM for quantized weights, which have a scale for every GROUP inputs. Activations are
// quantized on the fly, with a scale for every SUBGROUP. A subgroup's integer sum is exact, and
// subgroups are added in order, so tiling never changes a result. A format first defines:
//
//   WeightGroup                   one group of one panel
//   Quant, QMAX, SUBGROUP         the activations' type, largest value and group size
//   in_step_order(quants)         shuffles 16 activations into the order of the unpacked weights
//   zero_point_term(total)        the zero point's correction, from a subgroup's activation sum
//   step_weights(group, step, v)  unpacks the weights for one step: 32 bits of activations
//   init_sum(group, v, offset), accumulate(sum, weights, x), finish_sum(sum, group, v, offset)
//   scales_of(group, v)

enum {
  SUBGROUPS = GROUP / SUBGROUP,
  SUB_STEPS = SUBGROUP * sizeof(Quant) / sizeof(int32_t),
  STEPS = SUBGROUPS * SUB_STEPS,
  // With few registers, unpacking in the tile would spill, so weights are unpacked beforehand.
  FEW_REGISTERS = ACCUMULATORS < 2 * TILE_ROWS * PANEL_VECTORS,
  UNROLLED_STEPS = FEW_REGISTERS ? 8 : SUB_STEPS,
  CHUNK_GROUPS = FEW_REGISTERS ? 4 : 12,  // so that a chunk's weights stay in L1
};

// One group of one row's quantized activations. Stored as [tiles][groups][rows of the tile].
typedef struct {
  int32_t quants[STEPS];
  float scales[SUBGROUPS];
  int32_t offsets[SUBGROUPS];
} InputGroup;
_Static_assert(sizeof(InputGroup) <= 136, "build/packing.py sizes the scratch");

INLINE void quantize_subgroup(const float *x, size_t count, InputGroup *group, int sub) {
  Floats values[SUBGROUP / LANES];
  Ints largest = 0, total = 0;
  UNROLLED for (size_t v = 0; v < SUBGROUP / LANES; v++) {
    values[v] = v * LANES < count ? load_up_to(x + v * LANES, count - v * LANES) : 0;
    largest = absmax_update(largest, values[v]);
  }
  // Integers have no NaN, so the scale carries it.
  float absmax = absmax_reduce(largest), inverse = absmax > 1e-30f ? QMAX / absmax : 0;
  UNROLLED for (size_t v = 0; v < SUBGROUP / LANES; v++) {
    Ints rounded = round_to_int(values[v] * inverse);
    total += rounded;
    Quants quants = in_step_order(CONVERT(Quants, rounded));
    memcpy((Quant *)group->quants + sub * SUBGROUP + v * LANES, &quants, sizeof quants);
  }
  group->scales[sub] = absmax * (1.0f / QMAX);
  group->offsets[sub] = zero_point_term(__builtin_reduce_add(total));
}

static void quantize_inputs(void *quantized, const Region *region, View x) {
  const size_t groups = ceil_div(region->all_columns, GROUP), columns = region->columns;
  for (size_t r = 0; r < region->rows; r++) {
    size_t row = region->first_row + r, tile = row / TILE_ROWS * TILE_ROWS;
    size_t height = min_size(region->all_rows - tile, TILE_ROWS);
    InputGroup *group = (InputGroup *)quantized + tile * groups +
                        region->first_column / GROUP * height + row - tile;
    const float *values = row_of(x, r);
    size_t i = 0;
    for (; i + GROUP <= columns; i += GROUP, group += height)
      UNROLLED for (int sub = 0; sub < SUBGROUPS; sub++)
          quantize_subgroup(values + i + sub * SUBGROUP, SUBGROUP, group, sub);
    for (int sub = 0; i < columns && sub < SUBGROUPS; sub++) {
      size_t start = min_size(i + sub * SUBGROUP, columns);
      quantize_subgroup(values + start, columns - start, group, sub);
    }
  }
}

typedef Ints Unpacked[STEPS][PANEL_VECTORS];

// Each tile prefetches part of the next chunk, so that memory reads overlap the arithmetic.
typedef struct {
  uintptr_t address;
  size_t stride;
} Prefetcher;

INLINE void prefetch(Prefetcher *ahead, int count) {
  UNROLLED for (int i = 0; i < count; i++, ahead->address += ahead->stride) {
    __builtin_prefetch((const void *)ahead->address);
  }
}

// Cache blocking over the inputs: some groups of a panel, which every tile reuses.
typedef struct {
  const WeightGroup *weights;
  size_t first_group, groups;
  Prefetcher ahead;
  Unpacked unpacked[FEW_REGISTERS ? CHUNK_GROUPS : 1];
} Chunk;

// A tile prefetches once for each cache line of a group's weights: FETCHES every second step.
enum { GROUP_FETCHES = sizeof(WeightGroup) / CACHE_LINE - 1, FETCHES = 2 * GROUP_FETCHES / STEPS };

INLINE void gemm_subgroup(int rows, int vectors, int first, int sub, const WeightGroup *group,
                          const Unpacked unpacked, const InputGroup *x, Prefetcher *ahead,
                          Floats totals[][PANEL_VECTORS]) {
  Ints sums[TILE_ROWS][PANEL_VECTORS];
  FOR_TILE(r, rows, v, vectors) sums[r][v] = init_sum(group, first + v, x[r].offsets[sub]);
  ROLLED for (size_t steps = sub * SUB_STEPS; steps < (sub + 1) * SUB_STEPS;
              steps += UNROLLED_STEPS) {
    UNROLLED for (size_t i = 0; i < UNROLLED_STEPS; i++) {
      if (i % 2 == 0) prefetch(ahead, FETCHES * vectors / PANEL_VECTORS);
      FOR_TILE(r, rows, v, vectors) {
        Ints w = FEW_REGISTERS && rows > 1 ? unpacked[steps + i][first + v]
                                           : step_weights(group, steps + i, first + v);
        sums[r][v] = accumulate(sums[r][v], w, x[r].quants[steps + i]);
      }
    }
  }
  FOR_TILE(r, rows, v, vectors) {
    Floats sum = CONVERT(Floats, finish_sum(sums[r][v], group, first + v, x[r].offsets[sub]));
    Floats scale = scales_of(group, first + v) * x[r].scales[sub];
    totals[r][first + v] = fused_multiply_add(sum, scale, totals[r][first + v]);
  }
}

INLINE void gemm_tile(int rows, Chunk *chunk, const InputGroup *x,
                      Floats products[][PANEL_VECTORS]) {
  const int vectors = tile_vectors(rows, PANEL_VECTORS);
  Floats in_registers[TILE_ROWS][PANEL_VECTORS];
  Floats(*totals)[PANEL_VECTORS] = FEW_REGISTERS ? products : in_registers;
  if (chunk->first_group) {
    FOR_TILE(r, rows, v, PANEL_VECTORS) totals[r][v] = products[r][v];
  } else {
    FOR_TILE(r, rows, v, PANEL_VECTORS) totals[r][v] = 0;
  }
  Prefetcher ahead = chunk->ahead;
  x += chunk->first_group * rows;
  for (size_t g = 0; g < chunk->groups; g++, x += rows) {
    const Ints(*unpacked)[PANEL_VECTORS] = chunk->unpacked[FEW_REGISTERS && rows > 1 ? g : 0];
    ROLLED for (int first = 0; first < PANEL_VECTORS;
                first += vectors) UNROLLED for (int sub = 0; sub < SUBGROUPS; sub++)
        gemm_subgroup(rows, vectors, first, sub, chunk->weights + g, unpacked, x, &ahead, totals);
  }
  chunk->ahead = ahead;
  FOR_TILE(r, rows, v, PANEL_VECTORS) products[r][v] = totals[r][v];
}

static void gemm(const Linear *op, Block *block) {
  const size_t rows = block->rows, groups = ceil_div(op->weight.inputs, GROUP),
               tiles = ceil_div(rows, TILE_ROWS);
  const InputGroup *x = (const InputGroup *)op->scratch + block->first_row * groups;
  const bool is_gemv = rows == 1 || (tiles == 1 && !FEW_REGISTERS);
  const size_t chunk_groups = is_gemv ? groups : ceil_div(groups, ceil_div(groups, CHUNK_GROUPS));
  Chunk chunk;
  chunk.ahead.stride = ceil_div(sizeof(WeightGroup) / GROUP_FETCHES, tiles);
  for (chunk.first_group = 0; chunk.first_group < groups; chunk.first_group += chunk_groups) {
    chunk.weights = (const WeightGroup *)block->panel + chunk.first_group;
    chunk.groups = min_size(groups - chunk.first_group, chunk_groups);
    chunk.ahead.address =
        (uintptr_t)chunk.weights + (is_gemv ? PREFETCH_BYTES : chunk.groups * sizeof(WeightGroup));
    for (size_t g = 0; FEW_REGISTERS && !is_gemv && g < chunk.groups; g++)
      FOR_TILE(step, STEPS, v, PANEL_VECTORS) {
        chunk.unpacked[g][step][v] = step_weights(chunk.weights + g, step, v);
      }
    for (size_t r = 0; r < rows; r += TILE_ROWS) {
      size_t height = min_size(rows - r, TILE_ROWS);
      if (chunk.first_group + chunk.groups == groups) prefetch_outputs(block, r, height);
      WITH_CONSTANT_ROWS(height, gemm_tile, &chunk, x + r * groups, block->products + r);
    }
  }
}

static size_t panel_bytes(size_t inputs) { return ceil_div(inputs, GROUP) * sizeof(WeightGroup); }
