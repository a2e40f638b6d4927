// A tokenizer's tokens, by id and by spelling.
#pragma once

#include "base/list.h"
#include "sections.h"

typedef struct {
  const uint8_t *bytes;
  size_t size;
} Piece;

typedef struct {
  ARRAY(uint8_t) bytes;
  ARRAY(uint32_t) starts;  // one more than there are pieces
} Pieces;

typedef ARRAY(int32_t) Ids;  // in rising order

typedef struct {
  double score;    // Unigram's
  int32_t id;      // -1 if an unknown character is dropped
  uint32_t fuses;  // several in a row are one token
} UnknownToken;

typedef struct {
  Pieces spellings;            // by id
  ARRAY(int32_t) sorted;       // the ids that can be looked up, by their spellings
  ARRAY(int32_t) byte_tokens;  // 256 of them, with -1 for a byte that has none
  Ids reserved;                // special tokens and placeholders, which only markup may spell
  UnknownToken unknown;
  ARRAY(uint64_t) merges;  // BPE's: the left id, the right id and the rank, sorted
  ARRAY(int32_t) merged;   // the token that each rank merges into
  ARRAY(double) scores;    // Unigram's, by id
} Vocabulary;

// The tokens that begin with the bytes seen so far. It is what a node of a trie would be.
typedef struct {
  const Vocabulary *vocabulary;
  bool hides_reserved;
  size_t start, end;  // in `sorted`
  size_t depth;
} Prefix;

bool are_in_bounds(const Pieces *pieces);

// Empty for an id that the tokenizer lacks, as a model's vocabulary is often padded.
Piece piece_of(const Pieces *pieces, int32_t token);

// Returns the count if it is not there.
size_t index_of_id(Ids ids, int32_t id);

static inline bool has_id(Ids ids, int32_t id) { return index_of_id(ids, id) < ids.count; }

static inline Prefix empty_prefix(const Vocabulary *vocabulary, bool hides_reserved) {
  return (Prefix){vocabulary, hides_reserved, 0, vocabulary->sorted.count, 0};
}

// Returns whether any token still begins so.
bool extend_prefix(Prefix *prefix, uint8_t byte);

// The token that is the prefix and then `rest`, or -1.
int32_t find_token(Prefix prefix, Piece rest);

// Whether each of the bytes has a token.
bool falls_back_to_bytes(const Vocabulary *vocabulary, Piece piece);
