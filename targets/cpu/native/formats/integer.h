// The product for weights that are integers with a scale for every GROUP inputs. Activations are
// rounded to integers too, with a scale for every RUN of them. Sums within a run are exact, and
// runs are added in order, so no tiling changes a result. A format defines, before this:
//
//   WeightGroup                 a panel's share of a group
//   Level, TOP_LEVEL, RUN       the activations' type, largest value and run
//   in_step_order(levels)       sixteen activations, in the order that the steps take them
//   offset_of(total)            what to keep of the sum of a run's activations
//   step_weights(group, step, v)  the weights that meet 32 bits of activations
//   first_sum(group, v, offset), accumulate(sum, weights, x), last_sum(sum, group, v, offset)
//   scales_of(group, v)

enum {
  RUNS = GROUP / RUN,
  RUN_STEPS = RUN * sizeof(Level) / sizeof(int32_t),
  STEPS = RUNS * RUN_STEPS,
  // With few registers, unpacking in the tile would spill it, so it is done once for all tiles.
  FEW_REGISTERS = ACCUMULATORS < 2 * TILE_ROWS * PANEL_VECTORS,
  CHUNK_GROUPS = FEW_REGISTERS ? 4 : 12,  // so that a chunk's weights stay in the first cache
};

// One row's share of a group. They are stored as [tiles][groups][rows of the tile].
typedef struct {
  int32_t levels[STEPS];
  float scales[RUNS];
  int32_t offsets[RUNS];
} InputGroup;
_Static_assert(sizeof(InputGroup) <= 136, "build/packing.py sizes the scratch");

INLINE void round_run(const float *x, size_t count, InputGroup *group, int run) {
  Floats values[RUN / LANES];
  Ints largest = 0, total = 0;
  UNROLLED for (size_t v = 0; v < RUN / LANES; v++) {
    values[v] = v * LANES < count ? load_up_to(x + v * LANES, count - v * LANES) : 0;
    largest = larger_magnitude(largest, values[v]);
  }
  // Integers have no NaN, so the scale carries it.
  float top = largest_magnitude(largest), inverse = top > 1e-30f ? TOP_LEVEL / top : 0;
  UNROLLED for (size_t v = 0; v < RUN / LANES; v++) {
    Ints rounded = round_to_int(values[v] * inverse);
    total += rounded;
    Levels levels = in_step_order(CONVERT(Levels, rounded));
    memcpy((Level *)group->levels + run * RUN + v * LANES, &levels, sizeof levels);
  }
  group->scales[run] = top * (1.0f / TOP_LEVEL);
  group->offsets[run] = offset_of(__builtin_reduce_add(total));
}

static void round_inputs(void *rounded, const Region *region, View x) {
  const size_t groups = ceil_div(region->all_columns, GROUP), columns = region->columns;
  for (size_t r = 0; r < region->rows; r++) {
    size_t row = region->first_row + r, tile = row / TILE_ROWS * TILE_ROWS;
    size_t height = min_size(region->all_rows - tile, TILE_ROWS);
    InputGroup *group =
        (InputGroup *)rounded + tile * groups + region->first_column / GROUP * height + row - tile;
    const float *values = row_of(x, r);
    size_t i = 0;
    for (; i + GROUP <= columns; i += GROUP, group += height)
      UNROLLED for (int run = 0; run < RUNS; run++)
          round_run(values + i + run * RUN, RUN, group, run);
    for (int run = 0; i < columns && run < RUNS; run++) {
      size_t start = min_size(i + run * RUN, columns);
      round_run(values + start, columns - start, group, run);
    }
  }
}

typedef Ints Unpacked[STEPS][PANEL_VECTORS];

// Some groups of a panel, which every tile meets in turn.
typedef struct {
  const WeightGroup *weights;
  size_t first_group, groups;
  // Each tile fetches its share of the weights to come, so that reading never pauses.
  uintptr_t ahead;
  size_t ahead_stride;
  Unpacked unpacked[FEW_REGISTERS ? CHUNK_GROUPS : 1];
} Chunk;

enum {
  GROUP_LINES = sizeof(WeightGroup) / CACHE_LINE,
  FETCHES = GROUP_LINES / (STEPS / 4) + 1,  // the most in four steps
};

