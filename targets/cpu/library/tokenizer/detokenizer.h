// Incremental detokenization, which holds back incomplete UTF-8 characters.
#pragma once

#include "tokenizer/tokenizer.h"

typedef struct {
  Bytes pending;  // the start of a character
  Bytes text;     // what the last token completed, and a NUL
  bool is_first;  // no text has come before, so a decoder may drop a leading space
} Detokenizer;

// For an answer to a prompt that ends in this token. Without the call, it follows plain text.
void follow_prompt(Detokenizer *detokenizer, const Tokenizer *tokenizer, int32_t last_token);

// With `is_last`, nothing is held back. A token of -1 adds no bytes. False if memory ran out.
bool detokenize(Detokenizer *detokenizer, const Tokenizer *tokenizer, int32_t token, bool is_last);

void free_detokenizer(Detokenizer *detokenizer);
