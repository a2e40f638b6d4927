// Byte-level BPE as the `tokenizers` library does it, from build/library_tokenizer.py's tables.
#pragma once

#include "bpe.h"
#include "prompt_text.h"
#include "unicode.h"

typedef struct {
  uint32_t normalizes, digits_apart;
  uint32_t longest_number;  // 0 for ByteLevel's own pattern
} TokenizerSettings;

typedef struct {
  int32_t id;
  uint32_t start, length;  // in added_text
  uint32_t takes_spaces;   // lstrip: it absorbs the spaces before it
} AddedToken;

typedef ARRAY(AddedToken) AddedTokens;  // by first character, and then longest first

typedef struct {
  Sections *sections;
  const char *refusal;  // why there are no tables, or NULL
  const TokenizerSettings *settings;
  Unicode unicode;
  Vocabulary vocabulary;
  AddedTokens added, added_normalized;
  ARRAY(uint32_t) added_text;
  ARRAY(int32_t) placeholders;  // sorted, as specials are. Only markup may spell either.
  ARRAY(int32_t) specials, opening, closing;
} Tokenizer;

// The caller frees `sections`.
aotpack_status load_tokenizer(Tokenizer *tokenizer, const char *path, aotpack_error *error);

// The same once `sections` is loaded. `path` is only for messages.
aotpack_status read_tokenizer(Tokenizer *tokenizer, const char *path, aotpack_error *error);

// Appends to `tokens`. With `framed`, the text gets the tokenizer's start and end tokens.
aotpack_status encode_text(const Tokenizer *tokenizer, const PromptText *text, bool framed,
                           Tokens *tokens, aotpack_error *error);
