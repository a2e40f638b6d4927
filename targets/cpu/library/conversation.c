#include "model.h"

static bool needs_long_rope(const aotpack_model *model, size_t length) {
  size_t threshold = model->description.model->long_context_after;
  return threshold && length > threshold;
}

void start_afresh(aotpack_model *model, size_t length) {
  model->conversation.cached.count = 0;
  model->conversation.long_rope = needs_long_rope(model, length);
}

size_t reuse_prefix(aotpack_model *model, const Sequence *sequence) {
  const Tokens *tokens = &sequence->tokens;
  Tokens *cached = &model->conversation.cached;
  size_t shared = 0, most = min_size(cached->count, tokens->count - 1);
  while (shared < most && cached->items[shared] == tokens->items[shared]) shared++;
  bool cannot_rewind = model->description.model->state_bytes && shared < cached->count;
  cached->count = shared;
  if (cannot_rewind || model->conversation.long_rope != needs_long_rope(model, tokens->count))
    start_afresh(model, tokens->count);
  return cached->count;
}

aotpack_status compute_logits(aotpack_model *model, const Sequence *sequence,
                              aotpack_error *error) {
  Conversation *conversation = &model->conversation;
  size_t length = sequence->tokens.count;
  if (conversation->long_rope != needs_long_rope(model, length)) start_afresh(model, length);
  while (conversation->cached.count < length) {
    size_t end = min_size(length, conversation->cached.count + PREFILL_CHUNK);
    TRY(step(model, sequence, end, end - 1, end == length, error));
  }
  return AOTPACK_OK;
}

void free_conversation(Conversation *conversation) {
  free(conversation->cached.items);
  *conversation = (Conversation){};
}
