// The order of the arithmetic is the processors' own, since a last bit can add a row of tokens.
#include "vision/layout.h"

#include <math.h>

enum { MAX_ASPECT_RATIO = 200, MAX_SIDE = 1 << 22, MAX_CANVAS_PIXELS = 1 << 28 };

// A missing bound is 0 or infinity.
typedef struct {
  double least, most;
} Range;

static size_t longer(Size size) { return size.width > size.height ? size.width : size.height; }
static size_t shorter(Size size) { return size.width > size.height ? size.height : size.width; }
static double or_infinity(double bound) { return bound ? bound : INFINITY; }

// No side shrinks to nothing. lay_out refuses one that reaches MAX_SIDE.
static Size in_units(double across, double down, size_t unit) {
  return (Size){fmin(fmax(across, 1) * unit, MAX_SIDE), fmin(fmax(down, 1) * unit, MAX_SIDE)};
}

static Size fit_area(Size size, size_t cell, Range range, double frames) {
  double width = size.width, height = size.height;
  double across = rint(width / cell), down = rint(height / cell), least = fmax(range.least, 1);
  double pixels = frames * across * down * cell * cell;
  if (pixels > range.most) {
    double shrink = sqrt(frames * height * width / range.most);
    return in_units(floor(width / shrink / cell), floor(height / shrink / cell), cell);
  }
  if (pixels >= least) return in_units(across, down, cell);
  double grow = sqrt(least / (frames * height * width));
  return in_units(ceil(width * grow / cell), ceil(height * grow / cell), cell);
}

// Each frame gets at most its share of the clip's pixels.
static Size fit_frame_area(const Vision *v, const MediaRecord *record, Size size, Range range,
                           size_t frames) {
  if (frames && record->max_clip_pixels)
    range.most = fmin(range.most, fmax(record->max_clip_pixels / frames, 1));
  return fit_area(size, v->cell, (Range){fmin(range.least, range.most), range.most}, 1);
}

static Size fit_clip_area(const Vision *v, const MediaRecord *record, Size size, Range range,
                          size_t frames) {
  double padded = fmax(ceil((double)frames / v->tower->frames), 1) * v->tower->frames;
  double least = range.least ? range.least * padded : record->min_clip_pixels;
  double most = fmin(or_infinity(record->max_clip_pixels), range.most * padded);
  double grow = fmax((double)v->cell / shorter(size), 1);
  size = (Size){size.width * grow, size.height * grow};
  return fit_area(size, v->cell, (Range){fmin(least, most), most}, padded);
}

static size_t short_side(Size size, size_t long_side) {
  double ratio = (double)size.width / size.height;
  return size.width >= size.height ? long_side / ratio : long_side * ratio;
}

static Size shaped_like(Size size, size_t long_side, size_t short_side) {
  short_side += !short_side;
  return size.width >= size.height ? (Size){long_side, short_side} : (Size){short_side, long_side};
}

static Size fit_longest_edge(Size size, size_t edge) {
  size_t side = short_side(size, edge);
  return shaped_like(size, edge, side + side % 2);
}

// The model's own edge moves by whole tiles until the area is in range.
static Layout fit_tiles(const MediaRecord *record, Size size, Range range) {
  size_t tile = record->tile_size, edge = record->longest_edge;
  while (area(fit_longest_edge(size, edge)) < range.least &&
         edge + tile <= record->most_tiles_across * tile)
    edge += tile;
  while (edge > tile && area(fit_longest_edge(size, edge)) > range.most)
    edge = edge > 2 * tile ? edge - tile : tile;
  Layout layout = {fit_longest_edge(size, edge), .canvas = {tile, tile}, .piece = {tile, tile}};
  size_t along = (longer(layout.fitted) + tile - 1) / tile;
  if (record->splits && along > 1) {
    size_t beside = (short_side(layout.fitted, along * tile) + tile - 1) / tile;
    layout.tiles = shaped_like(layout.fitted, along, beside);
    layout.canvas = in_units(layout.tiles.width, layout.tiles.height, tile);
  }
  return layout;
}

