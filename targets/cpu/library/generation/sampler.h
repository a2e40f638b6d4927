// One answer's sampling state: its settings, and the penalties of runtime/engine/sampler.py.
#pragma once

#include "base/list.h"
#include "call.h"

typedef struct {
  aot_draw draw;
  float repetition_penalty, presence_penalty, frequency_penalty;
  size_t vocab_size;
  // Both stay empty with no penalty.
  Tokens seen;       // each token of the prompt and the answer, once
  uint32_t *counts;  // by token: 0 if it is not seen, or else 1 more than the answer has of it
} Sampler;

// Checks the settings, and fills in the model's own if they ask for that.
aotpack_status start_sampler(Sampler *sampler, aotpack_sampling settings,
                             const Description *description, aotpack_error *error);

aotpack_status record_prompt(Sampler *sampler, const Tokens *prompt, aotpack_error *error);

// Applies the penalties to the logits in place, and draws the answer's next token.
aotpack_status sample_token(Sampler *sampler, Native *native, float *logits, int32_t *token,
                            aotpack_error *error);

void free_sampler(Sampler *sampler);
