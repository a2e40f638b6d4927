// The stages that rewrite a text. Each appends to a list, and hands on the mark of a literal.
#pragma once

#include "tokenizer/unicode.h"

// `table` begins with `runs` pairs and one more: the first code point of a run, and where in the
// table its replacement begins. A value there that is no code point stands for the character.
void map_characters(Text table, size_t runs, Text text, CodePoints *mapped);

// With `repeats`, the pattern takes in any more of its last character.
void replace_pattern(Text pattern, bool repeats, Text replacement, Text text, CodePoints *replaced);

void append_text(CodePoints *list, Text text, uint32_t literal);
