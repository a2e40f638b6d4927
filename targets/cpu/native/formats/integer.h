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
  UNROLLED_STEPS = FEW_REGISTERS ? 8 : RUN_STEPS,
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

// Each tile fetches its share of the weights to come, so that reading never pauses.
typedef struct {
  uintptr_t address;
  size_t stride;
} Ahead;

INLINE void fetch(Ahead *ahead, int count) {
  UNROLLED for (int i = 0; i < count; i++, ahead->address += ahead->stride) {
    __builtin_prefetch((const void *)ahead->address);
  }
}

// Some groups of a panel, which every tile meets in turn.
typedef struct {
  const WeightGroup *weights;
  size_t first_group, groups;
  Ahead ahead;
  Unpacked unpacked[FEW_REGISTERS ? CHUNK_GROUPS : 1];
} Chunk;

// A tile asks for an address for each line of a group's levels: so many at every second step.
enum { GROUP_FETCHES = sizeof(WeightGroup) / CACHE_LINE - 1, FETCHES = 2 * GROUP_FETCHES / STEPS };

INLINE void multiply_run(int rows, int vectors, int first, int run, const WeightGroup *group,
                         const Unpacked unpacked, const InputGroup *x, Ahead *ahead,
                         Floats totals[][PANEL_VECTORS]) {
  Ints sums[TILE_ROWS][PANEL_VECTORS];
  FOR_TILE(r, rows, v, vectors) sums[r][v] = first_sum(group, first + v, x[r].offsets[run]);
  ROLLED for (size_t steps = run * RUN_STEPS; steps < (run + 1) * RUN_STEPS;
              steps += UNROLLED_STEPS) {
    UNROLLED for (size_t i = 0; i < UNROLLED_STEPS; i++) {
      if (i % 2 == 0) fetch(ahead, FETCHES * vectors / PANEL_VECTORS);
      FOR_TILE(r, rows, v, vectors) {
        Ints w = FEW_REGISTERS && rows > 1 ? unpacked[steps + i][first + v]
                                           : step_weights(group, steps + i, first + v);
        sums[r][v] = accumulate(sums[r][v], w, x[r].levels[steps + i]);
      }
    }
  }
  FOR_TILE(r, rows, v, vectors) {
    Floats sum = CONVERT(Floats, last_sum(sums[r][v], group, first + v, x[r].offsets[run]));
    Floats scale = scales_of(group, first + v) * x[r].scales[run];
    totals[r][first + v] = fused_multiply_add(sum, scale, totals[r][first + v]);
  }
}

INLINE void multiply_tile(int rows, Chunk *chunk, const InputGroup *x,
                          Floats products[][PANEL_VECTORS]) {
  const int vectors = tile_vectors(rows, PANEL_VECTORS);
  Floats in_registers[TILE_ROWS][PANEL_VECTORS];
  Floats(*totals)[PANEL_VECTORS] = FEW_REGISTERS ? products : in_registers;
  if (chunk->first_group) {
    FOR_TILE(r, rows, v, PANEL_VECTORS) totals[r][v] = products[r][v];
  } else {
    FOR_TILE(r, rows, v, PANEL_VECTORS) totals[r][v] = 0;
  }
  Ahead ahead = chunk->ahead;
  x += chunk->first_group * rows;
  for (size_t g = 0; g < chunk->groups; g++, x += rows) {
    const Ints(*unpacked)[PANEL_VECTORS] = chunk->unpacked[FEW_REGISTERS && rows > 1 ? g : 0];
    ROLLED for (int first = 0; first < PANEL_VECTORS;
                first += vectors) UNROLLED for (int run = 0; run < RUNS; run++)
        multiply_run(rows, vectors, first, run, chunk->weights + g, unpacked, x, &ahead, totals);
  }
  chunk->ahead = ahead;
  FOR_TILE(r, rows, v, PANEL_VECTORS) products[r][v] = totals[r][v];
}

static void multiply(const Linear *op, Block *block) {
  const size_t rows = block->rows, groups = ceil_div(op->weight.inputs, GROUP),
               tiles = ceil_div(rows, TILE_ROWS);
  const InputGroup *x = (const InputGroup *)op->scratch + block->first_row * groups;
  const bool streams = rows == 1 || (tiles == 1 && !FEW_REGISTERS);
  const size_t chunk_groups = streams ? groups : ceil_div(groups, ceil_div(groups, CHUNK_GROUPS));
  Chunk chunk;
  chunk.ahead.stride = ceil_div(sizeof(WeightGroup) / GROUP_FETCHES, tiles);
  for (chunk.first_group = 0; chunk.first_group < groups; chunk.first_group += chunk_groups) {
    chunk.weights = (const WeightGroup *)block->panel + chunk.first_group;
    chunk.groups = min_size(groups - chunk.first_group, chunk_groups);
    chunk.ahead.address =
        (uintptr_t)chunk.weights + (streams ? PREFETCH_BYTES : chunk.groups * sizeof(WeightGroup));
    for (size_t g = 0; FEW_REGISTERS && !streams && g < chunk.groups; g++)
      FOR_TILE(step, STEPS, v, PANEL_VECTORS) {
        chunk.unpacked[g][step][v] = step_weights(chunk.weights + g, step, v);
      }
    for (size_t r = 0; r < rows; r += TILE_ROWS) {
      size_t height = min_size(rows - r, TILE_ROWS);
      if (chunk.first_group + chunk.groups == groups) fetch_results(block, r, height);
      WITH_CONSTANT_ROWS(height, multiply_tile, &chunk, x + r * groups, block->products + r);
    }
  }
}

static size_t panel_bytes(size_t inputs) { return ceil_div(inputs, GROUP) * sizeof(WeightGroup); }
