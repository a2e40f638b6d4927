// What a handle holds.
#pragma once

#include <stdatomic.h>

#include "call.h"
#include "generation/conversation.h"
#include "pooling/pooler.h"
#include "prompt/chat.h"
#include "tokenizer/tokenizer.h"
#include "vision/vision.h"

struct aotpack_model {
  aotpack_info info;
  Description description;
  Tokenizer tokenizer;
  Chat chat;
  Vision vision;
  Pooler pooler;
  Native native;
  atomic_bool busy;

  Conversation conversation;
  Mapping cache, state, inputs, output;
};

// Sets `busy`, or fails if another call has. The caller clears it.
aotpack_status acquire(aotpack_model *model, aotpack_error *error);

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t blocks_for(const aotpack_model *model, size_t tokens) {
  size_t block_size = model->description.model->block_size;
  return (tokens + block_size - 1) / block_size;
}
