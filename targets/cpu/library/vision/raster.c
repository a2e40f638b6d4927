#include "vision/raster.h"

#include <math.h>
#include <stdlib.h>

// Weights are fixed-point, with room in 32 bits for a byte times a filter's overshoot.
enum { FRACTION_BITS = 22, HALF = 1 << (FRACTION_BITS - 1) };
enum { STRIP_BYTES = 1024 };  // of a row, whose sums stay in the first cache

// The source pixels that make one new pixel along an axis.
typedef struct {
  size_t first, count;
  int32_t *weights;
} Taps;

static double sinc(double x) {
  double angle = x * 3.14159265358979323846;
  return x == 0 ? 1 : sin(angle) / angle;
}

static double radius_of(Filter filter) { return filter == LANCZOS ? 3 : filter == BICUBIC ? 2 : 1; }

static double response(Filter filter, double offset) {
  double x = fabs(offset);
  if (x >= radius_of(filter)) return 0;
  if (filter == LANCZOS) return sinc(x) * sinc(x / 3);
  if (filter == BILINEAR) return 1 - x;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;  // Keys' cubic
}

// One for each of `to` pixels, in one allocation. Shrinking widens the filter, against aliasing.
static Taps *make_taps(size_t from, size_t to, Filter filter) {
  double step = (double)from / to, stretch = fmax(step, 1), reach = radius_of(filter) * stretch;
  size_t most = 2 * (size_t)ceil(reach) + 1;
  Taps *all = malloc(to * (sizeof *all + most * sizeof(int32_t)));
  for (size_t i = 0; all && i < to; i++) {
    double center = (i + 0.5) * step, total = 0;
    size_t first = fmax(center - reach + 0.5, 0), end = fmin(center + reach + 0.5, from);
    all[i] = (Taps){first, end - first, (int32_t *)(all + to) + i * most};
    for (size_t at = first; at < end; at++)
      total += response(filter, (at - center + 0.5) * (1 / stretch));
    for (size_t at = first; at < end; at++) {
      double weight = response(filter, (at - center + 0.5) * (1 / stretch)) / total;
      all[i].weights[at - first] = weight * (1 << FRACTION_BITS) + copysign(0.5, weight);
    }
  }
  return all;
}

static inline uint8_t to_byte(int32_t sum) {
  int32_t level = sum >> FRACTION_BITS;
  return level < 0 ? 0 : level > 255 ? 255 : level;
}

static void resample_row(const uint8_t *row, size_t channels, const Taps *columns, size_t width,
                         uint8_t *out) {
  for (const Taps *taps = columns; taps < columns + width; taps++) {
    int32_t red = HALF, green = HALF, blue = HALF;
    const uint8_t *pixel = row + taps->first * channels;
    for (size_t i = 0; i < taps->count; i++, pixel += channels) {
      red += pixel[0] * taps->weights[i];
      green += pixel[1] * taps->weights[i];
      blue += pixel[2] * taps->weights[i];
    }
    *out++ = to_byte(red);
    *out++ = to_byte(green);
    *out++ = to_byte(blue);
  }
}

static void blend_rows(const Raster *source, Taps rows, uint8_t *out) {
  size_t row_bytes = source->size.width * source->channels;
  for (size_t start = 0; start < row_bytes; start += STRIP_BYTES) {
    size_t bytes = row_bytes - start < STRIP_BYTES ? row_bytes - start : STRIP_BYTES;
    int32_t sums[STRIP_BYTES];
    for (size_t x = 0; x < bytes; x++) sums[x] = HALF;
    for (size_t i = 0; i < rows.count; i++) {
      const uint8_t *strip = pixel_at(source, 0, rows.first + i) + start;
      int32_t weight = rows.weights[i];
      for (size_t x = 0; x < bytes; x++) sums[x] += strip[x] * weight;
    }
    for (size_t x = 0; x < bytes; x++) out[start + x] = to_byte(sums[x]);
  }
}

static void replace_pixels(Raster *raster, uint8_t *pixels, Size size, size_t channels) {
  free(raster->owned);
  *raster = (Raster){pixels, size, channels, size.width * channels, pixels};
}

static bool resize_width(Raster *raster, size_t width, Filter filter) {
  if (width == raster->size.width) return true;
  Size size = {width, raster->size.height};
  Taps *columns = make_taps(raster->size.width, width, filter);
  uint8_t *pixels = columns ? malloc(size.height * width * 3) : NULL;
  for (size_t y = 0; pixels && y < size.height; y++)
    resample_row(pixel_at(raster, 0, y), raster->channels, columns, width, pixels + y * width * 3);
  free(columns);
  if (pixels) replace_pixels(raster, pixels, size, 3);
  return pixels;
}

static bool resize_height(Raster *raster, size_t height, Filter filter) {
  if (height == raster->size.height) return true;
  size_t row_bytes = raster->size.width * raster->channels;
  Taps *rows = make_taps(raster->size.height, height, filter);
  uint8_t *pixels = rows ? malloc(height * row_bytes) : NULL;
  for (size_t y = 0; pixels && y < height; y++) blend_rows(raster, rows[y], pixels + y * row_bytes);
  free(rows);
  if (pixels) replace_pixels(raster, pixels, (Size){raster->size.width, height}, raster->channels);
  return pixels;
}

bool resize(Raster *raster, Size size, Filter filter) {
  // Each pass rounds to bytes, so their order shows in the result.
  int64_t rows_lost = (int64_t)raster->size.height - (int64_t)size.height;
  int64_t columns_lost = (int64_t)raster->size.width - (int64_t)size.width;
  bool is_height_first = rows_lost > 0 && rows_lost > 2 * columns_lost;
  if (is_height_first && !resize_height(raster, size.height, filter)) return false;
  return resize_width(raster, size.width, filter) && resize_height(raster, size.height, filter);
}

static bool is_opaque(const Raster *raster) {
  uint8_t alpha = 255;
  for (size_t y = 0; raster->channels == 4 && y < raster->size.height; y++)
    for (size_t x = 0; x < raster->size.width; x++) alpha &= pixel_at(raster, x, y)[3];
  return alpha == 255;
}

bool flatten_onto_white(Raster *raster) {
  if (is_opaque(raster)) return true;
  Size size = raster->size;
  uint8_t *pixels = malloc(size.height * size.width * 3), *out = pixels;
  if (!pixels) return false;
  for (size_t y = 0; y < size.height; y++)
    for (size_t x = 0; x < size.width; x++) {
      const uint8_t *pixel = pixel_at(raster, x, y);
      for (int channel = 0; channel < 3; channel++)
        *out++ = (pixel[channel] * pixel[3] + 255 * (255 - pixel[3]) + 127) / 255;
    }
  replace_pixels(raster, pixels, size, 3);
  return true;
}
