#include "tokenizer/detokenizer.h"

#include "base/utf8.h"

enum { REPLACEMENT_CHARACTER = 0xfffd };

// The ids of `pieces` end where the first forms begin.
static size_t token_count(const Tokenizer *t) {
  return t->pieces.starts.count - 1 - t->first_forms.count;
}

static bool has_text(const Tokenizer *t, int32_t token) {
  return !t->refusal && token >= 0 && (size_t)token < token_count(t) && !has_id(t->skipped, token);
}

static Piece text_of(const Tokenizer *t, int32_t token, bool is_first) {
  Piece piece = piece_of(&t->pieces, token);
  if (!is_first) return piece;
  size_t form = index_of_id(t->first_forms, token);
  if (form < t->first_forms.count) return piece_of(&t->pieces, token_count(t) + form);
  size_t dropped = t->drops_first_space && piece.size && piece.bytes[0] == ' ';
  return (Piece){piece.bytes + dropped, piece.size - dropped};
}

void follow_prompt(Detokenizer *d, const Tokenizer *t, int32_t last_token) {
  d->is_first = !has_text(t, last_token);
}

bool detokenize(Detokenizer *d, const Tokenizer *t, int32_t token, bool is_last) {
  Bytes *pending = &d->pending;
  if (has_text(t, token)) {
    Piece piece = text_of(t, token, d->is_first);
    for (size_t i = 0; i < piece.size; i++) APPEND(pending, piece.bytes[i]);
    d->is_first = false;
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
