// Turns text, token ids or messages into a sequence that is safe to run.
#pragma once

#include "model.h"

// Whether the model's default prompt goes before this one, which read_prompt has accepted.
bool gets_default_prompt(const aotpack_model *model, const aotpack_prompt *prompt);

// Fills in an empty sequence, which the caller frees either way. Each id is in the vocabulary. It
// fails if the prompt is empty, or leaves under `room` tokens of context.
aotpack_status read_prompt(const aotpack_model *model, const aotpack_prompt *prompt, size_t room,
                           Sequence *sequence, aotpack_error *error);
