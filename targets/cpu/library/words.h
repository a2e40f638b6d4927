// The pre-tokenizers' regular expressions, written out. Each function gives the length of the
// first word of a text that is not empty.
#pragma once

#include "unicode.h"

// 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
size_t gpt2_word(const Unicode *unicode, Text text);

// (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,longest_number}
// | ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
size_t gpt4_word(const Unicode *unicode, Text text, size_t longest_number);
