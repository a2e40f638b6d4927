// Byte-pair encoding of one word.
#pragma once

#include "heap.h"
#include "sections.h"

enum { ID_BITS = 21, RANK_BITS = 22 };

typedef struct {
  ARRAY(uint8_t) pieces;         // every token's bytes, by id
  ARRAY(uint32_t) piece_starts;  // one more than there are tokens
  ARRAY(int32_t) byte_tokens;    // 256 of them; a byte whose token is -1 is dropped
  ARRAY(uint64_t) merges;        // the left id, the right id and the rank, sorted
  ARRAY(int32_t) merged;         // the token that each rank merges into
  ARRAY(int32_t) whole_words;    // ids that need no merging, sorted by their bytes
} Vocabulary;

typedef struct {
  const uint8_t *bytes;
  size_t size;
} Piece;

typedef struct {
  int32_t token;  // -1 once it is merged into the one before
  uint32_t previous, next;
} Symbol;

// Reused from word to word, to save allocations.
typedef struct {
  LIST(Symbol) symbols;
  Heap candidates;
} BpeScratch;

bool is_valid(const Vocabulary *vocabulary);

// Empty for an id that the tokenizer lacks, as a model's vocabulary is often padded.
Piece piece_of(const Vocabulary *vocabulary, int32_t token);

void encode_word(const Vocabulary *vocabulary, Piece word, BpeScratch *scratch, Tokens *tokens);