static Size fill_budget(const Vision *v, Size size, Range range) {
  double cell = v->cell, budget = v->token_budgets.items[0];
  for (size_t i = 1; i < v->token_budgets.count; i++)
    if (v->token_budgets.items[i] * cell * cell <= range.most) budget = v->token_budgets.items[i];
  double scale = sqrt(budget * cell * cell / area(size));
  double across = floor(scale * size.width / cell), down = floor(scale * size.height / cell);
  if (across && down) return in_units(across, down, cell);
  double length = fmin(longer(size) / shorter(size), budget);  // of a thin image's one line
  return across ? in_units(length, 1, cell) : in_units(1, length, cell);
}

static Size cells_within(Size size, size_t edge, size_t cell) {
  double shrink = fmax((double)longer(size) / edge, 1);
  return in_units(ceil(floor(size.width / shrink) / cell), ceil(floor(size.height / shrink) / cell),
                  cell);
}

static Size fit_edge(const MediaRecord *record, size_t cell, Size size, Range range) {
  if (area(cells_within(size, longer(size), cell)) < range.least) {
    double grow = sqrt(range.least / area(size));
    size = (Size){ceil(size.width * grow), ceil(size.height * grow)};
  }
  size_t edge = record->longest_edge;
  while (edge > cell && area(cells_within(size, edge, cell)) > range.most)
    edge = (edge - 1) / cell * cell;
  return cells_within(size, edge, cell);
}

static Layout uncut(Size size) { return (Layout){.fitted = size, .canvas = size, .piece = size}; }

static Layout by_sizing(const Vision *v, const MediaRecord *record, Size size, Range range,
                        size_t frames) {
  switch (record->sizing) {
    case FIT_AREA:
      return uncut(fit_frame_area(v, record, size, range, frames));
    case FIT_CLIP_AREA:
      return uncut(fit_clip_area(v, record, size, range, frames));
    case FIT_TILES:
      return fit_tiles(record, size, frames ? (Range){0, INFINITY} : range);
    case FILL_BUDGET:
      return uncut(fill_budget(v, size, range));
    case FIT_EDGE:
      return uncut(fit_edge(record, v->cell, size, range));
    default:
      return uncut(in_units(1, 1, record->tile_size));
  }
}

static aotpack_status read_range(const MediaRecord *record, const aotpack_image *image,
                                 Range *range, aotpack_error *error) {
  uint32_t least = image->min_pixels, most = image->max_pixels;
  if (least > MAX_RESIZED_PIXELS || most > MAX_RESIZED_PIXELS)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "min_pixels and max_pixels must be at most %d",
                MAX_RESIZED_PIXELS);
  if (most && least > most)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "min_pixels %u is above max_pixels %u", least,
                most);
  *range =
      (Range){least ? least : record->min_pixels, or_infinity(most ? most : record->max_pixels)};
  // The bound that was given moves the one that was not.
  if (range->least > range->most) range->least = range->most = least ? least : range->most;
  return AOTPACK_OK;
}

aotpack_status lay_out(const Vision *v, const MediaRecord *record, const aotpack_image *image,
                       Layout *layout, aotpack_error *error) {
  Size size = {image->width, image->height};
  Range range = {};
  TRY(read_range(record, image, &range, error));
  bool fits_area = record->sizing == FIT_AREA || record->sizing == FIT_CLIP_AREA;
  if (fits_area && longer(size) > MAX_ASPECT_RATIO * shorter(size))
    return fail(error, AOTPACK_INVALID_ARGUMENT,
                "it is %ux%u, and the model takes an aspect ratio of up to %d", image->width,
                image->height, MAX_ASPECT_RATIO);
  *layout = by_sizing(v, record, size, range, image->frame_count);
  if (longer(layout->canvas) >= MAX_SIDE || area(layout->canvas) > MAX_CANVAS_PIXELS)
    return fail(error, AOTPACK_TOO_LONG, "resized, it would have over %d pixels; lower max_pixels",
                MAX_CANVAS_PIXELS);
  layout->grid = (Size){layout->piece.width / v->cell, layout->piece.height / v->cell};
  return AOTPACK_OK;
}
