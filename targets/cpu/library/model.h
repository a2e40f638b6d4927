// What a handle holds, and what its calls share.
#pragma once

#include <stdatomic.h>

#include "native.h"
#include "tokenizer.h"

// The most tokens in one step of a decoder. Chunked prefill bounds the workspace.
enum { PREFILL_CHUNK = 256 };

struct aotpack_model {
  aotpack_info info;
  Description description;
  Tokenizer tokenizer;
  Native native;
  atomic_bool busy;

  Tokens cached;   // the tokens in the KV cache and the recurrent state
  bool long_rope;  // they were cached with LongRoPE's long frequencies
  Mapping cache, state, inputs, output;
};

// Sets `busy`, or fails if another call has. The caller clears it.
aotpack_status acquire(aotpack_model *model, aotpack_error *error);

// Whether the model's default prompt goes before this one, which read_prompt has accepted.
bool gets_default_prompt(const aotpack_model *model, const aotpack_prompt *prompt);

// Appends the prompt's ids, each of them in the vocabulary.
aotpack_status read_prompt(const aotpack_model *model, const aotpack_prompt *prompt, Tokens *tokens,
                           aotpack_error *error);

// The same, but fails if the prompt is empty or leaves under `room` tokens of context.
aotpack_status read_fitting_prompt(const aotpack_model *model, const aotpack_prompt *prompt,
                                   size_t room, Tokens *tokens, aotpack_error *error);

// Prefix caching: truncates the cache to the prefix shared with all but the last of `tokens`.
void reuse_prefix(aotpack_model *model, const Tokens *tokens);

// Whether a sequence of this length needs LongRoPE's long frequencies.
bool needs_long_rope(const aotpack_model *model, size_t length);

// Runs the tokens from the first that is not cached up to `end`. `output` gets `rows` rows, those
// of the tokens from `first_wanted` on.
aotpack_status step(aotpack_model *model, const Tokens *tokens, size_t end, size_t first_wanted,
                    size_t rows, aotpack_error *error);

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t blocks_for(const aotpack_model *model, size_t tokens) {
  size_t block_size = model->description.model->block_size;
  return (tokens + block_size - 1) / block_size;
}
