// The tables of build/library_vision.py.
#pragma once

#include "description.h"

typedef struct {
  const char *refusal, *clip_refusal;  // why the model takes none, or NULL
} Vision;

aotpack_status load_vision(Vision *vision, const Description *description, aotpack_error *error);
