// The sizes that a picture or a frame is resized to, as in runtime/inputs/images/families.
#pragma once

#include "vision/raster.h"
#include "vision/vision.h"

// A picture is resized to `fitted` and then to `canvas`. Any tiles are cut from that, and the whole
// of it is resized to `piece`. For most models the three sizes are the same.
typedef struct {
  Size fitted, canvas, piece;
  Size tiles;  // across and down, or zeros
  Size grid;   // a piece's rows of features, across and down
} Layout;

// `image` has been checked, but for its range of pixels.
aotpack_status lay_out(const Vision *vision, const MediaRecord *record, const aotpack_image *image,
                       Layout *layout, aotpack_error *error);

static inline size_t area(Size size) { return size.width * size.height; }
