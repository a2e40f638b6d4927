// Computes one vector for each input: its hidden rows are pooled, and pass the model's head.
#pragma once

#include "model.h"

// Either prompts, or texts that are each read alone or after a query.
typedef struct {
  const char *name;  // what an error calls one, before its index; NULL if there is only one
  const aotpack_prompt *prompts;
  const char *const *texts;
  const char *query;
} PoolingInputs;

// Writes result_width floats for each of the inputs in `range`.
aotpack_status pool_inputs(aotpack_model *model, const PoolingInputs *inputs, Span range,
                           float *results, aotpack_error *error);
