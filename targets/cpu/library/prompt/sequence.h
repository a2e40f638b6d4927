// A prompt that is ready to run, and any answer so far.
#pragma once

#include "vision/media.h"

typedef struct {
  Tokens tokens;
  Media media;
  MediaPieces pieces;  // until the conversation takes them over
} Sequence;

static inline void free_sequence(Sequence *sequence) {
  free(sequence->tokens.items);
  free(sequence->media.items);
  free_pieces(&sequence->pieces);
}
