// Finds the tokens that are sought in a text before it is cut into words.
#pragma once

#include "tokenizer/tokenizer.h"

// The first one from `*at` on, and of those there the longest, or NULL. It moves `*at` past the
// token's own text, and `span` takes in any spaces that the token strips too.
const AddedToken *next_added_token(const Tokenizer *tokenizer, const Stage *stage, Text text,
                                   size_t *at, Span *span);
