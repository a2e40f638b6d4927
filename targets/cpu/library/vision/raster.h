// Resizes pixels to the same bytes as Pillow 13, which the Python runtime uses.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
  size_t width, height;
} Size;

typedef struct {
  const uint8_t *pixels;
  Size size;
  size_t channels, stride;  // a fourth channel is passed over, but by flatten_onto_white
  void *owned;              // what the caller frees, or NULL if the pixels are another's
} Raster;

// Pillow's numbers for them.
typedef enum { LANCZOS = 1, BILINEAR = 2, BICUBIC = 3 } Filter;

// These two change a raster in place, and never write to its pixels. False if memory ran out.
bool flatten_onto_white(Raster *raster);
bool resize(Raster *raster, Size size, Filter filter);

static inline const uint8_t *pixel_at(const Raster *raster, size_t x, size_t y) {
  return raster->pixels + y * raster->stride + x * raster->channels;
}
