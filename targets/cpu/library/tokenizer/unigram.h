// Unigram encoding of one word: the tokens whose scores have the highest sum, by Viterbi's method.
#pragma once

#include "tokenizer/vocabulary.h"

// The best way to spell the word up to some byte.
typedef struct {
  double score;
  uint32_t size;  // of its last token; 0 if no way is known
  int32_t token;
} Spelling;

typedef LIST(Spelling) Lattice;  // reused from word to word, to save allocations

bool has_valid_scores(const Vocabulary *vocabulary);

void encode_unigram(Prefix root, Piece word, Lattice *lattice, Tokens *tokens);
