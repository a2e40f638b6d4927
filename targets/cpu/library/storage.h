// Where a model's data is kept: a folder for a shared library, and one file for a static one.
#pragma once

#include "model.h"

typedef struct {
  const char *folder;  // or NULL, for the three below
  int descriptor;
  uint64_t offset, length;
} Location;

// Fills in the description, the tokenizer and the weights. It checks each size, and with `verify`
// each checksum.
aotpack_status load_model_data(aotpack_model *model, Location location, bool verify,
                               aotpack_error *error);
