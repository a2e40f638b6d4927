#include "tokenizer/added_tokens.h"

#include "base/lower_bound.h"

enum { METASPACE = 0x2581 };

// A normalizer may put a metaspace before a token, which then takes a user's last space.
static bool has_literal(Text text) {
  for (size_t i = text.count > 1 && (text.items[0] & CODE_POINT) == METASPACE; i < text.count; i++)
    if (text.items[i] & LITERAL) return true;
  return false;
}

static const AddedToken *longest_at_start(const Tokenizer *t, AddedTokens added, Text text) {
  const uint32_t *spellings = t->added_text.items, first = text.items[0] & CODE_POINT;
  size_t at = LOWER_BOUND(i, added.count, spellings[added.items[i].start] < first);
  for (; at < added.count && spellings[added.items[at].start] == first; at++) {
    const AddedToken *token = &added.items[at];
    if (starts_with(text, (Text){spellings + token->start, token->length}) &&
        !(has_literal(slice(text, 0, token->length)) && has_id(t->vocabulary.reserved, token->id)))
      return token;
  }
  return NULL;
}

// Before the start of the text, `at` has wrapped around to past its end.
static bool is_kind_at(const Stage *stage, Text text, size_t at, Kind kind) {
  return at < text.count && kind_of(stage->table, text.items[at]) == kind;
}

const AddedToken *next_added_token(const Tokenizer *t, const Stage *stage, Text text, size_t *at,
                                   Span *span) {
  AddedTokens added = stage->kind == ADDED_TOKENS ? t->added : t->added_normalized;
  for (size_t from = *at; added.count && *at < text.count;) {
    const AddedToken *token = longest_at_start(t, added, slice(text, *at, text.count));
    size_t start = *at, end = *at += token ? token->length : 1;
    if (!token) continue;
    if (token->options & SINGLE_WORD &&
        (is_kind_at(stage, text, start - 1, LETTER) || is_kind_at(stage, text, end, LETTER)))
      continue;
    while (token->options & STRIP_LEFT && start > from && is_kind_at(stage, text, start - 1, SPACE))
      start--;
    while (token->options & STRIP_RIGHT && is_kind_at(stage, text, end, SPACE)) end++;
    *span = (Span){start, end};
    return token;
  }
  return NULL;
}
