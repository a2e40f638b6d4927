// What a handle holds, and what its calls share.
#pragma once

#include <stdatomic.h>

#include "native.h"
#include "tokenizer.h"

// The most tokens in one step of a decoder, which bounds the workspace.
enum { CHUNK = 256 };

struct aotpack_model {
  aotpack_info info;
  Description description;
  Tokenizer tokenizer;
  Native native;
  atomic_bool busy;

  Tokens cached;  // the tokens that the cache and the recurrent state have taken in
  bool is_long;   // they were turned by the long context's rotary frequencies
  Mapping cache, state, inputs, output;
};

// Only one call at a time gets past this. It then clears `busy`.
aotpack_status enter(aotpack_model *model, aotpack_error *error);

// Appends the prompt's ids, each of them in the vocabulary.
aotpack_status read_prompt(const aotpack_model *model, const aotpack_prompt *prompt, Tokens *tokens,
                           aotpack_error *error);

// The same, for a prompt that is to be run and to leave `room` in the context.
aotpack_status read_fitting_prompt(const aotpack_model *model, const aotpack_prompt *prompt,
                                   size_t room, Tokens *tokens, aotpack_error *error);

// Cuts the cache down to what it can contribute to `tokens`, short of the last.
void reuse_cache(aotpack_model *model, const Tokens *tokens);

// Whether a sequence of this length needs the long context's rotary frequencies.
bool is_long(const aotpack_model *model, size_t length);

// Runs the tokens from the first that is not cached up to `end`. `output` gets `rows` rows, those
// of the tokens from `first_wanted` on.
aotpack_status step(aotpack_model *model, const Tokens *tokens, size_t end, size_t first_wanted,
                    size_t rows, aotpack_error *error);

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t blocks_for(const aotpack_model *model, size_t tokens) {
  size_t block_size = model->description.model->block_size;
  return (tokens + block_size - 1) / block_size;
}
