// Byte-pair encoding of one word.
#pragma once

#include "base/heap.h"
#include "tokenizer/vocabulary.h"

typedef struct {
  int32_t token;  // -1 once it is merged into the one before
  uint32_t previous, next;
} Symbol;

// Reused from word to word, to save allocations.
typedef struct {
  LIST(Symbol) symbols;
  Heap candidates;
} BpeScratch;

enum {
  FROM_BYTES = 1,   // byte-level. SentencePiece's kind starts from characters.
  WHOLE_WORDS = 2,  // a word that is a token is not merged
};

bool has_valid_merges(const Vocabulary *vocabulary);

void encode_bpe(Prefix root, uint32_t options, Piece word, BpeScratch *scratch, Tokens *tokens);
