// Resizes and cuts a prompt's media, and runs the vision tower on the pieces.
#pragma once

#include "call.h"
#include "vision/media.h"

// Gives features to each piece that has none. Those that are done keep theirs if it fails.
aotpack_status encode_pieces(Native *native, const Vision *vision, const Media *media,
                             MediaPieces *pieces, aotpack_error *error);

// Writes one row of a piece's features, with the tower's outputs side by side.
void copy_features(const Vision *vision, const MediaPiece *piece, size_t row, float *out);
