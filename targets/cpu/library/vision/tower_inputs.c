#include "vision/tower_inputs.h"

typedef struct {
  const Vision *vision;
  const Medium *medium;
  const Raster *frames;
  Size grid, patch_grid;
  // The tower sees one window after another, and within one a token's patches after another's.
  Tokens order, window_bounds;
} Cutter;

static void order_by_windows(Cutter *c) {
  size_t side = c->vision->tower->window_tokens, merge = c->vision->tower->merge_size;
  Size window = side ? (Size){side, side} : c->grid;
  APPEND(&c->window_bounds, 0);
  for (size_t top = 0; top < c->grid.height; top += window.height)
    for (size_t left = 0; left < c->grid.width; left += window.width) {
      for (size_t y = top; y < top + window.height && y < c->grid.height; y++)
        for (size_t x = left; x < left + window.width && x < c->grid.width; x++)
          APPEND(&c->order, y * c->grid.width + x);
      APPEND(&c->window_bounds, c->order.count * merge * merge);
    }
}

static void write_patch(const Cutter *c, size_t row, size_t column, float *patch) {
  const TowerRecord *tower = c->vision->tower;
  size_t side = tower->patch_size, pixels = tower->frames * side * side;
  size_t channel_step = tower->channels_last ? 1 : pixels, step = tower->channels_last ? 3 : 1;
  const float (*levels)[256] = c->medium->kind->record->levels;
  for (const Raster *frame = c->frames; frame < c->frames + tower->frames; frame++)
    for (size_t y = 0; y < side; y++) {
      const uint8_t *pixel = pixel_at(frame, column * side, row * side + y);
      for (size_t x = 0; x < side; x++, pixel += frame->channels, patch += step)
        for (int channel = 0; channel < 3; channel++)
          patch[channel * channel_step] = levels[channel][pixel[channel]];
    }
}

// Linear interpolation from `count` places onto `side`, with the ends aligned.
typedef struct {
  int32_t ids[2];
  float shares[2];
} Interpolation;

static Interpolation interpolate(size_t place, size_t count, int32_t side) {
  float exact = (float)place * (side - 1) / (count > 1 ? count - 1 : 1);
  int32_t below = exact;
  return (Interpolation){{below < side ? below : side - 1, below + 1 < side ? below + 1 : side - 1},
                         {1 - (exact - below), exact - below}};
}

static void write_taps(const Cutter *c, TowerInput input, size_t row, size_t column, void *out) {
  int32_t side = c->vision->tower->position_grid;
  Interpolation y = interpolate(row, c->patch_grid.height, side);
  Interpolation x = interpolate(column, c->patch_grid.width, side);
  for (int i = 0; i < 4; i++)
    if (input == TAP_IDS)
      ((int32_t *)out)[i] = y.ids[i / 2] * side + x.ids[i % 2];
    else
      ((float *)out)[i] = y.shares[i / 2] * x.shares[i % 2];
}

static void write_row(const Cutter *c, TowerInput input, size_t index, void *out) {
  size_t merge = c->vision->tower->merge_size, within = index % (merge * merge);
  size_t token = c->order.items[index / (merge * merge)];
  size_t row = token / c->grid.width * merge + within / merge;
  size_t column = token % c->grid.width * merge + within % merge;
  size_t place = row * c->patch_grid.width + column;
  int32_t *integers = out;
  switch (input) {
    case PATCHES:
      write_patch(c, row, column, out);
      break;
    case TAP_IDS:
    case TAP_SHARES:
      write_taps(c, input, row, column, out);
      break;
    case PATCH_IDS:  // the tower itself refuses -1
      *integers = place < c->vision->patch_ids.count ? c->vision->patch_ids.items[place] : -1;
      break;
    default:
      if (input == ROW_AND_COLUMN || input == PATCH_ROW) *integers++ = row;
      if (input != PATCH_ROW) *integers++ = column;
      if (input == COLUMN_AND_ROW) *integers = row;
  }
}

static aot_tensor shape_of(const Cutter *c, TowerInput input) {
  size_t patches = area(c->patch_grid), side = c->vision->tower->patch_size;
  switch (input) {
    case PATCHES:
      return (aot_tensor){NULL, patches, 3 * c->vision->tower->frames * side * side};
    case ROW_AND_COLUMN:
    case COLUMN_AND_ROW:
      return (aot_tensor){NULL, patches, 2};
    case TAP_IDS:
    case TAP_SHARES:
      return (aot_tensor){NULL, patches, 4};
    case PIECE_BOUNDS:
      return (aot_tensor){NULL, 2, 1};
    case WINDOW_BOUNDS:
      return (aot_tensor){NULL, c->window_bounds.count, 1};
    case TOKEN_ORDER:
      return (aot_tensor){NULL, c->order.count, 1};
    default:
      return (aot_tensor){NULL, patches, 1};
  }
}

static bool make_input(const Cutter *c, TowerInput input, aot_tensor *tensor) {
  *tensor = shape_of(c, input);
  int32_t *data = tensor->data = malloc(tensor->rows * tensor->columns * sizeof *data);
  for (int64_t i = 0; data && i < tensor->rows; i++)
    if (input == PIECE_BOUNDS)
      data[i] = i * area(c->patch_grid);
    else if (input == WINDOW_BOUNDS)
      data[i] = c->window_bounds.items[i];
    else if (input == TOKEN_ORDER)  // it puts the result back in reading order
      data[c->order.items[i]] = i;
    else
      write_row(c, input, i, data + i * tensor->columns);
  return data;
}

bool make_tower_inputs(const Vision *v, const Medium *medium, const Raster *frames,
                       aot_tensor *tensors) {
  Size grid = medium->layout.grid;
  size_t merge = v->tower->merge_size;
  Cutter cutter = {v, medium, frames, grid,
                   .patch_grid = {grid.width * merge, grid.height * merge}};
  order_by_windows(&cutter);
  bool is_made = !cutter.order.failed && !cutter.window_bounds.failed;
  for (size_t i = 0; is_made && i < v->inputs.count; i++)
    is_made = make_input(&cutter, v->inputs.items[i], &tensors[i]);
  free(cutter.order.items);
  free(cutter.window_bounds.items);
  return is_made;
}
