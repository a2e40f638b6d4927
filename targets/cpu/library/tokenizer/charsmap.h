// SentencePiece's precompiled normalizer, as `tokenizers` applies it: to each grapheme cluster.
#pragma once

#include "tokenizer/unicode.h"

typedef struct {
  ARRAY(uint32_t) trie;         // a double array over UTF-8, whose values are places in the next
  ARRAY(uint8_t) replacements;  // each ends in NUL
  // An automaton with a row for each state and a column for each class. An entry is where the
  // next state's row begins, times two, plus one if the character joins the cluster before it.
  ARRAY(uint32_t) transitions;
} Charsmap;

void apply_charsmap(const Charsmap *charsmap, Classes classes, Text text, CodePoints *mapped);
