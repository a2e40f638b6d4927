#include "vision/tower.h"

#include "vision/tower_inputs.h"

typedef struct {
  Native *native;
  const Vision *vision;
  // The last frame that was resized, since all of a picture's tiles are cut from it.
  const Medium *medium;
  size_t frame;
  Raster canvas;
} Tower;

static aotpack_status draw_canvas(Tower *tower, const Medium *medium, size_t frame,
                                  aotpack_error *error) {
  if (tower->medium == medium && tower->frame == frame) return AOTPACK_OK;
  TRY(check_cancellation(tower->native, error));
  free(tower->canvas.owned);
  *tower = (Tower){tower->native, tower->vision, medium, frame, raster_of(medium, frame)};
  Filter filter = medium->kind->record->filter;
  bool is_drawn = flatten_onto_white(&tower->canvas) &&
                  resize(&tower->canvas, medium->layout.fitted, filter) &&
                  resize(&tower->canvas, medium->layout.canvas, filter);
  return is_drawn ? AOTPACK_OK : out_of_memory(error);
}

// The caller frees what `frames` own.
static aotpack_status cut_piece(Tower *tower, const Medium *medium, size_t index, Raster *frames,
                                aotpack_error *error) {
  const Layout *layout = &medium->layout;
  for (size_t place = 0; place < tower->vision->tower->frames; place++) {
    size_t frame = frame_of(tower->vision, medium, index, place);
    if (place && frame != tower->frame && !frames[place - 1].owned) {
      frames[place - 1].owned = tower->canvas.owned;  // it must outlast the next canvas
      tower->canvas.owned = NULL;
    }
    TRY(draw_canvas(tower, medium, frame, error));
    Raster *cut = &frames[place];
    *cut = tower->canvas;
    cut->owned = NULL;
    if (index < area(layout->tiles)) {
      size_t row = index / layout->tiles.width, column = index % layout->tiles.width;
      cut->pixels = pixel_at(cut, column * layout->piece.width, row * layout->piece.height);
      cut->size = layout->piece;
    }
    if (!resize(cut, layout->piece, medium->kind->record->filter)) return out_of_memory(error);
  }
  return AOTPACK_OK;
}

static aotpack_status make_inputs(Tower *tower, const Medium *medium, size_t index,
                                  aot_tensor *tensors, aotpack_error *error) {
  Raster frames[MAX_FRAMES_AT_ONCE] = {};
  aotpack_status status = cut_piece(tower, medium, index, frames, error);
  if (status == AOTPACK_OK && !make_tower_inputs(tower->vision, medium, frames, tensors))
    status = out_of_memory(error);
  for (size_t i = 0; i < MAX_FRAMES_AT_ONCE; i++) free(frames[i].owned);
  return status;
}

// The tower's outputs lie one after another in `features`.
static aotpack_status run_tower(Tower *tower, const Medium *medium, size_t index, float *features,
                                aotpack_error *error) {
  const Vision *v = tower->vision;
  size_t rows = area(medium->layout.grid), count = v->inputs.count;
  aot_tensor tensors[MAX_TOWER_TENSORS] = {};
  for (size_t i = 0; i < v->output_widths.count; i++) {
    tensors[count++] = (aot_tensor){features, rows, v->output_widths.items[i]};
    features += rows * v->output_widths.items[i];
  }
  aotpack_status status = make_inputs(tower, medium, index, tensors, error);
  size_t tallest = rows + 1;  // there is one more bound than there are windows
  if (status == AOTPACK_OK)
    status = call_program(tower->native, v->tower->program, tensors, count, tallest, error);
  for (size_t i = 0; i < v->inputs.count; i++) free(tensors[i].data);
  return status;
}

static aotpack_status encode_piece(Tower *tower, const Media *media, MediaPieces *pieces,
                                   MediaPiece *piece, aotpack_error *error) {
  const Medium *medium = &media->items[piece->medium];
  size_t bytes = area(medium->layout.grid) * tower->vision->feature_width * sizeof(float);
  float *features = malloc(bytes);
  if (!features) return out_of_memory(error);
  const MediaPiece *twin = find_encoded(pieces, piece);
  aotpack_status status = AOTPACK_OK;
  if (twin)
    memcpy(features, twin->features, bytes);
  else
    status = run_tower(tower, medium, piece->index, features, error);
  if (status == AOTPACK_OK)
    piece->features = features;
  else
    free(features);
  return status;
}

aotpack_status encode_pieces(Native *native, const Vision *vision, const Media *media,
                             MediaPieces *pieces, aotpack_error *error) {
  Tower tower = {.native = native, .vision = vision};
  aotpack_status status = AOTPACK_OK;
  for (size_t i = 0; i < pieces->count && status == AOTPACK_OK; i++)
    if (!pieces->items[i].features)
      status = encode_piece(&tower, media, pieces, &pieces->items[i], error);
  free(tower.canvas.owned);
  if (tower.medium) unmap(&native->workspace);  // a tower's is far larger than a decoder needs
  return status;
}

void copy_features(const Vision *v, const MediaPiece *piece, size_t row, float *out) {
  size_t rows = piece->filled_across * piece->grid.height;
  const float *output = piece->features;
  for (size_t i = 0; i < v->output_widths.count; i++) {
    size_t width = v->output_widths.items[i];
    memcpy(out, output + row * width, width * sizeof *out);
    out += width;
    output += rows * width;
  }
}
