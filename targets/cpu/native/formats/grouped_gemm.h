// The integer GEMM with scales inside the sum. Activations are quantized on the fly, with a scale
// for every SUBGROUP. A subgroup's integer sum is exact, and subgroups are added in order, so
// tiling never changes a result. A format first defines:
//
//   WeightGroup                   GROUP inputs of one panel
//   SUBGROUP, InputHeader         how many activations share a scale, and a struct that holds it
//   quantize_subgroup(quants, x)  gives that struct
//   step_weights(group, step, v)  the weights for one step: four inputs
//   UNPACKS                       whether that takes more than a load
//   init_sum(input), accumulate(sum, weights, x), finish_sum(sum, header, input)
//   header_of(group, v), scales_of(header)

enum {
  ROWS_AT_ONCE = TILE_ROWS,
  SUBGROUPS = GROUP / SUBGROUP,
  SUB_STEPS = SUBGROUP / QUAD,
  STEPS = GROUP / QUAD,
  // With few registers, a longer loop body or unpacking in a tall tile would spill.
  UNROLLED_STEPS = !FEW_REGISTERS ? SUB_STEPS
  : UNPACKS                       ? 4
                                  : 8,
  UNPACKS_AHEAD = UNPACKS && FEW_REGISTERS,
  TALLEST_UNPACKING_TILE = UNPACKS_AHEAD ? TILE_ROWS / 2 : TILE_ROWS,
  CHUNK_GROUPS = FEW_REGISTERS ? 8 : 12,  // so that a chunk's weights stay in L1
};

// One group of one row's quantized activations. Stored as [tiles][groups][rows of the tile].
typedef struct {
  int32_t quants[STEPS];
  InputHeader headers[SUBGROUPS];
} InputGroup;
_Static_assert(sizeof(InputGroup) <= 88, "build/packing.py sizes the scratch");

static void quantize_inputs(const Linear *op, size_t row, size_t first, size_t count,
                            const float *x) {
  const size_t groups = ceil_div(op->weight.inputs, GROUP), top = row / TILE_ROWS * TILE_ROWS;
  const size_t height = min_size(op->rows - top, TILE_ROWS);
  InputGroup *group = (InputGroup *)op->scratch + top * groups + first / GROUP * height + row - top;
  for (size_t i = 0; i < count; i += GROUP, group += height)
    UNROLLED for (int sub = 0; sub < SUBGROUPS; sub++) {
      int8_t *quants = (int8_t *)group->quants + sub * SUBGROUP;
      group->headers[sub] = quantize_subgroup(quants, x + i + sub * SUBGROUP);
    }
}

typedef Ints Unpacked[STEPS][PANEL_VECTORS];

// Cache blocking over the inputs: some groups of a panel, which every tile reuses.
typedef struct {
  const WeightGroup *weights;
  size_t first_group, groups;
  Prefetcher ahead;
  Unpacked unpacked[UNPACKS_AHEAD ? CHUNK_GROUPS : 1];
} Chunk;

// A tile prefetches once for each cache line of a group's weights: FETCHES every second step.
enum {
  FETCHES = 2 * sizeof(WeightGroup) / CACHE_LINE / STEPS,
  GROUP_FETCHES = FETCHES * STEPS / 2
};

INLINE void gemm_subgroup(int rows, int vectors, int first, int sub, const WeightGroup *group,
                          const Unpacked unpacked, const InputGroup *x, Prefetcher *ahead,
                          Floats totals[][PANEL_VECTORS]) {
  Ints sums[TILE_ROWS][PANEL_VECTORS];
  FOR_TILE(r, rows, v, vectors) sums[r][v] = init_sum(x[r].headers[sub]);
  ROLLED for (size_t steps = sub * SUB_STEPS; steps < (sub + 1) * SUB_STEPS;
              steps += UNROLLED_STEPS) {
    UNROLLED for (size_t i = 0; i < UNROLLED_STEPS; i++) {
      if (i % 2 == 0) prefetch(ahead, FETCHES * vectors / PANEL_VECTORS);
      FOR_TILE(r, rows, v, vectors) {
        Ints w = rows > TALLEST_UNPACKING_TILE ? unpacked[steps + i][first + v]
                                               : step_weights(group, steps + i, first + v);
        sums[r][v] = accumulate(sums[r][v], w, x[r].quants[steps + i]);
      }
    }
  }
  UNROLLED for (int v = 0; v < vectors; v++) {
    const Ints header = header_of(group, first + v);
    UNROLLED for (int r = 0; r < rows; r++) {
      Floats sum = CONVERT(Floats, finish_sum(sums[r][v], header, x[r].headers[sub]));
      Floats scale = scales_of(header) * x[r].headers[sub].scale;
      totals[r][first + v] = fused_multiply_add(sum, scale, totals[r][first + v]);
    }
  }
}

INLINE void gemm_tile(int rows, Chunk *chunk, const InputGroup *x,
                      Floats products[][PANEL_VECTORS]) {
  const int vectors = gemm_vectors(rows);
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
    const Ints(*unpacked)[PANEL_VECTORS] = chunk->unpacked[rows > TALLEST_UNPACKING_TILE ? g : 0];
    ROLLED for (int first = 0; first < PANEL_VECTORS;
                first += vectors) UNROLLED for (int sub = 0; sub < SUBGROUPS; sub++)
        gemm_subgroup(rows, vectors, first, sub, chunk->weights + g, unpacked, x, &ahead, totals);
  }
  chunk->ahead = ahead;
  FOR_TILE(r, rows, v, PANEL_VECTORS) products[r][v] = totals[r][v];
}

static void multiply(const Linear *op, const WeightGroup *weights, Block *block) {
  const size_t rows = block->rows, groups = ceil_div(op->weight.inputs, GROUP),
               tiles = ceil_div(rows, TILE_ROWS);
  const InputGroup *x = (const InputGroup *)op->scratch + block->first_row * groups;
  const bool is_gemv = rows <= TALLEST_UNPACKING_TILE;
  const size_t chunk_groups = is_gemv ? groups : ceil_div(groups, ceil_div(groups, CHUNK_GROUPS));
  Chunk chunk;
  chunk.ahead.stride = ceil_div(sizeof(WeightGroup) / GROUP_FETCHES, tiles);
  for (chunk.first_group = 0; chunk.first_group < groups; chunk.first_group += chunk_groups) {
    chunk.weights = weights + chunk.first_group;
    chunk.groups = min_size(groups - chunk.first_group, chunk_groups);
    chunk.ahead.address =
        (uintptr_t)chunk.weights + (is_gemv ? PREFETCH_BYTES : chunk.groups * sizeof(WeightGroup));
    for (size_t g = 0; UNPACKS_AHEAD && !is_gemv && g < chunk.groups; g++)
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