INLINE void multiply_tile(int rows, bool is_unpacked, Chunk *chunk, const InputGroup *x,
                          Floats products[][PANEL_VECTORS]) {
  const int vectors = tile_vectors(rows, PANEL_VECTORS);
  Floats in_registers[TILE_ROWS][PANEL_VECTORS];
  Floats(*totals)[PANEL_VECTORS] = FEW_REGISTERS ? products : in_registers;
  if (chunk->first_group) {
    FOR_TILE(r, rows, v, PANEL_VECTORS) totals[r][v] = products[r][v];
  } else {
    FOR_TILE(r, rows, v, PANEL_VECTORS) totals[r][v] = 0;
  }
  uintptr_t ahead = chunk->ahead;
  const size_t ahead_stride = chunk->ahead_stride;
  x += chunk->first_group * rows;
  for (size_t g = 0; g < chunk->groups; g++, x += rows) {
    const WeightGroup *group = chunk->weights + g;
    const uintptr_t fetched = ahead + ahead_stride;
    for (int first = 0; first < PANEL_VECTORS; first += vectors) {
      for (int run = 0; run < RUNS; run++) {
        Ints sums[TILE_ROWS][PANEL_VECTORS];
        FOR_TILE(r, rows, v, vectors) sums[r][v] = first_sum(group, first + v, x[r].offsets[run]);
#pragma clang loop unroll(disable)
        for (int steps = run * RUN_STEPS; steps < (run + 1) * RUN_STEPS; steps += 4) {
          for (int i = 0; i < FETCHES && ahead < fetched; i++, ahead += CACHE_LINE)
            __builtin_prefetch((const void *)ahead);
          UNROLLED for (int i = 0; i < 4; i++) FOR_TILE(r, rows, v, vectors) {
            Ints w = is_unpacked ? chunk->unpacked[g][steps + i][first + v]
                                 : step_weights(group, steps + i, first + v);
            sums[r][v] = accumulate(sums[r][v], w, x[r].levels[steps + i]);
          }
        }
        FOR_TILE(r, rows, v, vectors) {
          Floats sum = CONVERT(Floats, last_sum(sums[r][v], group, first + v, x[r].offsets[run]));
          Floats scale = scales_of(group, first + v) * x[r].scales[run];
          totals[r][first + v] = fused_multiply_add(sum, scale, totals[r][first + v]);
        }
      }
    }
  }
  chunk->ahead = ahead;
  FOR_TILE(r, rows, v, PANEL_VECTORS) products[r][v] = totals[r][v];
}

static void multiply(const Linear *op, const uint8_t *panel, size_t first_row, size_t rows,
                     Floats products[][PANEL_VECTORS]) {
  const size_t groups = ceil_div(op->weight.inputs, GROUP), tiles = ceil_div(rows, TILE_ROWS);
  const InputGroup *x = (const InputGroup *)op->scratch + first_row * groups;
  const size_t chunk_groups = rows == 1 ? groups : ceil_div(groups, ceil_div(groups, CHUNK_GROUPS));
  Chunk chunk;
  chunk.ahead_stride = ceil_div(GROUP_LINES, tiles) * CACHE_LINE;
  for (chunk.first_group = 0; chunk.first_group < groups; chunk.first_group += chunk_groups) {
    chunk.weights = (const WeightGroup *)panel + chunk.first_group;
    chunk.groups = min_size(groups - chunk.first_group, chunk_groups);
    chunk.ahead = (uintptr_t)chunk.weights + PREFETCH_BYTES;
    if (rows == 1) return multiply_tile(1, false, &chunk, x, products);
    if (tiles > 1 || FEW_REGISTERS) chunk.ahead = (uintptr_t)(chunk.weights + chunk.groups);
    for (size_t g = 0; FEW_REGISTERS && g < chunk.groups; g++)
      FOR_TILE(step, STEPS, v, PANEL_VECTORS) {
        chunk.unpacked[g][step][v] = step_weights(chunk.weights + g, step, v);
      }
    for (size_t r = 0; r < rows; r += TILE_ROWS)
      WITH_CONSTANT_ROWS(min_size(rows - r, TILE_ROWS), multiply_tile, FEW_REGISTERS, &chunk,
                         x + r * groups, products + r);
  }
}

static size_t panel_bytes(size_t inputs) { return ceil_div(inputs, GROUP) * sizeof(WeightGroup); }
