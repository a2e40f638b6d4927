#include "prompt/prompt_text.h"

#include <string.h>

#include "base/lower_bound.h"

void append_markup(PromptText *text, const char *bytes, size_t size) {
  if (!size || !MAKE_ROOM(&text->bytes, text->bytes.count + size)) return;
  memcpy(text->bytes.items + text->bytes.count, bytes, size);
  text->bytes.count += size;
}

void append_literal(PromptText *text, const char *bytes, size_t size) {
  size_t start = text->bytes.count;
  append_markup(text, bytes, size);
  if (text->bytes.count > start) APPEND(&text->literals, ((Span){start, start + size}));
}

static size_t first_literal_after(const PromptText *text, size_t position) {
  return LOWER_BOUND(i, text->literals.count, text->literals.items[i].end <= position);
}

void append_part(PromptText *text, const PromptText *other, Span part) {
  const char *bytes = (const char *)other->bytes.items;
  for (size_t at = part.start, next = first_literal_after(other, at); at < part.end; next++) {
    bool is_left = next < other->literals.count && other->literals.items[next].start < part.end;
    Span literal = is_left ? other->literals.items[next] : (Span){part.end, part.end};
    size_t start = literal.start > at ? literal.start : at;
    size_t end = literal.end < part.end ? literal.end : part.end;
    append_markup(text, bytes + at, start - at);
    append_literal(text, bytes + start, end - start);
    at = end;
  }
}

bool touches_literal(const PromptText *text, Span span) {
  size_t next = first_literal_after(text, span.start);
  return next < text->literals.count && text->literals.items[next].start < span.end;
}

void free_prompt_text(PromptText *text) {
  free(text->bytes.items);
  free(text->literals.items);
}
