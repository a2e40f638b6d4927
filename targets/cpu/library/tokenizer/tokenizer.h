// Tokenizes as the `tokenizers` library does, from build/tables/tokenizer.py's tables.
#pragma once

#include "prompt/prompt_text.h"
#include "tokenizer/charsmap.h"
#include "tokenizer/vocabulary.h"

// A text passes through stages, each of which rewrites it or cuts it up for the next. The last
// turns a word into tokens. build/tables/stages.py says what each one's option and table hold.
typedef enum {
  ADDED_TOKENS,
  ADDED_NORMALIZED_TOKENS,  // after which no character is marked as literal
  MAP_CHARACTERS,
  APPLY_CHARSMAP,
  NORMALIZE_NFD,
  NORMALIZE_NFC,
  REPLACE_STRING,
  REPLACE_RUN,
  PREPEND_STRING,
  STRIP_SPACES,
  SPLIT_AT_CHARACTERS,
  GPT2_WORDS,
  GPT4_WORDS,
  TEKKEN_WORDS,
  O200K_WORDS,
  BPE_MODEL,
  WORDPIECE_MODEL,
  UNIGRAM_MODEL,
  STAGE_KINDS,
} StageKind;

enum { PREPEND_ALWAYS, PREPEND_IF_ABSENT, PREPEND_AT_START_IF_ABSENT };
enum { STRIP_LEFT = 1, STRIP_RIGHT = 2, SINGLE_WORD = 4 };
enum { CUT_BEFORE = 1, CUT_AFTER = 2, DROP_DELIMITER = 4 };

typedef struct {
  StageKind kind;
  uint32_t option;
  Text table;
} Stage;

enum { MAX_STAGES = 32 };

typedef struct {
  int32_t id;
  uint32_t start, length;  // in added_text
  uint32_t options;        // STRIP_LEFT, STRIP_RIGHT and SINGLE_WORD
} AddedToken;

typedef ARRAY(AddedToken) AddedTokens;  // by first character, and then longest first

enum { FIRST_TEXT = -1, SECOND_TEXT = -2 };

typedef struct {
  int32_t id;  // or one of the two above
  int32_t type;
} PairPart;

typedef struct {
  Sections *sections;
  const char *refusal;  // why there are no tables, or NULL
  Stage stages[MAX_STAGES];
  size_t stage_count;
  Unicode unicode;
  Charsmap charsmap;
  Vocabulary vocabulary;
  AddedTokens added, added_normalized;
  Text added_text;
  ARRAY(int32_t) opening, closing;
  ARRAY(PairPart) pair;  // empty if two texts cannot be joined

  Pieces pieces;           // what each token adds to a text, and then the first forms
  Ids skipped;             // special tokens, which add nothing
  bool drops_first_space;  // from the first token of a text,
  Ids first_forms;         // unless it is one of these, which have a piece of their own for that
} Tokenizer;

// The caller frees `sections`.
aotpack_status load_tokenizer(Tokenizer *tokenizer, const char *path, aotpack_error *error);

// The same once `sections` is loaded. `path` is only for messages.
aotpack_status read_tokenizer(Tokenizer *tokenizer, const char *path, aotpack_error *error);

// Appends to `tokens`. With `framed`, the text gets the tokenizer's start and end tokens.
aotpack_status encode_text(const Tokenizer *tokenizer, const PromptText *text, bool framed,
                           Tokens *tokens, aotpack_error *error);

// Fills two empty lists with the ids and the token types of a cross-encoder's two texts.
aotpack_status encode_pair(const Tokenizer *tokenizer, const PromptText texts[2], Tokens *tokens,
                           Tokens *types, aotpack_error *error);
