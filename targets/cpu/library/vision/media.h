// A prompt's pictures and clips, and the pieces of them that the tower encodes at once.
#pragma once

#include "base/list.h"
#include "vision/layout.h"

typedef struct {
  aotpack_image image;  // checked, and with its defaults filled in
  const MediaKind *kind;
  Layout layout;
  size_t piece_count;  // any tiles and then the whole, or the groups of frames
} Medium;

typedef struct {
  size_t medium, index;  // which piece of which, in the prompt that is being computed
  uint64_t digest;       // of all that its features depend on
  size_t start, end;     // among the tokens
  Size grid;             // of those tokens
  size_t filled_across;  // fewer than the grid's width where a mark ends each row
  size_t origin, time;   // M-RoPE's position of its first row and column, and the ticks after that
  size_t following;      // M-RoPE's position of the text after it
  float *features;       // once the tower has run
} MediaPiece;

typedef LIST(Medium) Media;
typedef LIST(MediaPiece) MediaPieces;

// Checks and lays out the images, and reads none of their pixels. It fails if they alone take more
// than `most_tokens`.
aotpack_status read_media(const Vision *vision, const aotpack_image *images, size_t count,
                          size_t most_tokens, Media *media, aotpack_error *error);

// Finds each piece's tokens. It fails if any other token would need a row of features.
aotpack_status place_pieces(const Vision *vision, const Media *media, const Tokens *tokens,
                            MediaPieces *pieces, aotpack_error *error);

// Sets each piece's digest, from its pixels.
void digest_pieces(const Vision *vision, const Media *media, MediaPieces *pieces);

// The last piece that starts at or before that token, or NULL.
const MediaPiece *piece_up_to(const MediaPieces *pieces, size_t position);

// One of `pieces` that has the features which `wanted` needs, or NULL.
MediaPiece *find_encoded(const MediaPieces *pieces, const MediaPiece *wanted);

// The last frame stands for any after it, so that a picture or an odd frame fills a group.
size_t frame_of(const Vision *vision, const Medium *medium, size_t piece, size_t place_in_group);

Raster raster_of(const Medium *medium, size_t frame);

void free_pieces(MediaPieces *pieces);
