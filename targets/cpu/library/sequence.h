// A prompt that is ready to run, and any answer so far.
#pragma once

#include "list.h"

typedef struct {
  Tokens tokens;
} Sequence;

static inline void free_sequence(Sequence *sequence) { free(sequence->tokens.items); }
