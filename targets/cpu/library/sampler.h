// Chooses the next token from a row of logits.
#pragma once

#include "heap.h"
#include "status.h"

typedef struct {
  aotpack_sampling settings;
  uint64_t random;
  Heap ranking;
  Tokens likeliest;
} Sampler;

aotpack_status start_sampler(Sampler *sampler, const aotpack_sampling *settings,
                             aotpack_error *error);

// Overwrites the logits.
aotpack_status sample(Sampler *sampler, float *logits, size_t count, int32_t *token,
                      aotpack_error *error);

void free_sampler(Sampler *sampler);
