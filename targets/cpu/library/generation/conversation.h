// The one sequence whose keys, values and state a handle keeps between calls.
#pragma once

#include "base/status.h"
#include "prompt/sequence.h"

// The most tokens in one step of a decoder. Chunked prefill bounds the workspace.
enum { PREFILL_CHUNK = 256 };

typedef struct {
  Tokens cached;       // the tokens in the KV cache and the recurrent state
  bool long_rope;      // they were cached with LongRoPE's long frequencies
  MediaPieces pieces;  // of the last prompt, with their features
} Conversation;

// Prefix caching: cuts the cache to what it shares with all but the sequence's last token. Returns
// how many tokens stay. It takes over the sequence's pieces, with any features that it has for
// them.
size_t reuse_prefix(aotpack_model *model, Sequence *sequence);

// Empties the cache, for a sequence of this length to be computed from its start.
void start_afresh(aotpack_model *model, size_t length);

// Computes all that is not cached, and leaves the last token's logits in the handle's `output`.
aotpack_status compute_logits(aotpack_model *model, const Sequence *sequence, aotpack_error *error);

// Runs the tokens from the first that is not cached up to `end`. `output` gets `rows` rows, those
// of the tokens from `first_wanted` on.
aotpack_status step(aotpack_model *model, const Sequence *sequence, size_t end, size_t first_wanted,
                    size_t rows, aotpack_error *error);

void free_conversation(Conversation *conversation);
