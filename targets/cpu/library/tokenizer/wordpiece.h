// WordPiece encoding of one word: the longest token first, and the unknown token if any part fails.
#pragma once

#include "tokenizer/unicode.h"
#include "tokenizer/vocabulary.h"

// `mark` has the bytes that begin each token which continues a word, as ## does.
void encode_wordpiece(Prefix root, Text mark, Piece word, Tokens *tokens);
