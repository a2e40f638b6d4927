#include "detokenizer.h"

#include "lower_bound.h"
#include "utf8.h"

enum { REPLACEMENT_CHARACTER = 0xfffd };

static bool is_special(const Tokenizer *t, int32_t token) {
  size_t at = LOWER_BOUND(i, t->specials.count, t->specials.items[i] < token);
  return at < t->specials.count && t->specials.items[at] == token;
}

bool detokenize(Detokenizer *d, const Tokenizer *t, int32_t token, bool is_last) {
  Bytes *pending = &d->pending;
  if (!t->refusal && !is_special(t, token)) {
    Piece piece = piece_of(&t->vocabulary, token);
    for (size_t i = 0; i < piece.size; i++) APPEND(pending, piece.bytes[i]);
  }
  d->text.count = 0;
  size_t at = 0;
  for (size_t used; at < pending->count; at += used) {
    int32_t character = utf8_decode(pending->items + at, pending->count - at, &used);
    if (character == UTF8_INCOMPLETE && !is_last) break;
    utf8_append(&d->text, character < 0 ? REPLACEMENT_CHARACTER : character);
  }
  APPEND(&d->text, 0);
  pending->count -= at;
  if (at) memmove(pending->items, pending->items + at, pending->count);
  return !pending->failed && !d->text.failed;
}

void free_detokenizer(Detokenizer *d) {
  free(d->pending.items);
  free(d->text.items);
}
