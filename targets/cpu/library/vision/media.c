#include "vision/media.h"

#include "base/checksum.h"
#include "base/lower_bound.h"

enum { MAX_IMAGE_SIDE = 65535, MAX_IMAGE_PIXELS = 210000000, MAX_FRAMES = 2048, MAX_FPS = 240 };
enum { SECONDS_A_DAY = 24 * 60 * 60, MAX_MEDIA_TOKENS = 1 << 20 };

static aotpack_status check_clip(const aotpack_image *image, aotpack_error *error) {
  if (!image->frame_count || image->frame_count > MAX_FRAMES)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "frame_count must be from 1 to %d", MAX_FRAMES);
  if (!(image->fps > 0 && image->fps <= MAX_FPS && image->frame_count / image->fps < SECONDS_A_DAY))
    return fail(error, AOTPACK_INVALID_ARGUMENT,
                "fps must be above 0 and at most %d, and the clip shorter than a day", MAX_FPS);
  for (size_t i = 0; i < image->frame_count; i++)
    if (!image->frames[i]) return fail(error, AOTPACK_INVALID_ARGUMENT, "frames[%zu] is NULL", i);
  return AOTPACK_OK;
}

static aotpack_status check_image(aotpack_image *image, aotpack_error *error) {
  if (!image->pixels == !image->frames || (image->pixels && image->frame_count))
    return fail(error, AOTPACK_INVALID_ARGUMENT, "it must have either pixels or frames");
  size_t width = image->width, height = image->height;
  if (!width || !height || width > MAX_IMAGE_SIDE || height > MAX_IMAGE_SIDE ||
      width * height > MAX_IMAGE_PIXELS)
    return fail(error, AOTPACK_INVALID_ARGUMENT,
                "it is %zux%zu, and must have from 1 to %d pixels a side and at most %d in all",
                width, height, MAX_IMAGE_SIDE, MAX_IMAGE_PIXELS);
  if (!image->channels) image->channels = 3;
  if (image->channels != 3 && image->channels != 4)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "channels must be 3 or 4, not %u",
                image->channels);
  if (!image->stride) image->stride = width * image->channels;
  if (image->stride < width * image->channels || image->stride > INT32_MAX)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "stride must be from %zu to %d bytes, not %zu",
                width * image->channels, INT32_MAX, image->stride);
  return image->frames ? check_clip(image, error) : AOTPACK_OK;
}

static aotpack_status read_medium(const Vision *v, Medium *medium, aotpack_error *error) {
  aotpack_image *image = &medium->image;
  TRY(check_image(image, error));
  const char *refusal = image->frames ? v->clip_refusal : v->refusal;
  if (refusal)
    return fail(error, AOTPACK_UNSUPPORTED, "this model takes no %s, because %s",
                image->frames ? "clips" : "pictures", refusal);
  medium->kind = image->frames ? &v->clip : &v->picture;
  TRY(lay_out(v, medium->kind->record, image, &medium->layout, error));
  size_t groups = image->frames ? (image->frame_count - 1) / v->tower->frames + 1 : 1;
  medium->piece_count = area(medium->layout.tiles) + groups;
  return AOTPACK_OK;
}

aotpack_status read_media(const Vision *v, const aotpack_image *images, size_t count,
                          size_t most_tokens, Media *media, aotpack_error *error) {
  if (most_tokens > MAX_MEDIA_TOKENS) most_tokens = MAX_MEDIA_TOKENS;
  for (size_t i = 0, tokens = 0; i < count; i++) {
    Medium medium = {.image = images[i]};
    aotpack_error reason;
    aotpack_status status = read_medium(v, &medium, &reason);
    if (status) return fail(error, status, "cannot use image %zu: %s", i, reason.message);
    if ((tokens += medium.piece_count * area(medium.layout.grid)) > most_tokens)
      return fail(error, AOTPACK_TOO_LONG,
                  "the images alone take at least %zu tokens, and there is room for %zu. Lower "
                  "max_pixels, or send fewer.",
                  tokens, most_tokens);
    APPEND(media, medium);
  }
  return media->failed ? out_of_memory(error) : AOTPACK_OK;
}

static bool takes_features(const Vision *v, int32_t token) {
  return (v->picture.record && token == v->picture.record->token_id) ||
         (v->clip.record && token == v->clip.record->token_id);
}

static size_t next_to_fill(const Vision *v, const Tokens *tokens, size_t from) {
  while (from < tokens->count && !takes_features(v, tokens->items[from])) from++;
  return from;
}

static bool has_its_tokens(const MediaPiece *piece, const Tokens *tokens, int32_t token_id) {
  if (piece->end > tokens->count) return false;
  for (size_t at = piece->start; at < piece->end; at++) {
    bool is_filled = (at - piece->start) % piece->grid.width < piece->filled_across;
    if (is_filled != (tokens->items[at] == token_id)) return false;
  }
  return true;
}

