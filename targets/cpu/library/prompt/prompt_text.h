// A prompt's text, which knows the parts of it that are a user's own words.
#pragma once

#include "base/list.h"

typedef struct {
  size_t start, end;
} Span;

typedef struct {
  Bytes bytes;  // UTF-8, with no NUL at the end
  // In order. No special token or placeholder is found in these bytes, or across their edges.
  LIST(Span) literals;
} PromptText;

// Special tokens hold in what this appends.
void append_markup(PromptText *text, const char *bytes, size_t size);

void append_literal(PromptText *text, const char *bytes, size_t size);

// Appends those bytes of another, each as what it is there.
void append_part(PromptText *text, const PromptText *other, Span part);

bool touches_literal(const PromptText *text, Span span);

static inline bool ran_out_of_memory(const PromptText *text) {
  return text->bytes.failed || text->literals.failed;
}

void free_prompt_text(PromptText *text);
