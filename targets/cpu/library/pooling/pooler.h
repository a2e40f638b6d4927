// How an embedder or a classifier turns hidden rows into its result.
#pragma once

#include <stdlib.h>

#include "description.h"
#include "pooling/activation.h"

typedef enum { CLS, LAST, MEAN, MEAN_SQRT_LENGTH, WEIGHTED_MEAN, MAXIMUM, POOLINGS } Pooling;

typedef struct {
  Pooling pooling;
  Activation activation;
  size_t whole_width, embedding_width;  // before and after sentence-transformers' truncate_dim
  const char *default_prompt;           // NULL if the model has none
  size_t pooled_from;                   // in a text that follows the default prompt
  size_t label_count;                   // a classifier has these, and no embedding_width
  const char **labels;
} Pooler;

// Leaves it empty for a model that generates.
aotpack_status load_pooler(Pooler *pooler, const Description *description, aotpack_error *error);

void free_pooler(Pooler *pooler);

static inline size_t result_width(const Pooler *pooler) {
  return pooler->embedding_width + pooler->label_count;
}

// It follows "this model".
static inline const char *task_of(const Pooler *pooler) {
  return pooler->embedding_width ? "embeds" : pooler->label_count ? "classifies" : "generates";
}
