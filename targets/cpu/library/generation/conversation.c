#include "model.h"
#include "vision/tower.h"

static bool needs_long_rope(const aotpack_model *model, size_t length) {
  size_t threshold = model->description.model->long_context_after;
  return threshold && length > threshold;
}

void start_afresh(aotpack_model *model, size_t length) {
  model->conversation.cached.count = 0;
  model->conversation.long_rope = needs_long_rope(model, length);
}

// Pictures' tokens are all alike, so their pieces must be compared too.
static size_t before_first_change(const MediaPieces *old, const MediaPieces *new, size_t shared) {
  for (size_t i = 0; i < new->count && new->items[i].start < shared; i++) {
    const MediaPiece *piece = &new->items[i], *before = i < old->count ? &old->items[i] : NULL;
    if (!before || before->digest != piece->digest || before->start != piece->start ||
        before->origin != piece->origin || before->time != piece->time)
      return piece->start;
  }
  return shared;
}

static void take_over_pieces(Conversation *conversation, MediaPieces *pieces) {
  for (size_t i = 0; i < pieces->count; i++) {
    MediaPiece *before = find_encoded(&conversation->pieces, &pieces->items[i]);
    if (!before) continue;
    pieces->items[i].features = before->features;
    before->features = NULL;
  }
  free_pieces(&conversation->pieces);
  conversation->pieces = *pieces;
  *pieces = (MediaPieces){};
}

// A piece whose tokens attend to each other is computed in one step. This is the one that a cut
// before `position` would split, or NULL.
static const MediaPiece *split_by(const aotpack_model *model, size_t position) {
  const MediaPiece *piece = piece_up_to(&model->conversation.pieces, position);
  bool is_inside = piece && piece->start < position && position < piece->end;
  return is_inside && model->vision.tower->attends_both_ways ? piece : NULL;
}

size_t reuse_prefix(aotpack_model *model, Sequence *sequence) {
  const Tokens *tokens = &sequence->tokens;
  Tokens *cached = &model->conversation.cached;
  size_t shared = 0, most = min_size(cached->count, tokens->count - 1);
  while (shared < most && cached->items[shared] == tokens->items[shared]) shared++;
  shared = before_first_change(&model->conversation.pieces, &sequence->pieces, shared);
  take_over_pieces(&model->conversation, &sequence->pieces);
  const MediaPiece *split = split_by(model, shared);
  if (split) shared = split->start;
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
  TRY(encode_pieces(&model->native, &model->vision, &sequence->media, &conversation->pieces,
                    error));
  while (conversation->cached.count < length) {
    size_t end = min_size(length, conversation->cached.count + PREFILL_CHUNK);
    const MediaPiece *split = split_by(model, end);
    if (split) end = split->end;
    TRY(step(model, sequence, end, end - 1, end == length, error));
  }
  return AOTPACK_OK;
}

void free_conversation(Conversation *conversation) {
  free(conversation->cached.items);
  free_pieces(&conversation->pieces);
  *conversation = (Conversation){};
}