// Text counts on all of M-RoPE's axes, and resumes past the highest position so far.
static void give_positions(const Vision *v, const Medium *medium, const MediaPiece *previous,
                           MediaPiece *piece) {
  const MediaRecord *record = medium->kind->record;
  piece->origin = previous->following + piece->start - previous->end;
  if (record->is_one_run && medium->image.frames && piece->index) {
    float seconds = v->tower->frames / medium->image.fps;
    piece->origin = previous->origin;
    piece->time =
        piece->index * (record->ticks_per_second ? seconds * record->ticks_per_second : 1);
  }
  size_t side = piece->grid.width > piece->grid.height ? piece->grid.width : piece->grid.height;
  piece->following = piece->origin + (piece->time < side ? side : piece->time + 1);
}

aotpack_status place_pieces(const Vision *v, const Media *media, const Tokens *tokens,
                            MediaPieces *pieces, aotpack_error *error) {
  MediaPiece previous = {};
  bool is_placed = true;
  for (size_t m = 0; m < media->count; m++) {
    const Medium *medium = &media->items[m];
    for (size_t index = 0; is_placed && index < medium->piece_count; index++) {
      MediaPiece piece = {.medium = m, .index = index, .grid = medium->layout.grid};
      piece.filled_across = piece.grid.width;
      piece.grid.width += *medium->kind->forms[ROW_BREAK] != 0;
      piece.start = next_to_fill(v, tokens, previous.end);
      piece.end = piece.start + area(piece.grid);
      is_placed = has_its_tokens(&piece, tokens, medium->kind->record->token_id);
      give_positions(v, medium, &previous, &piece);
      APPEND(pieces, piece);
      previous = piece;
    }
  }
  if (!is_placed || next_to_fill(v, tokens, previous.end) < tokens->count)
    return fail(error, AOTPACK_INVALID_ARGUMENT,
                "the prompt holds the model's token for a picture or a clip, with no image for it");
  return pieces->failed ? out_of_memory(error) : AOTPACK_OK;
}

size_t frame_of(const Vision *v, const Medium *medium, size_t piece, size_t place_in_group) {
  size_t count = medium->image.frame_count, frame = piece * v->tower->frames + place_in_group;
  return frame < count ? frame : count - !!count;
}

Raster raster_of(const Medium *medium, size_t frame) {
  const aotpack_image *image = &medium->image;
  const uint8_t *pixels = image->frames ? image->frames[frame] : image->pixels;
  return (Raster){pixels, {image->width, image->height}, image->channels, image->stride, NULL};
}

static uint64_t mix(uint64_t digest, const void *data, size_t size) {
  uint64_t pair[] = {digest, checksum(data, size)};
  return checksum((const uint8_t *)pair, sizeof pair);
}

static uint64_t digest_of_frames(const Vision *v, const Medium *medium, size_t piece) {
  const aotpack_image *image = &medium->image;
  uint32_t shape[] = {image->width, image->height, image->channels, !image->frames};
  uint64_t digest = mix(mix(0, shape, sizeof shape), &medium->layout, sizeof medium->layout);
  for (size_t place = 0; place < (image->frames ? v->tower->frames : 1); place++) {
    Raster frame = raster_of(medium, frame_of(v, medium, piece, place));
    for (size_t y = 0; y < image->height; y++)
      digest = mix(digest, pixel_at(&frame, 0, y), frame.size.width * frame.channels);
  }
  return digest;
}

void digest_pieces(const Vision *v, const Media *media, MediaPieces *pieces) {
  for (size_t i = 0; i < pieces->count; i++) {
    MediaPiece *piece = &pieces->items[i];
    const Medium *medium = &media->items[piece->medium];
    // A picture's pieces all come from the same pixels.
    piece->digest = medium->image.pixels && piece->index
                        ? mix(piece[-1].digest, &piece->index, sizeof piece->index)
                        : digest_of_frames(v, medium, piece->index);
  }
}

const MediaPiece *piece_up_to(const MediaPieces *pieces, size_t position) {
  size_t after = LOWER_BOUND(i, pieces->count, pieces->items[i].start <= position);
  return after ? &pieces->items[after - 1] : NULL;
}

MediaPiece *find_encoded(const MediaPieces *pieces, const MediaPiece *wanted) {
  for (size_t i = 0; i < pieces->count; i++) {
    MediaPiece *piece = &pieces->items[i];
    // With the grid, so that not even a collision could give too few rows.
    if (piece->features && piece->digest == wanted->digest &&
        piece->filled_across == wanted->filled_across && piece->grid.height == wanted->grid.height)
      return piece;
  }
  return NULL;
}

void free_pieces(MediaPieces *pieces) {
  for (size_t i = 0; i < pieces->count; i++) free(pieces->items[i].features);
  free(pieces->items);
  *pieces = (MediaPieces){};
}
